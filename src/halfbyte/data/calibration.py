"""Gather the samples to fit on, and those to check on."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.progress import Tracker
from halfbyte._support.spill import FeedBuffer, MemoryBudget
from halfbyte.data.preprocessing import Preprocessing, image_layout, unknown_range
from halfbyte.data.samples import Sample
from halfbyte.data.sources import batches, read_samples
from halfbyte.data.synthetic import dead_leaves, in_range, variation
from halfbyte.data.targets import Target, TargetBuffer
from halfbyte.onnxkit.batching import Feeds, is_one_row
from halfbyte.onnxkit.runtime import Session

MEMORY_BUDGET = 512 << 20
_TOPPED_UP_VALUES = 256 * 3 * 320 * 320
_VIEWS = 8  # More views of one picture teach less than a synthetic picture does.
_FITTED_PER_HELD_BACK, _LEAST_HELD_BACK = 8, 4

log = logging.getLogger("halfbyte")


@dataclass(frozen=True)
class Sampling:
    """Up to `fitted` samples, and `held_out` more. Of too few, `share` of them are held out.

    With `top_up`, too few pictures are made up to the count with variations and synthetic ones.
    Unless they must be `labelled`, labels are taken as far as they can be read.
    Up to `held_back` further samples are neither fitted nor checked on, and may so judge a fit.
    """

    fitted: int
    held_out: int = 32
    share: float = 1 / 16
    top_up: bool = False
    labelled: bool = False
    held_back: int = 0


class Origin(NamedTuple):
    """What is known of one of the user's samples, as in `Sample`."""

    name: str | int
    label: int | None
    classes: int | None
    source: str

    @classmethod
    def of(cls, sample: Sample) -> "Origin":
        return cls(sample.name, sample.label, sample.classes, sample.source)


@dataclass(frozen=True)
class Calibration:
    """`fitted`, `held_out` and `held_back` index `samples`. `real` counts the user's own among the
    fitted.

    `origins` describes the first samples, which are those that were not made to top up.
    Of these, the first `from_data` are not from `--eval-data`.
    """

    samples: FeedBuffer
    origins: list[Origin]
    fitted: list[int]
    held_out: list[int]
    real: int
    from_data: int
    preprocessing: Preprocessing
    budget: MemoryBudget
    target_buffer: TargetBuffer
    held_back: list[int] = field(default_factory=list)

    @property
    def fitted_originals(self) -> list[int]:
        return [index for index in self.fitted if index < len(self.origins)]

    @property
    def judged(self) -> list[int]:
        """The samples that a result is judged on. With none held out, the fitted have to do."""
        return self.held_out or self.fitted_originals

    @cached_property
    def constant_inputs(self) -> list[str]:
        """The inputs that are the same in all fitted samples, while another is not."""
        first = self.samples[self.fitted[0]]
        names = [x for x in first if all(_same(first[x], self.samples[i][x]) for i in self.fitted)]
        return names if len(names) < len(first) else []

    def contents(self) -> Iterator[np.ndarray | str]:
        """Yield all that tells these samples from others."""
        yield repr((self.origins, self.fitted, self.held_out))
        for index in range(len(self.samples)):
            for array in self.samples[index].values():
                yield from (repr(array.shape), array)
        yield from self.target_buffer.contents()

    def batches(self, indices: Iterable[int], size: int) -> Iterator[Feeds]:
        return batches((self.samples[index] for index in indices), size)

    def labels(self, indices: Iterable[int], classes: int | None) -> np.ndarray | None:
        """Return these samples' labels, if they have any that suit a model with `classes`."""
        _, labels, folders, _ = zip(*(self.origins[index] for index in indices), strict=True)
        if set(labels) == {None}:
            return None
        if None in labels:
            raise HalfbyteError("only some samples have labels; label all of them or none")
        if classes and folders[0] not in (None, classes):
            log.warning("Ignoring %d class folders: the model has %d classes.", folders[0], classes)
            return None
        return np.array(labels)

    def targets(self, indices: Iterable[int]) -> Sequence[Target] | None:
        """Return these samples' boxes, masks or other targets, if they have any."""
        return self.target_buffer.select(indices)


def gather(
    session: Session,
    data: Any,
    eval_data: Any,
    preprocessing: Preprocessing,
    wanted: Sampling,
    seed: int,
    progress: Tracker,
) -> Calibration:
    """Take the samples to fit on, and hold others out unless `eval_data` gives those."""
    inputs, rng, budget = session.inputs, np.random.default_rng(seed), MemoryBudget(MEMORY_BUDGET)
    layout = image_layout(inputs[0]) if len(inputs) == 1 else None
    count = wanted.fitted
    read = partial(
        read_samples, model=session, seed=seed, labelled=wanted.labelled, try_labels=True
    )
    total = count + wanted.held_back + (wanted.held_out if eval_data is None else 0)
    stream: Iterator[Sample]
    pictures = True
    if data is None:
        size = _synthetic_size(session, preprocessing)
        log.warning("No --data: calibrating on %d synthetic images.", count)
        stream = (Sample([x]) for x in itertools.islice(dead_leaves(*size, rng), total))
    else:
        stream = read(data, limit=total)
        first = next(stream)
        stream, pictures = itertools.chain([first], stream), first.picture is not None

    samples, targets = FeedBuffer(budget), TargetBuffer(budget)
    origins: list[Origin] = []

    def keep(source: Iterable[Sample], framing: Preprocessing) -> None:
        for sample in source:
            samples.extend([session.completed(sample.feeds(inputs, framing))])
            if target := sample.target(inputs, framing):
                targets[len(origins)] = target
            origins.append(Origin.of(sample))

    framing = preprocessing if data is not None else preprocessing.unzoomed()
    keep(progress(stream, "Reading samples", total), framing)
    session.run(samples[0])  # This raises if the model does not take the samples.
    _check_variety(samples, pictures)
    order = rng.permutation(len(samples)).tolist()
    if eval_data is None:
        spare = min(wanted.held_out, max(len(order) - count, math.ceil(len(order) * wanted.share)))
        # A single sample has to serve for both.
        held_out, fitted = order[:spare], order[spare:] or order
    else:
        limit = max(count, wanted.held_out)
        keep(
            read(eval_data, limit=limit),
            preprocessing,
        )
        held_out, fitted = list(range(len(order), len(samples))), order
    back = min(wanted.held_back, max(len(fitted) - count, len(fitted) // _FITTED_PER_HELD_BACK))
    back *= back >= _LEAST_HELD_BACK
    held_back, fitted = fitted[:back], fitted[back:]
    real = len(fitted) if data is not None else 0

    # Only colour pictures may be mirrored and zoomed. Arrays may hold anything, as may grey ones.
    photos = pictures and is_one_row(samples[0])
    values = sum(array.size for array in samples[0].values())
    count = min(count, -(-_TOPPED_UP_VALUES // values))  # Large pictures have positions enough.
    if wanted.top_up and photos and layout and layout[0] == 3 and 0 < real < count:
        start, name = len(samples), inputs[0].name
        some = [samples[index][name] for index in fitted[: count // _VIEWS + 1]]
        copies = min(count - real, (_VIEWS - 1) * real)
        originals = (samples[i][name][0] for i in itertools.islice(itertools.cycle(fitted), copies))
        samples.extend({name: variation(x, layout[3], rng)[None]} for x in originals)
        like = np.concatenate([x for x in some if x.shape == some[0].shape])
        height, width = like.shape[1:3] if layout[3] else like.shape[2:]
        made = dead_leaves(height, width, rng)
        missing = itertools.islice(made, count - real - copies)
        samples.extend({name: in_range(x, like, layout[3])[None]} for x in missing)
        fitted = rng.permutation([*fitted, *range(start, len(samples))]).tolist()
    split = fitted, held_out, real, len(order)
    return Calibration(samples, origins, *split, preprocessing, budget, targets, held_back)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b) if a.shape == b.shape else len(np.union1d(a, b)) <= 1


def _check_variety(samples: FeedBuffer, pictures: bool) -> None:
    """Ranges taken from blank or repeated samples clip real ones, and no check would show it."""
    first = samples[0]
    if len(samples) > 1:
        others = (samples[index] for index in range(1, len(samples)))
        if all(_same(x, first[name]) for other in others for name, x in other.items()):
            raise HalfbyteError(
                f"all {len(samples)} samples are the same once read; check how they were saved, "
                "and give --data that varies as the model's input will"
            )
        return
    # A picture of one colour has a value for each channel.
    if all(len(np.unique(array)) <= (3 if pictures else 1) for array in first.values()):
        raise HalfbyteError("the one sample is blank; give --data such as the model will meet")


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
