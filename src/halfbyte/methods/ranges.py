"""Choose an activation grid by its measured error."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfbyte.grid import Grid, squared_errors
from halfbyte.methods.aciq import optimal_alpha

# Rounding errors are noise that later layers average out. Clipping errors all point one way.
CLIP_PENALTY = 2.0
_CANDIDATES = 16


@dataclass(frozen=True)
class Summary:
    """What calibration saw of one activation, by channel.

    `values` is a sample, [channels, positions], of the `count` positions seen; `least` and `most`
    are exact. Noise of variance v in a channel costs `sensitivity` · v at the model's output.
    `smoothness` is the correlation of neighbouring positions.
    """

    values: Tensor
    least: Tensor
    most: Tensor
    count: int
    sensitivity: Tensor
    smoothness: float = 0.0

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
        sampled = self.values.shape[1]
        bulk = squared_errors(self.values, grids, clip_penalty=CLIP_PENALTY) / sampled
        # The extremes stand for the tail that lies between the sample and all that was seen.
        extremes = torch.stack([self.least, self.most], 1)
        tail = squared_errors(extremes, grids, clip_penalty=CLIP_PENALTY)
        return self.sensitivity @ (bulk + tail / (sampled * self.count) ** 0.5)


def search_range(summary: Summary, bits: int) -> tuple[Grid, float]:
    """Return the grid of least cost, and that cost.

    Each end is searched in turn, from well inside ACIQ's α out to the extreme that was seen.
    """
    limits = [summary.least.min().clamp(max=0), summary.most.max().clamp(min=0)]
    alpha = optimal_alpha(bits, "gauss") * summary.values.abs().mean()
    ends, cost = list(limits), 0.0
    for side in (1, 0, 1) if limits[0] < 0 else (1,):
        inner = (alpha / 2 / limits[side].abs()).nan_to_num(1).clamp(0.01, 0.5)
        shrink = inner ** torch.linspace(0, 1, _CANDIDATES, device=alpha.device)
        for _ in range(2):  # Coarse, then fine around the best.
            ends[side] = limits[side] * shrink
            costs = summary.costs(Grid.spanning(ends[0], ends[1], bits))
            best = int(costs.argmin())
            ends[side], cost = ends[side][best], float(costs[best])
            around = torch.linspace(-1, 1, 7, device=alpha.device) / _CANDIDATES
            shrink = (shrink[best] * inner**around).clamp(max=1)
    grid = Grid.spanning(ends[0], ends[1], bits)
    return grid, cost
