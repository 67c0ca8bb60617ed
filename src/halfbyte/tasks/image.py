"""A picture made from a picture: super-resolution, denoising and other restoration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from halfbyte.data.targets import Target
from halfbyte.tasks.regress import stacked
from halfbyte.tasks.signal import channel_axis
from halfbyte.tasks.task import Array, Columns, Evidence, Outputs, Task, Truth, array_of, library

_LIKENESS = 0.8
_BLOCKS = 8
_LEAST_DETAIL = 1e-4
_LEAST_ERROR = 1e-20
# A drop in dB depends on the float model's own error, which only targets show. This is usual.
_FLOAT_DB = 30


@dataclass(frozen=True)
class Restore(Task):
    """The loss is the squared error, and the metric the mean PSNR for values from `black` to
    `white`. `axis` has the channels."""

    name, metric, labelled_metric = "image", "PSNR against float", "PSNR"
    units: ClassVar = {
        "PSNR": "dB of PSNR",
        "PSNR against float": f"dB of PSNR, if float has {_FLOAT_DB} dB (no targets were given)",
    }
    local = True
    axis: int
    black: float
    white: float

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        if (y := seen.output) is None or y.ndim != 4:
            return None
        axis = 1 if y.shape[1] in (1, 3) else channel_axis(y.shape)
        if not (seen.named or _resembles(np.moveaxis(y, axis, 1), seen.pictures)):
            return None
        least, most = np.quantile(y[:, ::3, ::3] if axis == 3 else y[..., ::3, ::3], [0.02, 0.98])
        if most > 4:
            return cls(axis, 0, 255)
        return cls(axis, -1 if least < -0.25 else 0, 1)

    def keeps_levels(self, output: np.ndarray, levels: np.ndarray, span: float) -> bool:
        """Say whether outputs have the brightness and contrast of their inputs, whose `levels` have
        the channels first and lie `span` apart from black to white."""
        ours, theirs = (_blocks(x).std() for x in (np.moveaxis(output, self.axis, 1), levels))
        as_bright = abs(output.mean(dtype=float) - levels.mean(dtype=float)) < 0.05 * span
        return bool(as_bright and abs(ours - theirs) < 0.2 * theirs + span / 255)

    def errors(self, got: Sequence[Array], wanted: Sequence[Array]) -> list[Array]:
        """The same noise costs more dB where the float model's own error is small, and that error
        goes with a picture's detail: the squared step from one pixel to the next."""
        maps = library(got[0]).moveaxis(wanted[0], self.axis, 1) / (self.white - self.black)
        steps = (maps[..., 1:] - maps[..., :-1]).reshape(len(maps), -1)
        detail = (steps * steps).sum(1) / max(steps.shape[1], 1) + _LEAST_DETAIL
        size = (self.white - self.black) * (detail * len(maps[0].ravel())) ** 0.5
        return [(got[0] - wanted[0]) / size[:, None, None, None]]

    def takes(self, target: Target) -> bool:
        return array_of(target).ndim >= 2

    def compare(
        self, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        right = stacked(truth, got[0]) if truth else (wanted or got)[0]
        if right.dtype == np.uint8:
            right = self.black + right * ((self.white - self.black) / 255)
        errors = (got[0].astype(np.float64) - right) / (self.white - self.black)
        error = np.square(errors).reshape(samples, -1).mean(1) + _LEAST_ERROR
        own = 0 if truth else 10 ** (-_FLOAT_DB / 10)
        return {"PSNR": -10 * np.log10(error), "points": -10 * np.log10(error + own)}

    def score(self, columns: Columns) -> float:
        return float(columns["PSNR"].mean())

    def answers(self, outputs: Outputs, samples: int) -> Sequence[Any]:
        """Return pixels as uint8 [height, width, channels]."""
        levels = (np.moveaxis(outputs[0], self.axis, -1) - self.black) / (self.white - self.black)
        return list((255 * np.nan_to_num(levels).clip(0, 1)).round().astype(np.uint8))


def _resembles(maps: np.ndarray, pictures: np.ndarray | None) -> bool:
    """Say whether each output is bright and dark where its input is."""
    if pictures is None or maps.shape[1] not in (1, 3) or maps.shape[1] < pictures.shape[1]:
        return False
    if min(maps.shape[2:]) < min(pictures.shape[2:]) / 2 or min(maps.shape[2:]) < _BLOCKS:
        return False
    ours, theirs = _blocks(maps), _blocks(pictures)
    norms = np.sqrt(np.square(ours).sum(1) * np.square(theirs).sum(1))
    return bool(np.median((ours * theirs).sum(1) / (norms + 1e-30)) > _LIKENESS)


def _blocks(maps: np.ndarray) -> np.ndarray:
    """Return the brightness of each of 8 × 8 blocks, less the picture's mean."""
    levels = maps.mean(1, dtype=np.float64)
    for axis in (1, 2):
        parts = np.array_split(levels, min(_BLOCKS, levels.shape[axis]), axis)
        levels = np.stack([part.mean(axis) for part in parts], axis)
    rows = np.resize(levels, (len(levels), _BLOCKS**2))
    return rows - rows.mean(1, keepdims=True)
