"""Find out by measurement whether a bare classifier takes the usual ImageNet normalisation."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import ImageOps

from halfbyte.data.preprocessing import Levels, Preprocessing, unknown_range
from halfbyte.data.samples import Sample
from halfbyte.metrics import are_probabilities, class_count, log_chances
from halfbyte.runtime import Session

# ImageNet's range contains those of the next two, so ranges calibrated on it clip neither.
_CONVENTIONS: dict[str, tuple[Levels, Levels]] = {
    "ImageNet's": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "-1..1": (0.5, 0.5),
    "0..1": (0.0, 1.0),
    "0..255": (0.0, 1 / 255),
    "-128..127": (0.5, 1 / 255),
}
_PICTURES = 16
_LEAST_RECOGNITION = 0.3

log = logging.getLogger("halfbyte")


def measure_convention(
    session: Session, samples: Sequence[Sample], given: Preprocessing
) -> Preprocessing:
    """Return `given` with ImageNet's mean and deviation if the model shows that it takes them.

    Otherwise the user has to say.
    """
    spread = samples[:: -(-len(samples) // _PICTURES)]
    if len(spread) < 4 or 3 not in session.inputs[0].shape[1::2]:
        raise unknown_range()
    options = {name: replace(given, mean=m, std=s) for name, (m, s) in _CONVENTIONS.items()}
    scores = {name: _recognition(session, spread, option) for name, option in options.items()}
    usual, best = next(iter(options)), max(scores, key=scores.__getitem__)
    if scores[best] < _LEAST_RECOGNITION:
        raise unknown_range()
    if scores[usual] < 0.9 * scores[best]:
        raise unknown_range(f" (it recognises these images best as {best})")
    log.warning(
        "No --mean or --std: using ImageNet's, since the model recognises these images with them "
        "(score %.2f; best of %d other conventions %.2f).",
        scores.pop(usual), len(scores), max(scores.values()),
    )  # fmt: skip
    return options[usual]


def _recognition(session: Session, samples: Sequence[Sample], option: Preprocessing) -> float:
    """Return how much more a picture's classes overlap with its mirror image's than others'."""
    sides: list[list[np.ndarray]] = [[], []]
    for picture in filter(None, (sample.picture for sample in samples)):
        for side, view in zip(sides, (picture, ImageOps.mirror(picture)), strict=True):
            outputs = session.run(Sample([view]).feeds(session.inputs, option))
            if not class_count(outputs):
                raise unknown_range()
            side.append(np.exp(log_chances(outputs[0], are_probabilities(outputs[0]))[0]))
    overlap = np.minimum(np.array(sides[0])[:, None], np.array(sides[1])).sum(2)
    same = np.eye(len(overlap), dtype=bool)
    return float(np.nan_to_num(overlap[same].mean() - overlap[~same].mean()))
