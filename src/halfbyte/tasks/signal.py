"""Outputs of which nothing more is known. Each channel is weighed against its own spread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from halfbyte.tasks.task import Array, Columns, Evidence, Outputs, Task, library

# A channel that a few samples hardly moved may move later. Its spread is taken to be at least these
# shares of its own size, and of the spread of a typical channel.
_OF_SIZE, _OF_TYPICAL = 0.02, 0.1
_LEAST_VALUES = 4
MASKED = -1e9  # Models rule a score out with −inf, or with a number such as this.


@dataclass(frozen=True, eq=False)
class Signal(Task):
    """`spreads` broadcasts against the output. A point is squared error of 1% of the variance."""

    name, distance, metric, measured = "unknown", "noise", "noise", False
    units: ClassVar = {"noise": "% of the output's variance to error"}
    spreads: np.ndarray

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        if len(seen.outputs) > 1:
            return None
        y = seen.outputs[0]
        return cls(channel_spreads(y) if y.dtype.kind in "biuf" else np.ones(()))

    def errors(self, got: Sequence[Array], wanted: Sequence[Array]) -> list[Array]:
        ours, theirs, arrays = got[0], wanted[0], library(got[0])
        pairs = zip(self.spreads.shape[::-1], theirs.shape[::-1], strict=False)
        fits = all(own in (1, size) for own, size in pairs)  # What seemed channels may be a length.
        spreads = self.spreads if fits else np.sqrt(np.square(self.spreads).mean(keepdims=True))
        weights = np.asarray(math.prod(theirs.shape[1:]) ** -0.5 / spreads, np.float32)
        change = arrays.where(theirs > MASKED, ours - theirs, 0)
        return [change * arrays.asarray(weights, device=theirs.device)]

    def losses(self, got: Outputs, wanted: Outputs, samples: int) -> np.ndarray:
        """Return the squared error as a share of the variance, in the mean over channels."""
        return 2 * super().losses(got, wanted, samples)

    def points(self, columns: Columns) -> np.ndarray:
        return -100 * columns["noise"]


def channel_axis(shape: Sequence[int]) -> int:
    """Channels come first or last: beside a square map, or else on the shorter axis."""
    last = len(shape) - 1
    if last == 3 and shape[2] == shape[3] != shape[1]:
        return 1
    return last if (last == 3 and shape[1] == shape[2] != shape[3]) or shape[-1] < shape[1] else 1


def channel_spreads(output: np.ndarray) -> np.ndarray:
    """Return each channel's standard deviation. Too few values are taken as one channel."""
    axis = channel_axis(output.shape) if output.ndim > 1 and output.size else None
    if axis is not None and output.size < _LEAST_VALUES * output.shape[axis]:
        axis = None
    others = tuple(k for k in range(output.ndim) if k != axis)
    real = np.isfinite(output) & (output > np.float32(MASKED))
    values, count = np.where(real, output, 0), real.sum(others, keepdims=True).clip(1)
    means = values.sum(others, np.float64, keepdims=True) / count
    spreads = np.sqrt((np.square(values - means) * real).sum(others, keepdims=True) / count)
    spreads = np.maximum(spreads, _OF_SIZE * np.abs(means))
    typical = np.median(spreads[spreads > 0]) if spreads.any() else 1.0
    # Beside scores, coordinates are typical of nothing, so the floor stops at a channel's reach.
    reach = np.abs(values).max(others, keepdims=True, initial=0)
    floor = np.minimum(_OF_TYPICAL * typical, np.maximum(reach, 1e-3 * typical))
    return np.maximum(spreads, floor)
