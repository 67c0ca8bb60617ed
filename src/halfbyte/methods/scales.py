"""Choose weight scales: one per channel, one per layer, or one power of two per layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from halfbyte.methods.grid import Grid, power_of_two, squared_errors

_CLIP_PENALTY = 1.5  # Feedback widens the weights, so more is clipped than the search sees.
_SHARED_OCTAVES = 5


def at_least(scale: Tensor, least: Tensor) -> Tensor:
    return scale.abs().clamp(min=least).copysign(scale)


def search_scales(
    rows: Tensor, low: Tensor, high: Tensor, importance: Tensor | None = None, candidates: int = 16
) -> tuple[Tensor, Tensor]:
    """Return the scale with the least rounding error for each of [rows, inputs], and that error.

    Codes reach one further below zero than above. A negative scale gives that code to the other
    tail, which takes a tenth off the error at 4 bits.
    """
    # Narrow grids gain from clipping most of the range, wide ones only a little of it.
    shrink = (0.2 + 0.08 * high.log2()) ** torch.linspace(
        0, 1, candidates, dtype=rows.dtype, device=rows.device
    )
    ends = torch.stack(rows.aminmax(dim=1), 1)
    scales = [sign * Grid.covering(sign * ends, low, high).scale * shrink for sign in (1, -1)]
    grids = Grid(torch.cat(scales, 1), low, high)
    errors, best = squared_errors(rows, grids, importance, _CLIP_PENALTY).min(1, keepdim=True)
    return grids.scale.take_along_dim(best, 1), errors


@dataclass(frozen=True)
class ScaleRule:
    """What a layer's grid may be. `finest` has each row's code limits and least scale, as [..., 1].

    `kind` is a value of `--scales`. Rows that share a scale count by their `sensitivity`.
    """

    finest: Grid
    kind: str = "channel"
    sensitivity: Tensor | None = None

    @property
    def shared(self) -> bool:
        return self.kind != "channel"

    def total(self, costs: Tensor) -> Tensor:
        """Return the cost that each scale answers for, from the cost of each row."""
        if not self.shared:
            return costs
        rows = costs.flatten(0, -2)
        return rows.sum(0) if self.sensitivity is None else self.sensitivity @ rows

    def covering(self, weight: Tensor) -> Tensor:
        """Return the finest scales that clip nothing."""
        scale = Grid.covering(weight, self.finest.low, self.finest.high).scale
        return self._allowed(scale.clamp(min=self.finest.scale))

    def search(
        self, weight: Tensor, importance: Tensor | None = None, candidates: int = 16
    ) -> tuple[Tensor, Tensor]:
        """Return the scales of least rounding error, and each row's error."""
        rows, least = weight.flatten(0, -2), self.finest.scale
        low, high = self.finest.low.view(-1, 1), self.finest.high.view(-1, 1)
        if not self.shared:
            scale, errors = search_scales(rows, low, high, importance, candidates)
            return at_least(scale.view_as(least), least), errors.view_as(least)
        count = _SHARED_OCTAVES * (1 if self.kind == "fixed-point" else 4) + 1
        shrink = torch.linspace(
            0, -_SHARED_OCTAVES, count, dtype=rows.dtype, device=rows.device
        ).exp2()
        scales = (self.covering(weight).max() * shrink).clamp(min=self._allowed(least).max())
        errors = squared_errors(rows, Grid(scales[None], low, high), importance, _CLIP_PENALTY)
        best = self.total(errors).argmin()
        return scales[best].expand_as(least), errors[:, best].view_as(least)

    def _allowed(self, scale: Tensor) -> Tensor:
        if not self.shared:
            return scale
        widest = power_of_two(scale.max()) if self.kind == "fixed-point" else scale.max()
        return widest.expand_as(scale)
