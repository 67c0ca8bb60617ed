"""Analytical clipping for integer quantization (Banner et al., 2019)."""

import math
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from halfbyte.methods.grid import Grid, squared_errors

Distribution = Literal["laplace", "gauss"]
# Real tails are heavier than either fit, and what is clipped there is the strongest signal.
_CLIP_WEIGHT = 2.0
# Later layers average rounding errors out, but clipping errors point one way and lie side by side.
_CLIP_WEIGHT_AGAINST_NONE = 8.0


def expected_error(alpha: float, bits: int, distribution: Distribution) -> float:
    """Return the mean squared error of 2^bits bins on [−α, α], for b = 1 or σ = 1."""
    rounding = alpha**2 / (3 * 4**bits)
    if distribution == "laplace":
        return 2 * math.exp(-alpha) + rounding
    density = math.sqrt(2 / math.pi) * math.exp(-(alpha**2) / 2)
    return (alpha**2 + 1) * math.erfc(alpha / math.sqrt(2)) - alpha * density + rounding


@cache
def optimal_alpha(bits: int, distribution: Distribution = "laplace", relu: bool = False) -> float:
    """Return the α that minimises `expected_error`, in units of b or σ.

    With a fused ReLU all bins lie on [0, α], which is as fine as one more bit on [−α, α].
    """
    low, high = 0.0, 32.0
    while high - low > 1e-7:  # The error is convex in α, so a ternary search finds the minimum.
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        errors = [expected_error(alpha, bits + relu, distribution) for alpha in (left, right)]
        low, high = (low, right) if errors[0] < errors[1] else (left, high)
    return low


def aciq_range(
    values: Tensor,
    bits: Tensor | int,
    distribution: Distribution | None = None,
    relu: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the ends of the range to clip to, fitted along the last axis of `values`.

    Pass a flat tensor for one range, or [channels, samples] for one per channel; `bits` may then
    differ by channel. With `relu`, `values` are those before the ReLU and the range starts at 0.
    With no `distribution`, the one that quantizes the whole tensor with less error is used,
    counting clipping error twice.
    """
    bits = torch.as_tensor(bits, device=values.device).expand(values.shape[:-1])
    if distribution is None:
        fits = aciq_range(values, bits, "laplace", relu), aciq_range(values, bits, "gauss", relu)
        least, most = values.aminmax(dim=-1)
        return min(
            fits,
            key=lambda fit: _error(values, *within(fit, least, most), bits, relu, _CLIP_WEIGHT),
        )
    mean = values.mean(-1)
    deviation = (values - mean[..., None]).abs()
    spread = deviation.mean(-1) if distribution == "laplace" else deviation.square().mean(-1).sqrt()
    constants = [optimal_alpha(width, distribution, relu) for width in range(int(bits.max()) + 1)]
    alpha = torch.tensor(constants).to(values)[bits.long()] * spread
    if relu:
        return torch.zeros_like(mean), mean.clamp(min=0) + alpha
    return mean - alpha, mean + alpha


def within(ends: tuple[Tensor, Tensor], least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """Return a range without what lies beyond the values seen."""
    return ends[0].maximum(least), ends[1].minimum(most)


def clipping_pays(values: Tensor, least: Tensor, most: Tensor, bits: Tensor, relu: bool) -> bool:
    """Say whether `aciq_range` serves a tensor better than the range of all values seen does.

    It does not where tails are far heavier than Laplace's. `values` may be a sample of those seen.
    """
    ranges = within(aciq_range(values, bits, relu=relu), least, most), (least, most)
    clipped, whole = (_error(values, *x, bits, relu, _CLIP_WEIGHT_AGAINST_NONE) for x in ranges)
    return clipped < whole


def _error(
    values: Tensor, least: Tensor, most: Tensor, bits: Tensor, relu: bool, clip_weight: float
) -> float:
    if relu:
        values, least = values.relu(), least.relu()
    grid = Grid.spanning(*(x.reshape(-1, 1) for x in (least, most, bits)))
    return float(squared_errors(torch.atleast_2d(values), grid, None, clip_weight).sum())
