"""Uniform grids: the quantizer's one place that rounds and clamps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfbyte._support.jit import in_threads, kernel

# Keeps an all-zero channel off 0/0, and the product of two scales a normal float32.
MIN_SCALE = 2.0**-50
_LARGE, _PER_THREAD = 1 << 16, 1 << 20


@dataclass(frozen=True)
class Grid:
    """The values scale · step, for whole steps from `low` to `high`.

    The fields broadcast against the tensor, so a grid is per tensor or per channel by their shape.
    """

    scale: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def spanning(cls, least: Tensor, most: Tensor, bits: Tensor | int) -> Grid:
        """Return 2^bits levels from `least` to `most`, shifted so that zero is one of them."""
        least, most = least.clamp(max=0), most.clamp(min=0)
        top = 2.0 ** torch.as_tensor(bits, dtype=least.dtype, device=least.device) - 1
        scale = ((most - least) / top).clamp(min=MIN_SCALE)
        low = (least / scale).round()
        return cls(scale, low, low + top)

    @classmethod
    def covering(cls, rows: Tensor, low: Tensor, high: Tensor) -> Grid:
        """Return for each row the finest grid with these step limits that clips nothing."""
        scale = torch.maximum(rows.amax(-1, True) / high, rows.amin(-1, True) / low)
        return cls(scale.clamp(min=MIN_SCALE), low, high)

    def in_fixed_point(self, finer: bool = False) -> Grid:
        """Return the next coarser grid whose scale is a power of two, or the next finer."""
        scale = power_of_two(self.scale) / (2 if finer else 1)
        low = (self.low * self.scale / scale).round() if not finer else self.low
        return Grid(scale, low, low + self.high - self.low)

    def steps(self, values: Tensor) -> Tensor:
        """Return the nearest step of each value. Ties go to even, as in ONNX."""
        steps = values / self.scale
        if steps.requires_grad:
            return _straight_through(steps, self.low, self.high)
        if self.low.ndim == 0:  # Scalar bounds take torch's vectorised path.
            return steps.round_().clamp_(self.low.item(), self.high.item())
        return steps.round_().clamp_(self.low, self.high)

    def snap(self, values: Tensor) -> Tensor:
        """Return the nearest grid value of each value."""
        if self._suits_kernels(values):
            return _recoded(values, torch.float32, *self._numbers(), 0, self.scale.item())
        steps = self.steps(values)
        return steps * self.scale if steps.requires_grad else steps.mul_(self.scale)

    def encode(self, values: Tensor) -> Tensor:
        """Return each value's step as uint8, counted from the lowest."""
        if self._suits_kernels(values):
            return _recoded(values, torch.uint8, *self._numbers(), -float(self.low), 1)
        return self.steps(values).sub_(self.low).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        if self._suits_kernels(codes):
            return _recoded(codes, torch.float32, 1, 0, 255, float(self.low), self.scale.item())
        return codes.float().add_(self.low).mul_(self.scale)

    def _suits_kernels(self, values: Tensor) -> bool:
        """On large tensors, one pass through memory beats torch's four."""
        tracked = torch.is_grad_enabled() and (values.requires_grad or self.scale.requires_grad)
        scalar = self.scale.ndim == self.low.ndim == self.high.ndim == 0
        plain = values.is_cpu and values.dtype in (torch.float32, torch.uint8)
        return scalar and plain and values.numel() >= _LARGE and not tracked

    def _numbers(self) -> tuple[float, float, float]:
        return self.scale.item(), float(self.low), float(self.high)


def _recoded(values: Tensor, dtype: torch.dtype, *numbers: float) -> Tensor:
    """Return `_recode` of a tensor, in the same memory layout."""
    order = sorted(range(values.ndim), key=lambda axis: -values.stride()[axis])
    source = values.detach().permute(order).contiguous()
    target = torch.empty_like(source, dtype=dtype)
    threads = min(torch.get_num_threads(), -(-source.numel() // _PER_THREAD))
    arrays = source.numpy().ravel(), target.numpy().ravel()
    loop = kernel(_recode, f"{source.dtype}_{dtype}_{arrays[0].flags.writeable}")
    in_threads(loop, source.numel(), threads, *arrays, *map(np.float32, numbers))
    return target.permute(np.argsort(order).tolist())


def _recode(
    start: int,
    stop: int,
    source: np.ndarray,
    target: np.ndarray,
    scale: float,
    low: float,
    high: float,
    shift: float,
    factor: float,
) -> None:
    values, results = source[start:stop], target[start:stop]
    for k in range(len(values)):
        results[k] = (nearest_step(np.float32(values[k]) / scale, low, high) + shift) * factor


def _straight_through(steps: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Round and clamp. What is not clamped gets the gradient of doing nothing, since rounding's own
    is zero. `clamp` would halve that at the first and last step."""
    rounded = steps.detach().round()
    clamped = rounded.clamp(low, high)
    return clamped + (clamped == rounded) * (steps - steps.detach())


def power_of_two(scale: Tensor) -> Tensor:
    """Return the least power of two that is no less than `scale`."""
    mantissa, exponent = scale.frexp()
    return torch.ones_like(scale).ldexp(exponent - (mantissa == 0.5).int())


def code_limits(bits: Tensor, full_range: bool = False) -> tuple[Tensor, Tensor]:
    """Return the least and greatest weight code for each width.

    Without VNNI, x86 adds pairs of uint8 × int8 products in a saturating int16. 2 · 255 · 64 fits
    and 2 · 255 · 127 does not, so 8-bit weights use ±63 unless `full_range`.
    """
    half, widest = 2.0 ** (bits.float() - 1), 127.0 if full_range else 63.0
    return (-half).clamp(min=-widest), (half - 1).clamp(max=widest)


@kernel
def nearest_step(value: float, low: float, high: float) -> float:
    """`Grid.steps` for one value that is already divided by the scale."""
    return min(max(np.rint(value), low), high)


def squared_errors(
    rows: Tensor, grids: Grid, importance: Tensor | None = None, clip_penalty: float = 1.0
) -> Tensor:
    """Return Σ_j importance_j · (x_j − snap(x_j))² of each row on each of K grids, as [rows, K].

    `grids` broadcasts to [rows, K] and `importance` to the shape of `rows`. The part of an error
    that lies beyond the grid's ends counts `clip_penalty` times.
    """
    fields = torch.broadcast_tensors(grids.scale, grids.low, grids.high, rows[:, :1])[:3]
    weights = (
        rows.new_ones(1, rows.shape[1]) if importance is None else torch.atleast_2d(importance)
    )
    errors = np.empty(fields[0].shape, np.float32)
    arrays = [as_array(tensor) for tensor in (rows, weights, *fields)]
    penalty = np.float32(clip_penalty - 1)
    in_threads(_squared_errors, len(rows), torch.get_num_threads(), *arrays, penalty, errors)
    return torch.from_numpy(errors).to(rows.device)


def as_array(tensor: Tensor) -> np.ndarray:
    """Return the contiguous float32 array that kernels are compiled for."""
    return tensor.float().contiguous().numpy(force=True)


@kernel
def _squared_errors(
    start: int,
    stop: int,
    rows: np.ndarray,
    importance: np.ndarray,
    scale: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    penalty: float,
    errors: np.ndarray,
) -> None:
    for row in range(start, stop):
        values, weights = rows[row], importance[row * len(importance) // len(rows)]
        for k in range(errors.shape[1]):
            inverse, least, most = np.float32(1) / scale[row, k], low[row, k], high[row, k]
            total = np.float32(0)
            for j in range(len(values)):
                value = values[j] * inverse
                error = value - nearest_step(value, least, most)
                beyond = value - min(max(value, least), most)
                total += weights[j] * (error * error + penalty * beyond * beyond)
            errors[row, k] = total * scale[row, k] * scale[row, k]
