"""Choose a layer's codes and scales so that its output matches the float output.

Weights are [groups, outputs, inputs] throughout.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from halfbyte._support.jit import kernel
from halfbyte.methods.grid import Grid, as_array, nearest_step
from halfbyte.methods.moments import Moments
from halfbyte.methods.scales import at_least

_BLOCK = 128
_LEAST_DAMPING = 0.005
_EMPHASIS = 0.4
_TAP_CORRELATION = 0.8
# Small layers are rounded on several scales, within this many products in all.
_TRIAL_PRODUCTS = 1 << 31
_MOST_TRIALS = 32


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

    @property
    def importance(self) -> Tensor:
        """By input, the part of a rounding error that feedback cannot cancel."""
        pivots = self.factor.diagonal(dim1=1, dim2=2).square()
        return pivots.take_along_dim(self.order.argsort(1), 1) / pivots.mean(1, True)


def tap_emphasis(kernel: tuple[int, ...], coherence: float) -> Tensor | None:
    """Return [taps, taps]: the extra cost of errors that a kernel's taps have in common.

    Those make a smooth output error, which costs `coherence` times as much as white noise.
    """
    if math.prod(kernel) == 1:
        return None
    taps = torch.ones(kernel).nonzero().float()
    return _EMPHASIS * (coherence - 1) * _TAP_CORRELATION ** torch.cdist(taps, taps, p=1)


def refit(
    weight: Tensor,
    moments: Moments,
    emphasis: Tensor | None = None,
    guarded: bool = False,
    one_order: bool = False,
) -> Objective:
    """Pose min E‖y − w·x‖² + (w − weight)·P·(w − weight)ᵀ, where x is the quantized input and y
    the float output. Its solution cancels what it can of earlier layers' error.

    P is a diagonal damping, plus `emphasis` ⊗ the covariance of channels. The moments' covariance
    is used up. A `guarded` layer will meet inputs unlike these, so P weighs as much as they do.
    With `one_order`, all groups round their inputs in the same order.
    """
    hessian = moments.covariance
    variance = hessian.diagonal(dim1=1, dim2=2)
    # The fewer rows there are for each input, the more the trained weights are trusted.
    strength = (1 if guarded else _LEAST_DAMPING) + weight.shape[2] / moments.rows
    typical = variance.mean(1, keepdim=True).clamp(min=0)
    typical += 1e-3 * typical.mean() + 1e-6 * moments.input_mean.square().mean() + 1e-30
    damping = strength * (variance.clamp(min=0) + typical) / 2
    variance += damping
    pull = moments.cross + weight * damping[:, None]
    if emphasis is not None:
        groups, taps = len(hessian), len(emphasis)
        blocks = hessian.view(groups, taps, -1, taps, hessian.shape[1] // taps)
        channels = blocks.diagonal(dim1=1, dim2=3).mean(-1)
        emphasis = emphasis.to(hessian)
        blocks.addcmul_(emphasis[:, None, :, None], channels[:, None, :, None, :])
        by_tap = weight.reshape(groups, -1, taps, channels.shape[1])
        pull += ((emphasis @ by_tap).flatten(1, 2) @ channels).view_as(pull)

    ranked = (variance / variance.mean(1, True)).mean(0) if one_order else variance
    order = ranked.expand_as(variance).argsort(dim=1, stable=True)
    ordered = _columns(hessian.gather(1, order[..., None].expand_as(hessian)), order)
    factor = torch.linalg.cholesky(ordered)
    solved = _columns(pull, order)
    for triangle, upper in ((factor.mT, True), (factor, False)):  # cholesky_solve would copy L.
        solved = torch.linalg.solve_triangular(triangle, solved, upper=upper, left=False)
    ideal = _columns(solved, order.argsort(1))
    return Objective(hessian, ideal, pull, order, factor)


def _columns(matrix: Tensor, order: Tensor) -> Tensor:
    """Reorder each group's columns. `take_along_dim` would build an index as large as H."""
    return matrix.gather(2, order[:, None].expand_as(matrix))


def round_on_best_scale(objective: Objective, grid: Grid, least: Tensor) -> tuple[Tensor, Tensor]:
    """Round on scales around the grid's, none finer than `least`; return each row's best
    codes and scale. Each scale is a fresh draw of the errors, so short rows gain most."""
    groups, outputs, inputs = objective.ideal.shape
    trials = min(_TRIAL_PRODUCTS // (groups * outputs * inputs**2), _MOST_TRIALS)
    if trials < 3:
        return round_with_feedback(objective, grid)[0], grid.scale
    stretch = torch.linspace(0.92, 1.16, trials, dtype=least.dtype, device=least.device)
    scale = at_least(grid.scale * stretch, least).view(groups, -1, 1)
    ideal, low, high = (
        x.repeat_interleave(trials, 1) for x in (objective.ideal, grid.low, grid.high)
    )
    codes, costs = round_with_feedback(replace(objective, ideal=ideal), Grid(scale, low, high))
    best = costs.view(groups, outputs, trials).argmin(2)
    rows = (best + trials * torch.arange(outputs, device=best.device))[..., None]
    return codes.take_along_dim(rows, 1), scale.take_along_dim(rows, 1)


def round_with_feedback(objective: Objective, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the codes on a uniform grid, and each row's cost."""
    limits = as_array(grid.low[..., 0]), as_array(grid.high[..., 0])

    def round_block(_: slice, *tensors: Tensor) -> tuple[np.ndarray, np.ndarray]:
        ideal, carried, feedback = map(as_array, tensors)
        return _round_block(ideal, carried, feedback, *limits), carried

    return feedback_pass(objective, grid.scale, round_block)


def feedback_pass(
    objective: Objective,
    scale: Tensor,
    round_block: Callable[[slice, Tensor, Tensor, Tensor], tuple[np.ndarray, np.ndarray]],
) -> tuple[Tensor, Tensor]:
    """Return codes and each row's cost, rounding one input at a time and moving the rest to make up
    for it (GPTQ).

    With H = L·Lᵀ the cost is Σ_k L_kk²·(e_k + Σ_{j>k} e_j·L_jk / L_kk)², for errors e. So going
    from the last input to the first, input k is rounded after adding the inner sum to it.
    `round_block` does that within some inputs, given their ideal codes, what later blocks add to
    the inner sums, and L_jk / L_kk. It returns their codes and whole inner sums.
    """
    factor, order = objective.factor, objective.order
    pivots = factor.diagonal(dim1=1, dim2=2)[:, None]
    ideal = _columns(objective.ideal, order) / scale
    codes, errors, costs = torch.empty_like(ideal), torch.empty_like(ideal), torch.zeros_like(scale)
    for stop in range(ideal.shape[2], 0, -_BLOCK):
        block = slice(max(stop - _BLOCK, 0), stop)
        carried = errors[..., stop:] @ factor[:, stop:, block] / pivots[..., block]
        feedback = factor[:, block, block] / pivots[..., block]
        rounded, sums = round_block(block, ideal[..., block], carried, feedback)
        codes[..., block] = torch.from_numpy(rounded)
        errors[..., block] = ideal[..., block] - codes[..., block]
        left = (errors[..., block] + torch.from_numpy(sums).to(errors)) * pivots[..., block]
        costs = costs + (left * scale).square().sum(2, True)
    return _columns(codes, order.argsort(1)), costs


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
