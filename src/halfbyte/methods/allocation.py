"""Share a budget of bits among channels or layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def allocate_bits(ranges: Tensor, bits: int, least: int = 2, most: int = 8) -> Tensor:
    """Return a width for each channel by Banner et al.'s rule: bins in proportion to α^(2/3).

    That is M_i = round(⅔·log2 α_i + c), within `least` and `most`. The paper fixes c by a budget of
    bins, which leaves bits unspent; here c makes the mean width exactly `bits`.
    """
    widths = torch.arange(least, most + 1, device=ranges.device)
    # Under these costs the best next bit always goes where ⅔·log2 α − M is greatest.
    costs = ranges.double().clamp(min=1e-30)[:, None] ** (4 / 3) / 4.0**widths
    return least + cheapest_steps(costs, torch.ones_like(ranges), (bits - least) * len(ranges))


def cheapest_steps(costs: Tensor, sizes: Tensor, budget: float) -> Tensor:
    """Return how many extra bits each item gets, so that total cost is least within `budget`.

    `costs[i, k]` is item i's cost with k extra bits, infinite where it cannot have that many, and
    each of its bits takes `sizes[i]` of the budget. Bits go out in order of gain per size, which is
    optimal for convex costs up to the last items that fit.
    """
    gains = (costs[:, :-1] - costs[:, 1:]).double() / sizes[:, None]
    gains = gains.nan_to_num(-torch.inf, neginf=-torch.inf).cummin(1).values
    order = gains.ravel().argsort(descending=True, stable=True)[: int(gains.isfinite().sum())]
    steps, size_of = [0] * len(costs), sizes.tolist()
    for item in (order // max(gains.shape[1], 1)).tolist():
        if size_of[item] <= budget:
            budget -= size_of[item]
            steps[item] += 1
    return torch.tensor(steps, dtype=torch.int64, device=costs.device)


class Option(NamedTuple):
    """One way to store a layer: items with `costs` as for `cheapest_steps`, each of this `size`.
    Choosing it takes `overhead` of the budget."""

    costs: Tensor
    size: int
    overhead: int


def cheapest_options(menus: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """Return which option of each menu to take, so that total cost is least within `budget`.

    Each takes the one with the least cost + λ · bits, and λ is bisected until the bits fit.
    """
    options = [option for menu in menus for option in menu]
    costs = np.concatenate([option.costs.numpy() for option in options])
    counts = [len(option.costs) for option in options]
    bits = np.repeat([x.size for x in options], counts)[:, None] * np.arange(costs.shape[1])
    overheads, firsts = np.array([x.overhead for x in options]), np.cumsum([0, *counts[:-1]])
    starts = np.cumsum([0, *map(len, menus[:-1])])

    def chosen(price: float) -> tuple[list[int], int]:
        best = np.arange(len(costs)), (costs + price * bits).argmin(1)
        cost, used = (np.add.reduceat(x[best], firsts) for x in (costs, bits))
        totals = np.split(cost + price * (used + overheads), starts[1:])
        picks = [int(own.argmin()) for own in totals]
        return picks, int((used + overheads)[starts + picks].sum())

    low, high = -300.0, 300.0  # Of log2 λ.
    while high - low > 0.01:
        middle = (low + high) / 2
        low, high = (middle, high) if chosen(2**middle)[1] > budget else (low, middle)
    return chosen(2**high)[0]
