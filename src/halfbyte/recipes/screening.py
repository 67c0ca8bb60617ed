"""Find the wild readings in the samples, which would mislead calibration."""

import itertools
import logging
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfbyte._support.spill import FeedBuffer
from halfbyte.data.calibration import Calibration
from halfbyte.methods.outliers import differ_in_units, kinds_of_strays, tame_range

log = logging.getLogger("halfbyte")


def without_wild_readings(calibration: Calibration) -> Calibration:
    """Return the samples with each wild value moved to the nearest end of the others' range.

    Those of `--eval-data` stay as they are.
    """
    for name, first in calibration.samples[0].items():
        wild: list[float] = []
        for axis in _channel_axes(first.shape) if first.dtype.kind == "f" else ():
            for _ in range(2):  # A sentinel may hide a glitch.
                if not (found := _find_wild(calibration, name, axis)):
                    break
                calibration = _clipped(calibration, name, axis, found)
                wild += found.values.tolist()
        if wild:
            log.warning(
                "Input %s has stray readings, such as %g. They were moved into the others' range, "
                "and the file may clip them.",
                name,
                max(wild, key=abs),
            )
    return calibration


class _Wild(NamedTuple):
    samples: list[int]
    values: np.ndarray
    tame_ends: np.ndarray


def _channel_axes(shape: tuple[int, ...]) -> list[int | None]:
    """Return the axes along which units may differ, and None for the array as a whole."""
    axes = sorted({1, len(shape) - 1}, key=shape.__getitem__) if len(shape) > 1 else []
    return [*axes[: 1 if len(shape) > 3 else 2], None]


def _channels_last(array: np.ndarray, axis: int | None) -> np.ndarray:
    return array[..., None] if axis is None else np.moveaxis(array, axis, -1)


def _find_wild(calibration: Calibration, name: str, axis: int | None) -> _Wild | None:
    def rows(index: int) -> np.ndarray:
        array = _channels_last(calibration.samples[index][name], axis)
        return np.ascontiguousarray(array.reshape(math.prod(array.shape[:-1]), array.shape[-1]).T)

    arrays = ((index, rows(index)) for index in range(calibration.from_data))
    extremes = {index: np.stack([x.min(1), x.max(1)]) for index, x in arrays if x.size}
    if len({ends.shape for ends in extremes.values()}) != 1:
        return None
    least, most = np.stack(list(extremes.values()), 1).astype(np.float64)
    if not np.isfinite([least, most]).all():
        return None
    if axis is not None and not differ_in_units(least, most):
        return None  # Judged together, they show more of their tails.
    for kind in kinds_of_strays(len(extremes)):
        low, high = ends = tame_range(least, most, kind)
        strays = list(itertools.compress(extremes, ((least < low) | (most > high)).any(1)))
        if 0 < len(strays) <= kind.samples:
            beyond = (x.T[(low > x.T) | (high < x.T)] for x in map(rows, strays))
            if len(values := np.unique(np.concatenate(list(beyond)))) <= kind.values:
                return _Wild(strays, values, ends)
    return None


def _clipped(calibration: Calibration, name: str, axis: int | None, wild: _Wild) -> Calibration:
    samples = FeedBuffer(calibration.budget)
    for index in range(len(calibration.samples)):
        feeds = calibration.samples[index]
        if index in wild.samples:
            feeds[name] = feeds[name].copy()
            view = _channels_last(feeds[name], axis)
            view[...] = view.clip(*wild.tame_ends)
        samples.extend([feeds])
    return replace(calibration, samples=samples)
