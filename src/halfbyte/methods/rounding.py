"""Choose a layer's codes and scales so that its output matches the float output.

Weights are [groups, outputs, inputs] throughout.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfbyte.grid import Grid, as_array, nearest_step, squared_errors
from halfbyte.jit import kernel
from halfbyte.methods.moments import Moments

_BLOCK = 128
DAMP = 0.005
DAMP_ROWS = 1.0
BETA = 0.4
RHO = 0.8
UNDAMP = 0
DAMP_OWN = 0.5
CLIP = 1.5


@dataclass(frozen=True)
class Objective:
    """A row w costs (w − ideal)·H·(w − ideal)ᵀ more than the best float row does.

    `order` sorts the inputs by rising variance, and `factor` is H's Cholesky factor in that order.
    """

    hessian: Tensor
    ideal: Tensor
    pull: Tensor  # ideal · H
    order: Tensor
    factor: Tensor


def tap_emphasis(kernel: tuple[int, ...], coherence: float) -> Tensor | None:
    """Return [taps, taps]: the extra cost of errors that a kernel's taps have in common.

    Those make a smooth output error, which costs `coherence` times as much as white noise.
    """
    if math.prod(kernel) == 1:
        return None
    taps = torch.cartesian_prod(*(torch.arange(float(size)) for size in kernel)).view(
        -1, len(kernel)
    )
    return BETA * (coherence - 1) * RHO ** torch.cdist(taps, taps, p=1)


def refit(weight: Tensor, moments: Moments, emphasis: Tensor | None = None) -> Objective:
    """Pose min E‖y − w·x‖² + Σ λ_j·(w_j − weight_j)², where x is the quantized input and y the
    float output. Its solution cancels what it can of earlier layers' error.

    The moments' covariance is used up.
    """
    hessian = moments.covariance
    variance = hessian.diagonal(dim1=1, dim2=2)
    # The fewer rows there are for each input, the more the trained weights are trusted.
    strength = DAMP + DAMP_ROWS * weight.shape[2] / moments.rows
    typical = variance.mean(1, keepdim=True).clamp(min=0)
    typical += 1e-3 * typical.mean() + 1e-6 * moments.input_mean.square().mean() + 1e-30
    damping = strength * (DAMP_OWN * variance.clamp(min=0) + (1 - DAMP_OWN) * typical)
    variance += damping
    pull = moments.cross + weight * damping[:, None]
    if emphasis is not None:
        groups, taps = len(hessian), len(emphasis)
        blocks = hessian.view(groups, taps, -1, taps, hessian.shape[1] // taps)
        channels = blocks.diagonal(dim1=1, dim2=3).mean(-1)
        channels.diagonal(dim1=1, dim2=2).sub_(damping.view(groups, taps, -1).mean(1) * UNDAMP)
        emphasis = emphasis.to(hessian)
        blocks.addcmul_(emphasis[:, None, :, None], channels[:, None, :, None, :])
        pull += (
            emphasis @ weight.view(groups, -1, taps, channels.shape[1]) @ channels[:, None]
        ).view_as(pull)

    order = variance.argsort(dim=1, stable=True)
    ordered = hessian.take_along_dim(order[..., None], 1).take_along_dim(order[:, None], 2)
    factor = torch.linalg.cholesky(ordered)
    solved = torch.cholesky_solve(pull.take_along_dim(order[:, None], 2).mT, factor).mT
    ideal = solved.take_along_dim(order.argsort(1)[:, None], 2)
    return Objective(hessian, ideal, pull, order, factor)


def search_scales(
    rows: Tensor, low: Tensor, high: Tensor, importance: Tensor | None = None, candidates: int = 16
) -> tuple[Tensor, Tensor]:
    """Return the scale with the least rounding error for each of [rows, inputs], and that error."""
    widest = Grid.covering(rows, low, high).scale
    # Narrow grids gain from clipping most of the range, wide ones only a little of it.
    shrink = (0.2 + 0.08 * high.log2()) ** torch.linspace(0, 1, candidates, device=rows.device)
    grids = Grid(widest * shrink, low, high)
    errors, best = squared_errors(rows, grids, importance, CLIP).min(1, keepdim=True)
    return grids.scale.take_along_dim(best, 1), errors


def choose_scales(objective: Objective, low: Tensor, high: Tensor) -> Tensor:
    """Search scales, counting each error by the part of it that feedback cannot cancel."""
    pivots = objective.factor.diagonal(dim1=1, dim2=2).square()
    importance = pivots.take_along_dim(objective.order.argsort(1), 1) / pivots.mean(1, True)
    rows = objective.ideal.flatten(0, 1)
    return search_scales(rows, low.view(-1, 1), high.view(-1, 1), importance)[0].view_as(low)


def round_with_feedback(objective: Objective, grid: Grid) -> Tensor:
    """Return codes, rounding one input at a time and moving the rest to make up for it (GPTQ).

    With H = L·Lᵀ the cost is Σ_k L_kk²·(e_k + Σ_{j>k} e_j·L_jk / L_kk)², for errors e. So going
    from the last input to the first, input k is rounded after adding the inner sum to it.
    """
    factor, order = objective.factor, objective.order[:, None]
    pivots = factor.diagonal(dim1=1, dim2=2)[:, None]
    ideal = objective.ideal.take_along_dim(order, 2) / grid.scale
    codes, errors = torch.empty_like(ideal), torch.empty_like(ideal)
    limits = as_array(grid.low[..., 0]), as_array(grid.high[..., 0])
    for stop in range(ideal.shape[2], 0, -_BLOCK):
        block = slice(max(stop - _BLOCK, 0), stop)
        carried = errors[..., stop:] @ factor[:, stop:, block] / pivots[..., block]
        feedback = factor[:, block, block] / pivots[..., block]
        rounded = _round_block(*map(as_array, (ideal[..., block], carried, feedback)), *limits)
        codes[..., block] = torch.from_numpy(rounded)
        errors[..., block] = ideal[..., block] - codes[..., block]
    return codes.take_along_dim(order.argsort(2), 2)


@kernel
def _round_block(
    ideal: np.ndarray, carried: np.ndarray, feedback: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    codes = np.empty_like(ideal)
    for group, row in np.ndindex(ideal.shape[:2]):
        wanted, carry = ideal[group, row], carried[group, row]
        for k in range(len(wanted) - 1, -1, -1):
            code = nearest_step(wanted[k] + carry[k], low[group, row], high[group, row])
            codes[group, row, k] = code
            error, shares = wanted[k] - code, feedback[group, k]
            for j in range(k):
                carry[j] += error * shares[j]
    return codes
