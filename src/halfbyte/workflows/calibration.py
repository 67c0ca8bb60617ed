"""Gather the samples to fit on, and those to check on."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfbyte.data.preprocessing import Preprocessing, image_layout, unknown_range
from halfbyte.data.samples import Sample
from halfbyte.data.sources import batches, read_samples
from halfbyte.data.synthetic import dead_leaves, in_range, variation
from halfbyte.errors import HalfbyteError
from halfbyte.progress import Tracker
from halfbyte.runtime import Feeds, Session, fill_batch
from halfbyte.storage import Budget, Shelf
from halfbyte.workflows.conventions import measure_convention

HELD_OUT = 32
MEMORY_BUDGET = 512 << 20
_VIEWS = 8  # More views of one picture teach less than a synthetic picture does.

log = logging.getLogger("halfbyte")


class SampleSet:
    """Preprocessed samples within a memory budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._shelves: dict[str, Shelf] = {}

    def extend(self, samples: Iterable[Feeds]) -> None:
        for feeds in samples:
            for name, array in feeds.items():
                if name not in self._shelves:
                    self._shelves[name] = Shelf(self._budget)
                self._shelves[name].append(array)

    def __len__(self) -> int:
        return min(map(len, self._shelves.values()), default=0)

    def __getitem__(self, index: int) -> Feeds:
        return {name: shelf[index] for name, shelf in self._shelves.items()}


@dataclass(frozen=True)
class Calibration:
    """`fitted` and `held_out` index `samples`. `real` counts the user's own among the fitted."""

    samples: SampleSet
    fitted: list[int]
    held_out: list[int]
    real: int
    preprocessing: Preprocessing
    budget: Budget

    def batches(self, size: int, exact: bool = False, held_out: bool = False) -> Iterator[Feeds]:
        chosen = (self.samples[index] for index in (self.held_out if held_out else self.fitted))
        return (fill_batch(batch, size) if exact else batch for batch in batches(chosen, size))


def gather(
    session: Session,
    data: Any,
    eval_data: Any,
    preprocessing: Preprocessing,
    count: int,
    top_up: bool,
    seed: int,
    progress: Tracker,
) -> Calibration:
    """Take up to `count` samples to fit on, and hold others out unless `eval_data` gives those.

    With `top_up`, too few pictures are made up to `count` with variations and synthetic ones.
    """
    inputs, rng, budget = session.inputs, np.random.default_rng(seed), Budget(MEMORY_BUDGET)
    layout = image_layout(inputs[0]) if len(inputs) == 1 else None
    wanted = count + (HELD_OUT if eval_data is None else 0)
    stream: Iterator[Sample]
    if data is None:
        size = _synthetic_size(session, preprocessing)
        log.warning("No --data: calibrating on %d synthetic images.", count)
        stream = (Sample([x]) for x in itertools.islice(dead_leaves(*size, rng), wanted))
    else:
        stream = read_samples(data, inputs, limit=wanted, seed=seed)
        first = next(stream)
        stream = itertools.chain([first], stream)
        if first.picture is not None and not preprocessing.knows_range(inputs[0]):
            trial = list(itertools.islice(stream, HELD_OUT))
            preprocessing = measure_convention(session, trial, preprocessing)
            stream = itertools.chain(trial, stream)

    def prepared(source: Iterable[Sample]) -> Iterator[Feeds]:
        framing = preprocessing if data is not None else preprocessing.unzoomed()
        return (sample.feeds(inputs, framing) for sample in source)

    samples = SampleSet(budget)
    samples.extend(prepared(progress(stream, "Reading samples", wanted)))
    order = rng.permutation(len(samples)).tolist()
    if eval_data is None:
        spare = max(len(order) - count, min(HELD_OUT, -(-len(order) // 16)))
        # A single sample has to serve for both.
        held_out, fitted = order[:spare], order[spare:] or order
    else:
        checked = read_samples(eval_data, inputs, limit=max(count, HELD_OUT), seed=seed)
        samples.extend(sample.feeds(inputs, preprocessing) for sample in checked)
        held_out, fitted = list(range(len(order), len(samples))), order
    real = len(fitted) if data is not None else 0

    # Colour pictures may be mirrored and zoomed; a one-channel array may be a spectrogram.
    if top_up and layout and layout[0] == 3 and 0 < real < count:
        start, name = len(samples), inputs[0].name
        pictures = [samples[index][name] for index in fitted[: count // _VIEWS + 1]]
        copies = min(count - real, (_VIEWS - 1) * real)
        originals = (samples[i][name][0] for i in itertools.islice(itertools.cycle(fitted), copies))
        samples.extend({name: variation(x, layout[3], rng)[None]} for x in originals)
        like = np.concatenate([x for x in pictures if x.shape == pictures[0].shape])
        height, width = like.shape[1:3] if layout[3] else like.shape[2:]
        made = dead_leaves(height, width, rng)
        missing = itertools.islice(made, count - real - copies)
        samples.extend({name: in_range(x, like, layout[3])[None]} for x in missing)
        fitted = rng.permutation([*fitted, *range(start, len(samples))]).tolist()
    return Calibration(samples, fitted, held_out, real, preprocessing, budget)


def _synthetic_size(session: Session, preprocessing: Preprocessing) -> tuple[int, int]:
    spec = session.inputs[0]
    if len(session.inputs) > 1 or image_layout(spec) is None:
        raise HalfbyteError(
            f"input {spec} is not one image, so samples cannot be made up; give --data with arrays"
        )
    if not preprocessing.knows_range(spec):
        raise unknown_range()
    if (size := preprocessing.size(spec)) is None:
        raise HalfbyteError(f"input {spec} has no fixed size; give --crop HEIGHT,WIDTH or --data")
    return size
