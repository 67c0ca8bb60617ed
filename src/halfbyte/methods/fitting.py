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
_RARE_LOGIT, _MOST_GAIN = -1, 1.5


@dataclass(frozen=True)
class Fit:
    """Codes [groups, outputs, inputs], with a scale and a bias of shape [groups, outputs, 1].

    `share_left` is its error as a share of that of the start, if there was one.
    """

    codes: Tensor
    scale: Tensor
    bias: Tensor
    share_left: float | None = None


class LayerFitness:
    """A layer's exact output error as a function of its codes, and the ways to lower it."""

    def __init__(
        self,
        weight: Tensor,
        moments: Moments,
        rule: ScaleRule,
        emphasis: Tensor | None = None,
        guarded: bool = False,
    ) -> None:
        self._moments, self._rule = moments, rule
        self._objective = refit(weight, moments, emphasis, guarded)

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
        product = codes @ objective.hessian
        if start is not None:
            rival = (*start, start[0] @ objective.hessian)
            before = self._costs(*rival)
            kept = rule.total(before) < rule.total(self._costs(codes, scale, product))
            pairs = zip(rival, (codes, scale, product), strict=True)
            codes, scale, product = (old.where(kept, new) for old, new in pairs)
        codes, product = self._evolved(codes, scale, product, seed, effort)
        if not rule.shared:  # The best scale for these codes is q·H·idealᵀ / q·H·qᵀ.
            ratio = (codes * objective.pull).sum(2, True) / (scale * (codes * product).sum(2, True))
            scale = at_least(scale * ratio.nan_to_num(1).clamp(0.5, 2), rule.finest.scale)
        fit = self._with_bias(codes, scale)
        if start is None:
            return fit
        share = self._costs(codes, scale, product).sum() / before.sum()
        return replace(fit, share_left=float(share.nan_to_num(1, 1)))

    def repair(self, codes: Tensor, scale: Tensor, seed: int) -> Fit:
        """Evolve mutated codes back to a low error, on the same scales."""
        product = codes @ self._objective.hessian
        return self._with_bias(self._evolved(codes, scale, product, seed, None)[0], scale)

    def unshrunk(self, fit: Fit, variance: Tensor) -> Fit:
        """Scale the logits of rare events so that, on average, each is what it was in float.

        Least squares gives a fit whose slope against the target is its covariance with it over the
        target's `variance`. That is below 1, which lowers every score that matters.
        """
        covariance = fit.scale * (fit.codes * self._moments.cross).sum(2, True)
        gain = (variance / covariance).nan_to_num(1).clamp(1, _MOST_GAIN)
        rare = self._moments.target_mean[..., None] < _RARE_LOGIT
        return self._with_bias(fit.codes, fit.scale * gain.where(rare, 1))

    def _costs(self, codes: Tensor, scale: Tensor, product: Tensor) -> Tensor:
        """Return each row's (w − ideal)·H·(w − ideal)ᵀ. `product` is codes·H."""
        objective = self._objective
        return ((codes * scale - objective.ideal) * (product * scale - objective.pull)).sum(2, True)

    def _evolved(
        self, codes: Tensor, scale: Tensor, product: Tensor, seed: int, effort: int | None
    ) -> tuple[Tensor, Tensor]:
        """Return the new codes, and their product with H."""
        hessian, aim = self._objective.hessian, self._objective.pull / scale
        effort = effort or int(np.clip(_MUTATIONS // codes.numel(), *_MUTATIONS_PER_WEIGHT))
        mutations, limits = codes.shape[2] * effort, self._rule.finest
        codes, gradient = evolve_codes(codes, product - aim, hessian, limits, mutations, seed)
        return codes, gradient.add_(aim)

    def _with_bias(self, codes: Tensor, scale: Tensor) -> Fit:
        inputs, targets = self._moments.input_mean[..., None], self._moments.target_mean[..., None]
        return Fit(codes, scale, targets - scale * (codes @ inputs))


def fit_wide_layer(
    weight: Tensor, inputs: Tensor, targets: Tensor, rule: ScaleRule, guarded: bool = False
) -> Fit:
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
        objective = refit(weight[..., block], sums.moments(), guarded=guarded)
        codes[..., block] = round_with_feedback(objective, grid)
        residual -= x @ (codes[..., block] * grid.scale).mT
    return Fit(codes, grid.scale, residual.mean(1)[..., None])
