"""The default method's steps for one layer: refit, round, polish, and set the bias."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfbyte.grid import Grid
from halfbyte.methods.evolution import evolve_codes
from halfbyte.methods.moments import Moments, MomentSums
from halfbyte.methods.rounding import choose_scales, refit, round_with_feedback, search_scales

MUTATIONS_PER_WEIGHT = 8
MUTATIONS = 8_000_000
WIDE_BLOCK = 1024


@dataclass(frozen=True)
class Fit:
    """Codes [groups, outputs, inputs], with a scale and a bias of shape [groups, outputs, 1]."""

    codes: Tensor
    scale: Tensor
    bias: Tensor


def fit_layer(
    weight: Tensor, moments: Moments, finest: Grid, seed: int, emphasis: Tensor | None = None
) -> Fit:
    """Fit codes within the limits of `finest`, on scales no smaller than its."""
    objective = refit(weight, moments, emphasis)
    scale = choose_scales(objective, finest.low, finest.high).clamp(min=finest.scale)
    codes = round_with_feedback(objective, replace(finest, scale=scale))
    gradient = codes @ objective.hessian - objective.pull / scale
    mutations = codes.shape[2] * min(max(MUTATIONS // codes.numel(), MUTATIONS_PER_WEIGHT), 200)
    codes, gradient = evolve_codes(codes, gradient, objective.hessian, finest, mutations, seed)
    # The best scale for these codes is q·H·idealᵀ / q·H·qᵀ.
    along = (codes * objective.pull).sum(2, True)
    best = along / ((codes * gradient).sum(2, True) + along / scale)
    scale = torch.where(best > finest.scale, best, scale).clamp(scale / 2, scale * 2)
    bias = moments.target_mean[..., None] - scale * (codes @ moments.input_mean[..., None])
    return Fit(codes, scale, bias)


def fit_wide_layer(weight: Tensor, inputs: Tensor, targets: Tensor, finest: Grid) -> Fit:
    """Fit a layer whose H would be too large, from its rows, one block of inputs at a time.

    Each block aims at what the others leave of the target, so it makes up for the blocks that were
    rounded before it.
    """
    limits = finest.low.view(-1, 1), finest.high.view(-1, 1)
    scale = search_scales(weight.flatten(0, 1), *limits)[0].view_as(finest.low)
    grid = replace(finest, scale=scale.clamp(min=finest.scale))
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
