"""Run a few samples, and recognise from the outputs what the model's tasks are."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.calibration import Calibration, Origin
from halfbyte.data.preprocessing import image_layout
from halfbyte.data.targets import Target
from halfbyte.onnxkit.batching import Feeds, Run
from halfbyte.onnxkit.runtime import Input, Runner
from halfbyte.tasks import Tasks, recognise
from halfbyte.tasks.task import Evidence, Truth

SAMPLES = 16
_MOST_BYTES = 32 << 20


def evidence(run: Run, samples: Iterable[Feeds], first_input: Input) -> Evidence:
    """Return what the first samples show. Those of another shape than the first are left out."""
    inputs, rows, size = list[np.ndarray](), [], 0
    for feeds in itertools.islice(samples, SAMPLES):
        fed = next(iter(feeds.values()))
        if size > _MOST_BYTES or (inputs and fed.shape != inputs[0].shape):
            break
        inputs.append(fed)
        rows.append([np.atleast_1d(y) for y in run(feeds)])
        size += fed.nbytes + sum(y.nbytes for y in rows[-1])
    pictures, layout = None, image_layout(first_input)
    if layout or inputs[0].ndim == 4:
        pictures = np.moveaxis(np.concatenate(inputs), 3 if layout and layout[3] else 1, 1)
    outputs = [_joined(column) for column in zip(*rows, strict=True)]
    return Evidence(outputs, len(rows), pictures)


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Of lists that cannot be stacked, the longest shows most."""
    return (
        np.concatenate(parts) if len({y.shape[1:] for y in parts}) == 1 else max(parts, key=np.size)
    )


def tasks_of(
    model: Runner,
    samples: Iterable[Feeds],
    names: str | None = None,
    origins: Sequence[Origin] = (),
    targets: Truth | None = None,
    reference: Run | None = None,
) -> Tasks:
    """`origins` and `targets` are those of the samples, and `names` is as for `--task`. The outputs
    are the `reference`'s, if there is one."""
    seen = evidence(reference or model.run, samples, model.inputs[0])
    truth = targets or class_targets(origins)
    # Folders may sort samples by anything. They are classes only if there are as many as scores.
    widths = {max(y[:1].size, 2) for y in seen.outputs}
    if not targets and origins and origins[0].classes not in (None, *widths):
        truth = None
    known = truth and len(truth) >= seen.samples
    facts: dict[str, Any] = {"sigmoids": model.sigmoids, "selected": model.selected}
    truth = list(itertools.islice(truth or (), seen.samples)) if known else None
    return recognise(replace(seen, truth=truth, **facts), names)


def shown_samples(calibration: Calibration) -> tuple[list[Feeds], list[Origin], Truth | None]:
    """Return some samples to recognise a task on. Labels tell most, and may have come with
    `--eval-data` alone."""
    for indices in (calibration.held_out[:SAMPLES], calibration.fitted_originals[:SAMPLES]):
        origins, targets = [calibration.origins[index] for index in indices], None
        with suppress(HalfbyteError):  # Only some have one, which matters only when scoring.
            targets = calibration.targets(indices)
        if len(calibration.origins) > calibration.from_data and (targets or class_targets(origins)):
            break
    return [calibration.samples[index] for index in indices], origins, targets


def class_targets(origins: Sequence[Origin]) -> Truth | None:
    if not origins or any(x.label is None for x in origins):
        return None
    return [Target(np.array(x.label), x.source) for x in origins]
