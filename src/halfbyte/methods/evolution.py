"""Evolve each output channel's codes on the layer's exact error.

The error of a channel is f(q) = (q − t)·H·(q − t)ᵀ, for codes q and ideal codes t. With the
gradient g = (q − t)·H kept, moving weights i and j by a and b changes it by exactly
2a·g_i + 2b·g_j + a²·H_ii + b²·H_jj + 2ab·H_ij. Only a mutation that survives costs O(inputs).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from halfbyte._support.jit import in_threads, kernel
from halfbyte.methods.grid import Grid, as_array

_PARTNERS = 8
# Early on, a mutation survives if it adds less than this share of one step's error. That pays
# in full only with about a hundred mutations a weight.
_HEAT = 0.1


def evolve_codes(
    codes: Tensor, gradient: Tensor, hessian: Tensor, grid: Grid, mutations: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Try `mutations` on each channel of [groups, outputs, inputs]; return codes and gradient.

    A mutation moves one weight a step, or two whose inputs are strongly correlated. Every channel
    has its own random stream, so the result does not depend on the number of threads.
    """
    groups, outputs, inputs = codes.shape
    deviation = hessian.diagonal(dim1=1, dim2=2).sqrt()
    likeness = hessian.abs().div_(deviation[:, None])
    # An input is most like itself, and being its own partner means that it moves alone.
    partners = likeness.topk(min(_PARTNERS, inputs), sorted=False).indices
    state = as_array(codes).copy(), as_array(gradient).copy()
    fixed = (hessian, deviation.square(), hessian.take_along_dim(partners, 2))
    limits = as_array(grid.low[..., 0]), as_array(grid.high[..., 0])
    seeds = np.random.SeedSequence(seed).generate_state(groups * outputs, np.uint64)
    arguments = (*state, *map(as_array, fixed), partners.int().numpy(force=True), *limits, seeds)
    heat = np.float32(_HEAT * min(1, mutations / inputs / 100))
    in_threads(_evolve, groups * outputs, torch.get_num_threads(), *arguments, mutations, heat)
    return torch.from_numpy(state[0]).to(codes), torch.from_numpy(state[1]).to(codes)


def mutate(
    codes: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    rate: float,
    steps: Sequence[int],
    rng: np.random.Generator,
) -> np.ndarray:
    """The paper's mutation: each code moves, with probability `rate`, by ± one of `steps`."""
    places = rng.choice(codes.size, rng.binomial(codes.size, rate), replace=False, shuffle=False)
    at = np.unravel_index(places, codes.shape)
    moves = rng.choice([*steps, *(-step for step in steps)], len(places))
    mutant = codes.copy()
    mutant[at] = (codes[at] + moves).clip(
        *(np.broadcast_to(x, codes.shape)[at] for x in (low, high))
    )
    return mutant


@kernel
def _evolve(
    start: int,
    stop: int,
    codes: np.ndarray,
    gradients: np.ndarray,
    hessian: np.ndarray,
    diagonals: np.ndarray,
    couplings: np.ndarray,
    partners: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    seeds: np.ndarray,
    mutations: int,
    heat: float,
) -> None:
    _, outputs, inputs = codes.shape
    one, zero = np.float32(1), np.float32(0)
    for channel in range(start, stop):
        group, row = divmod(channel, outputs)
        q, g, diagonal = codes[group, row], gradients[group, row], diagonals[group]
        low, high, state = lows[group, row], highs[group, row], seeds[channel]
        cooling = heat / (np.float32(0.8) * mutations)
        for trial in range(mutations):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            i = np.int64(state >> np.uint64(40)) * inputs >> 24
            pick = (np.int64(state >> np.uint64(24)) & 0xFFFF) * partners.shape[2] >> 16
            j, coupling = partners[group, i, pick], couplings[group, i, pick]
            # The first weight goes downhill, and its partner goes downhill from there.
            a = -one if g[i] > 0 else one
            slope = g[j] + a * coupling
            b = zero if j == i else -one if slope > 0 else one
            change = 2 * a * g[i] + diagonal[i] + 2 * b * slope + b * b * diagonal[j]
            if (
                change < max(heat - cooling * trial, -1e-5) * diagonal[i]
                and low <= q[i] + a <= high
                and low <= q[j] + b <= high
            ):
                q[i] += a
                q[j] += b
                first, second = hessian[group, i], hessian[group, j]
                for k in range(inputs):
                    g[k] += a * first[k] + b * second[k]
