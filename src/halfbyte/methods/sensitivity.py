"""How much an error inside the network costs at its output, to second order. See `Task.probe`."""

import torch
from torch import Tensor

from halfbyte.methods.ranges import Summary

_WIDEST_COVARIANCE = 4096


def noise_like(generator: torch.Generator, y: Tensor) -> Tensor:
    """Return a probe's white noise. It is drawn on the processor, so every device gets the same."""
    return torch.randn(y.shape, generator=generator, dtype=y.dtype).to(y.device)


def coherent_energy(gradient: Tensor, output: Tensor) -> Tensor:
    """Return what an error that is as smooth as `output` costs, and what white noise would.

    Both are [N, positions, C]. A network averages over positions, so errors that are alike across
    an image add up. A neighbouring channel's output stands in for such an error.
    """
    centred = output - output.mean((0, 1))
    variance = centred.square().mean((0, 1))
    steadied = variance + 0.01 * variance.mean() + 1e-30
    smooth = (gradient * centred.roll(1, 2)).sum(1).square().sum(0) / steadied.roll(1)
    white = gradient.square().sum((0, 1)) * (variance / steadied).roll(1)
    return torch.stack([smooth.sum(), white.sum()])


def innovation(summary: Summary, kernel: tuple[int, ...], groups: int) -> Tensor:
    """Return by input channel the variance that a weight's rounding error meets.

    Error feedback cancels what other inputs predict: other channels of the group, and neighbouring
    positions, taken as a first-order process along each axis.
    """
    centred = summary.values - summary.values.mean(1, keepdim=True)
    channels, sampled = centred.shape
    variance = centred.square().mean(1)
    share = 1.0
    for size in kernel:
        share *= (1 + (size - 1) * (1 - summary.smoothness**2)) / size
    width = min(channels // groups, sampled // 2)
    if 1 < width <= _WIDEST_COVARIANCE:
        awake = variance[:width] > 0
        unit = torch.nn.functional.normalize(centred[:width][awake], dim=1)
        correlation = unit @ unit.T + 0.01 * torch.eye(len(unit)).to(unit)
        # Regression on j channels explains j of the sample's degrees of freedom by chance.
        freedom = 1 - torch.arange(len(unit)).to(unit) / sampled
        pivots = torch.linalg.cholesky(correlation).diagonal().square() / freedom
        share *= float(pivots.mean().nan_to_num(1).clamp(max=1))
    return variance * share
