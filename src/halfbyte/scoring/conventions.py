"""Find out by measurement whether a bare ImageNet classifier takes the usual normalisation."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageStat

from halfbyte.data.preprocessing import Preprocessing, unknown_range
from halfbyte.data.samples import Sample
from halfbyte.data.sources import read_samples
from halfbyte.onnxkit.runtime import Session
from halfbyte.tasks.classify import Classify
from halfbyte.tasks.task import Evidence

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Many models are surer of pictures with more contrast than they were trained on, so beating the
# narrower ranges is not enough: the usual one has to be a peak. A model for 0..255 fails there too.
_RIVALS = (
    Preprocessing(0.5, 0.5),
    Preprocessing(0, 1),
    Preprocessing(_MEAN, [std / 2 for std in _STD]),
    Preprocessing(_MEAN, _STD, bgr=True),
)
# Other data sets have levels of their own, which are too near to ImageNet's to be told from them.
_IMAGENET_CLASSES = (1000, 1001)
_ROUND, _MOST_PICTURES = 32, 128
_LEAST_CONTRAST = 0.18  # Photos have a deviation of 0.22. Faded ones would favour a wider range.
_LEAST_GAIN = 0.04  # In nats. Inception v3, which takes -1..1, gains 0.03 from ImageNet's range.
_STANDARD_ERRORS = 3

log = logging.getLogger("halfbyte")


def with_known_range(
    session: Session, data: Any, given: Preprocessing, seed: int
) -> tuple[Preprocessing, Any]:
    """Return the preprocessing, measured if pictures need that, and `data` to go on with."""
    if data is None or given.knows_range(session.inputs[0]):
        return given, data
    read, data = itertools.tee(data) if isinstance(data, Iterator) else (data, data)
    samples = read_samples(read, session, limit=_MOST_PICTURES, seed=seed)
    if (first := next(samples)).picture is None:
        return given, data
    return measure_convention(session, [first, *samples], given), data


def measure_convention(
    session: Session, samples: Sequence[Sample], given: Preprocessing
) -> Preprocessing:
    """Return `given` with ImageNet's mean and deviation if they clearly beat every rival.

    Otherwise the user has to say.
    """
    if len(samples) < _ROUND or given.bgr or 3 not in session.inputs[0].shape[1::2]:
        raise unknown_range()
    usual = Preprocessing(_MEAN, _STD).over(given)
    rivals = [rival.over(given) for rival in _RIVALS]
    scores: dict[Preprocessing, list[np.ndarray]] = {option: [] for option in (usual, *rivals)}
    contrasts = []
    for pictures in _rounds(samples):
        for picture in pictures:
            contrasts.append(np.mean(ImageStat.Stat(picture).stddev) / 255)
            for option in (usual, *rivals):
                outputs = session.run(Sample([picture]).feeds(session.inputs, option))
                task = Classify.recognise(Evidence(outputs, 1, named=True))
                if task is None or task.classes not in _IMAGENET_CLASSES:
                    raise unknown_range()
                scores[option].append(task.log_chances(outputs[0])[0])
        if len(contrasts) < _ROUND or np.mean(contrasts) < _LEAST_CONTRAST:
            break
        told = _information(scores[usual])
        gains = {rival: told - _information(scores[rival]) for rival in rivals}
        if any(gain.mean() <= 0 for gain in gains.values()):
            break
        rivals = [rival for rival in rivals if not _is_clear(gains[rival])]
        if not rivals:
            log.warning(
                "No --mean or --std: using ImageNet's, with which the model tells these images "
                "apart clearly best."
            )
            return usual
    raise unknown_range()


def _rounds(samples: Sequence[Sample]) -> Iterator[Iterator[Image.Image]]:
    """Samples are often sorted by class, so each round is drawn from all of them."""
    order = np.random.default_rng(0).permutation(len(samples))[:_MOST_PICTURES]
    for start in range(0, len(order), _ROUND):
        yield filter(None, (samples[index].picture for index in order[start : start + _ROUND]))


def _information(rows: list[np.ndarray]) -> np.ndarray:
    """Return each picture's KL(its classes ‖ all pictures' classes), as in the Inception Score."""
    logs = np.array(rows)
    return (np.exp(logs) * (logs - np.logaddexp.reduce(logs) + np.log(len(logs)))).sum(1)


def _is_clear(gains: np.ndarray) -> bool:
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() - _STANDARD_ERRORS * error > _LEAST_GAIN)
