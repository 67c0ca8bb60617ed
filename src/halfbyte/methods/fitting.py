"""The default method's steps for one layer: refit, round, polish, and set the bias."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from halfbyte.methods.evolution import evolve_codes
from halfbyte.methods.moments import Moments, MomentSums
from halfbyte.methods.rounding import refit, round_on_best_scale, round_with_feedback
from halfbyte.methods.scales import ScaleRule, at_least

# A layer gets about this many mutations, within these limits for each weight.
_MUTATIONS = 8_000_000
_MUTATIONS_PER_WEIGHT = 8, 200
WIDE_BLOCK = 1024


@dataclass(frozen=True)
class Fit:
    """Codes [groups, outputs, inputs], with a scale and a bias of shape [groups, outputs, 1]."""

    codes: Tensor
    scale: Tensor
    bias: Tensor


class LayerFitness:
    """A layer's exact output error as a function of its codes, and the ways to lower it."""

    def __init__(
        self, weight: Tensor, moments: Moments, rule: ScaleRule, emphasis: Tensor | None = None
    ) -> None:
        self._moments, self._rule = moments, rule
        self._objective = refit(weight, moments, emphasis)

    def fit(
        self, seed: int, start: tuple[Tensor, Tensor] | None = None, effort: int | None = None
    ) -> Fit:
        """Round with feedback and evolve. `start` gives codes and scales that compete with that."""
        objective, rule = self._objective, self._rule
        scale = rule.search(objective.ideal, objective.importance)[0]
        grid = replace(rule.finest, scale=scale)
        if rule.shared:
            codes = round_with_feedback(objective, grid)
        else:
            codes, scale = round_on_best_scale(objective, grid, rule.finest.scale)
        if start is not None:
            kept = rule.total(self.costs(*start)) < rule.total(self.costs(codes, scale))
            codes, scale = start[0].where(kept, codes), start[1].where(kept, scale)
        codes, gradient = self._evolved(codes, scale, seed, effort)
        if not rule.shared:  # The best scale for these codes is q·H·idealᵀ / q·H·qᵀ.
            along = (codes * objective.pull).sum(2, True)
            ratio = along / (scale * (codes * gradient).sum(2, True) + along)
            scale = at_least(scale * ratio.nan_to_num(1).clamp(0.5, 2), rule.finest.scale)
        return self._with_bias(codes, scale)

    def repair(self, codes: Tensor, scale: Tensor, seed: int) -> Fit:
        """Evolve mutated codes back to a low error, on the same scales."""
        return self._with_bias(self._evolved(codes, scale, seed, None)[0], scale)

    def costs(self, codes: Tensor, scale: Tensor) -> Tensor:
        errors = codes * scale - self._objective.ideal
        return (errors @ self._objective.hessian * errors).sum(2, True)

    def share_left(self, old: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor]) -> float:
        """Return the error of new codes and scales as a share of that of the old."""
        return float((self.costs(*new).sum() / self.costs(*old).sum()).nan_to_num(1, 1))

    def _evolved(
        self, codes: Tensor, scale: Tensor, seed: int, effort: int | None
    ) -> tuple[Tensor, Tensor]:
        hessian = self._objective.hessian
        gradient = codes @ hessian - self._objective.pull / scale
        effort = effort or int(np.clip(_MUTATIONS // codes.numel(), *_MUTATIONS_PER_WEIGHT))
        limits = self._rule.finest
        return evolve_codes(codes, gradient, hessian, limits, codes.shape[2] * effort, seed)

    def _with_bias(self, codes: Tensor, scale: Tensor) -> Fit:
        inputs, targets = self._moments.input_mean[..., None], self._moments.target_mean[..., None]
        return Fit(codes, scale, targets - scale * (codes @ inputs))


def fit_wide_layer(weight: Tensor, inputs: Tensor, targets: Tensor, rule: ScaleRule) -> Fit:
    """Fit a layer whose H would be too large, from its rows, one block of inputs at a time.

    Each block aims at what the others leave of the target, so it makes up for the blocks that were
    rounded before it.
    """
    grid = replace(rule.finest, scale=rule.search(weight)[0])
    blocks = [slice(start, start + WIDE_BLOCK) for start in range(0, weight.shape[2], WIDE_BLOCK)]
    residual = targets - sum(inputs[..., block] @ weight[..., block].mT for block in blocks)
    codes = torch.empty_like(weight)
    for block in blocks:
        x = inputs[..., block]
        residual += x @ weight[..., block].mT
        sums = MomentSums()
        sums.add(x.clone(), residual.clone())
        codes[..., block] = round_with_feedback(refit(weight[..., block], sums.moments()), grid)
        residual -= x @ (codes[..., block] * grid.scale).mT
    return Fit(codes, grid.scale, residual.mean(1)[..., None])
