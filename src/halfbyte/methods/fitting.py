"""The default method's steps for one layer: refit, round, polish, and set the bias."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from halfbyte.grid import Grid
from halfbyte.methods.evolution import evolve_codes
from halfbyte.methods.moments import Moments, MomentSums
from halfbyte.methods.rounding import (
    at_least,
    choose_scales,
    refit,
    round_on_best_scale,
    round_with_feedback,
    search_scales,
)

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


def fit_layer(
    weight: Tensor, moments: Moments, finest: Grid, seed: int, emphasis: Tensor | None = None
) -> Fit:
    """Fit codes within the limits of `finest`, on scales no finer than its."""
    objective = refit(weight, moments, emphasis)
    scale = at_least(choose_scales(objective, finest.low, finest.high), finest.scale)
    codes, scale = round_on_best_scale(objective, replace(finest, scale=scale), finest.scale)
    gradient = codes @ objective.hessian - objective.pull / scale
    mutations = codes.shape[2] * int(np.clip(_MUTATIONS // codes.numel(), *_MUTATIONS_PER_WEIGHT))
    codes, gradient = evolve_codes(codes, gradient, objective.hessian, finest, mutations, seed)
    # The best scale for these codes is q·H·idealᵀ / q·H·qᵀ.
    along = (codes * objective.pull).sum(2, True)
    ratio = along / (scale * (codes * gradient).sum(2, True) + along)
    scale = at_least(scale * ratio.nan_to_num(1).clamp(0.5, 2), finest.scale)
    bias = moments.target_mean[..., None] - scale * (codes @ moments.input_mean[..., None])
    return Fit(codes, scale, bias)


def fit_wide_layer(weight: Tensor, inputs: Tensor, targets: Tensor, finest: Grid) -> Fit:
    """Fit a layer whose H would be too large, from its rows, one block of inputs at a time.

    Each block aims at what the others leave of the target, so it makes up for the blocks that were
    rounded before it.
    """
    limits = finest.low.view(-1, 1), finest.high.view(-1, 1)
    scale = search_scales(weight.flatten(0, 1), *limits)[0].view_as(finest.low)
    grid = replace(finest, scale=at_least(scale, finest.scale))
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
