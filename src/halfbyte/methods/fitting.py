"""The default method's steps for one layer: refit, round, polish, and set the bias."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from halfbyte.format.trellis import Trellis
from halfbyte.methods.evolution import evolve_codes
from halfbyte.methods.grid import Grid
from halfbyte.methods.moments import Moments, MomentSums
from halfbyte.methods.rounding import refit, round_on_best_scale, round_with_feedback
from halfbyte.methods.scales import ScaleRule, at_least
from halfbyte.methods.trellis_coding import TrellisCoder, TrellisRule

# A layer gets about this many mutations, within these limits for each weight.
_MUTATIONS = 8_000_000
_MUTATIONS_PER_WEIGHT = 8, 200
WIDE_BLOCK = 1024
# Trying scales and evolving divide a uniform grid's error by at most this, unless rows are short.
_MOST_POLISH, _SHORT_ROW, _RIVAL_ROWS = 1.5, 32, 32
_RARE_LOGIT, _MOST_GAIN = -1, 1.5


@dataclass(frozen=True)
class Fit:
    """Codes [groups, outputs, inputs], with a scale and a bias of shape [groups, outputs, 1].

    `share_left` is its error as a share of that of the start, if there was one. The symbols of a
    `trellis` are shaped like the codes.
    """

    codes: Tensor
    scale: Tensor
    bias: Tensor | None = None
    share_left: float | None = None
    trellis: Trellis | None = None


class LayerFitness:
    """A layer's exact output error as a function of its codes, and the ways to lower it."""

    def __init__(
        self,
        weight: Tensor,
        moments: Moments,
        rule: ScaleRule,
        emphasis: Tensor | None = None,
        guarded: bool = False,
        trellis: TrellisRule | None = None,
    ) -> None:
        self._moments, self._rule, self._trellis = moments, rule, trellis
        self._objective = refit(weight, moments, emphasis, guarded, one_order=trellis is not None)

    def fit(self, seed: int, start: Fit | None = None, effort: int | None = None) -> Fit:
        """Round with feedback, on the grid that measures best. A `start` competes with that.

        `effort` counts a uniform grid's mutations for each weight. At 0, it tries one scale.
        """
        if self._trellis is None:
            return self._uniform(seed, start, effort)[0]
        fit, cost = self._coded(self._trellis)
        if start is not None:
            product = start.codes @ self._objective.hessian
            before = self._total(self._costs(start.codes, start.scale, product))
            best = fit if cost < before else self._with_bias(start)
            return replace(best, share_left=float((cost / before).nan_to_num(1, 1).clamp(max=1)))
        if self._trellis.or_uniform and self._uniform_may_win(fit):
            rival, rival_cost = self._uniform(seed, None, effort)
            return rival if rival_cost < cost else fit
        return fit

    def _coded(self, trellis: TrellisRule) -> tuple[Fit, Tensor]:
        """Return the fit with trellis codes, and its cost."""
        objective, rule = self._objective, self._rule
        coder = TrellisCoder(trellis, objective.ideal, rule.finest.scale, rule.sensitivity)
        codes, costs = coder.code(objective)
        # A row's cost is w·H·wᵀ − 2·w·pullᵀ + ideal·pullᵀ, which gives the first for nothing.
        matched, whole = (
            (x.double() * objective.pull).sum(2, True)
            for x in (codes * coder.scale, objective.ideal)
        )
        scale = self._rescaled(coder.scale, matched / (costs + 2 * matched - whole))
        fit = Fit(codes, scale, trellis=Trellis(coder.levels, coder.symbols))
        return self._with_bias(fit), self._total(costs)

    def _uniform_may_win(self, fit: Fit) -> bool:
        """Compare plain rounding with the fit, on some of the rows."""
        objective, rule = self._objective, self._rule
        groups, outputs, inputs = fit.codes.shape
        if inputs < _SHORT_ROW:
            return True
        rows = slice(None, None, max(groups * outputs // _RIVAL_ROWS, 1))
        limits = Grid(*(x[:, rows].contiguous() for x in vars(rule.finest).values()))
        ideal = objective.ideal[:, rows]
        grid = replace(limits, scale=ScaleRule(limits).search(ideal, objective.importance)[0])
        plain = round_with_feedback(replace(objective, ideal=ideal), grid)[1]
        errors = (fit.codes * fit.scale)[:, rows] - ideal
        coded = (errors @ objective.hessian * errors).sum(2, True)
        return bool(self._total(plain, rows) < _MOST_POLISH * self._total(coded, rows))

    def _uniform(self, seed: int, start: Fit | None, effort: int | None) -> tuple[Fit, Tensor]:
        """Return the fit with uniform codes, evolved, and its cost."""
        objective, rule = self._objective, self._rule
        scale = rule.search(objective.ideal, objective.importance)[0]
        grid = replace(rule.finest, scale=scale)
        if rule.shared or effort == 0:
            codes = round_with_feedback(objective, grid)[0]
        else:
            codes, scale = round_on_best_scale(objective, grid, rule.finest.scale)
        product = codes @ objective.hessian
        if start is not None:
            rival = start.codes, start.scale, start.codes @ objective.hessian
            before = self._costs(*rival)
            kept = rule.total(before) < rule.total(self._costs(codes, scale, product))
            pairs = zip(rival, (codes, scale, product), strict=True)
            codes, scale, product = (old.where(kept, new) for old, new in pairs)
        if effort != 0:
            codes, product = self._evolved(codes, scale, product, seed, effort)
        if not rule.shared:
            ratio = (codes * objective.pull).sum(2, True) / (scale * (codes * product).sum(2, True))
            scale = self._rescaled(scale, ratio)
        fit, costs = self._with_bias(Fit(codes, scale)), self._costs(codes, scale, product)
        if start is not None:
            fit = replace(fit, share_left=float((costs.sum() / before.sum()).nan_to_num(1, 1)))
        return fit, self._total(costs)

    def _rescaled(self, scale: Tensor, ratio: Tensor) -> Tensor:
        """The best scale for codes q is q·H·idealᵀ / q·H·qᵀ, which is `ratio` times this one."""
        return at_least(
            scale * ratio.to(scale).nan_to_num(1).clamp(0.5, 2), self._rule.finest.scale
        )

    def _total(self, costs: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return the sum of these rows' costs, each weighed by its sensitivity."""
        weights, shape = self._rule.sensitivity, self._rule.finest.scale.shape
        return (costs.double() * (1 if weights is None else weights.view(shape)[:, rows])).sum()

    def unshrunk(self, fit: Fit, variance: Tensor, share: float, scores: bool) -> Fit:
        """Scale each channel so that, on average, its values are what they were in float.

        Least squares gives a fit whose slope against the target is its covariance with it over the
        target's `variance`. That is below 1. This `share` of it is undone, and all of it for the
        `scores` of rare events, where it lowers every one that matters.
        """
        covariance = fit.scale * (fit.codes * self._moments.cross).sum(2, True)
        gain = (variance / covariance).nan_to_num(1).clamp(1, _MOST_GAIN)
        rare = (self._moments.target_mean[..., None] < _RARE_LOGIT) & scores
        return self._with_bias(replace(fit, scale=fit.scale * gain.where(rare, gain**share)))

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

    def _with_bias(self, fit: Fit) -> Fit:
        inputs, targets = self._moments.input_mean[..., None], self._moments.target_mean[..., None]
        return replace(fit, bias=targets - fit.scale * (fit.codes @ inputs))


def fit_wide_layer(
    weight: Tensor,
    inputs: Tensor,
    targets: Tensor,
    rule: ScaleRule,
    guarded: bool = False,
    trellis: TrellisRule | None = None,
) -> Fit:
    """Fit a layer whose H would be too large, from its rows, one block of inputs at a time.

    Each block aims at what the others leave of the target, so it makes up for the blocks that were
    rounded before it.
    """
    coder = trellis and TrellisCoder(trellis, weight, rule.finest.scale, rule.sensitivity)
    grid = replace(rule.finest, scale=coder.scale if coder else rule.search(weight)[0])
    blocks = [slice(start, start + WIDE_BLOCK) for start in range(0, weight.shape[2], WIDE_BLOCK)]
    residual = targets - sum(inputs[..., block] @ weight[..., block].mT for block in blocks)
    codes = torch.empty_like(weight)
    for block in blocks:
        x = inputs[..., block]
        residual += x @ weight[..., block].mT
        sums = MomentSums()
        sums.add(x.clone(), residual.clone())
        objective = refit(weight[..., block], sums.moments(), None, guarded, coder is not None)
        coded = (
            coder.code(objective, block.start) if coder else round_with_feedback(objective, grid)
        )
        codes[..., block] = coded[0]
        residual -= x @ (codes[..., block] * grid.scale).mT
    fit = Fit(codes, grid.scale, residual.mean(1)[..., None])
    return replace(fit, trellis=Trellis(coder.levels, coder.symbols)) if coder else fit
