"""Choose an activation grid by its measured error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from halfbyte.methods.aciq import optimal_alpha
from halfbyte.methods.grid import Grid, squared_errors

# Rounding errors are noise that later layers average out. Clipping errors all point one way.
_CLIP_PENALTY = 1.5
_CANDIDATES = 16
_LEAST_WEIGHT = 1e-3


def lifted(estimate: Tensor, partner: Tensor, share: float) -> Tensor:
    """Raise a per-channel estimate by a `share` of its mean: a channel that looked idle may not be.

    Channels may differ in scale by 10^5, so none is raised by more than makes its cost,
    estimate · partner, that share of the mean cost.
    """
    ceiling = (estimate * partner).mean() / (partner + 1e-30)
    return estimate + share * ceiling.clamp(max=estimate.mean())


@dataclass(frozen=True)
class Summary:
    """What calibration saw of one activation, by channel.

    `values` is a sample, [channels, positions], of the `count` positions seen; `least` and `most`
    are exact. Noise of variance v in a channel costs `sensitivity` · v at the model's output.
    `smoothness` is the correlation of neighbouring positions. Unless it was `probed`, no gradient
    reached it, and its sensitivity is 1. Its reader multiplies negative values by `slope`.
    """

    values: Tensor
    least: Tensor
    most: Tensor
    count: int
    sensitivity: Tensor
    smoothness: float = 0.0
    probed: bool = False
    slope: float = 1.0

    @classmethod
    def pooled(cls, parts: Sequence["Summary"]) -> "Summary":
        """Return the summary of several activations that are to share a grid."""
        return cls(
            torch.cat([part.values for part in parts], 1),
            torch.stack([part.least for part in parts]).amin(0),
            torch.stack([part.most for part in parts]).amax(0),
            sum(part.count for part in parts),
            torch.stack([part.sensitivity for part in parts]).sum(0),
            parts[0].smoothness,
            all(part.probed for part in parts),
            max(part.slope for part in parts),
        )

    def shifted(self, shift: Tensor) -> "Summary":
        """Return the summary of the activation with `shift` taken from each channel."""
        values = self.values - shift[:, None]
        return replace(self, values=values, least=self.least - shift, most=self.most - shift)

    def divided(self, factors: Tensor) -> "Summary":
        """Return the summary of the activation with each channel divided by its factor."""
        return replace(
            self,
            values=self.values / factors[:, None],
            least=self.least / factors,
            most=self.most / factors,
            sensitivity=self.sensitivity * factors.square(),
        )

    def full_grid(self, bits: int) -> Grid:
        return Grid.spanning(self.least.min(), self.most.max(), bits)

    def costs(self, grids: Grid) -> Tensor:
        """Return the expected cost at the output of each of several grids."""
        sampled, extremes = self.values.shape[1], torch.stack([self.least, self.most], 1)
        # The extremes stand for the tail that lies between the sample and all that was seen.
        bulk, tail = (
            squared_errors(x, grids, self._importance(x), _CLIP_PENALTY)
            for x in (self.values, extremes)
        )
        bulk /= sampled
        return self.sensitivity @ (bulk + tail / (sampled * self.count) ** 0.5)

    def _importance(self, values: Tensor) -> Tensor | None:
        """Share each channel's sensitivity out between its positive and negative values."""
        if self.slope == 1:
            return None
        weight = max(self.slope**2, _LEAST_WEIGHT)
        mean = 1 - (1 - weight) * (self.values < 0).float().mean(1, keepdim=True)
        return (1 - (1 - weight) * (values < 0)) / mean


def search_range(summary: Summary, bits: int) -> tuple[Grid, float]:
    """Return the grid of least cost, and that cost.

    Both ends shrink together and then each alone, from the extremes seen to inside ACIQ's α.
    """
    limits = torch.stack([summary.least.min().clamp(max=0), summary.most.max().clamp(min=0)])
    alpha = optimal_alpha(bits, "gauss") * summary.values.abs().mean()
    inner = (alpha / 2 / limits.abs().max()).nan_to_num(1).clamp(0.01, 0.5)
    spaced = partial(torch.linspace, dtype=inner.dtype, device=inner.device)
    coarse, fine = inner ** spaced(0, 1, _CANDIDATES), inner ** (spaced(-1, 1, 7) / _CANDIDATES)
    moves = [([0, 1], coarse), ([0, 1], fine)]
    if limits[0] < 0:
        moves[1:1] = [([side], coarse / coarse[_CANDIDATES // 2]) for side in (0, 1)]
    ends = limits
    for sides, ratios in moves:
        tried = ends.repeat(len(ratios), 1)
        tried[:, sides] *= ratios[:, None]
        tried = tried.clamp(*limits)
        costs = summary.costs(Grid.spanning(tried[:, 0], tried[:, 1], bits))
        ends = tried[costs.argmin()]
    return Grid.spanning(ends[0], ends[1], bits), float(costs.min())
