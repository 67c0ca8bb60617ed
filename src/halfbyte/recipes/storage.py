"""The ways to store a layer's weights, and what each costs in error and in bytes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfbyte.format import trellis, winograd
from halfbyte.format.drafts import Draft
from halfbyte.graph.layers import Layer
from halfbyte.methods.allocation import Option
from halfbyte.methods.grid import MIN_SCALE, Grid, code_limits
from halfbyte.methods.levels import expected_errors, warp_for, warped_levels
from halfbyte.methods.ranges import lifted
from halfbyte.methods.scales import ScaleRule
from halfbyte.methods.sensitivity import innovation
from halfbyte.methods.trellis_coding import TrellisRule
from halfbyte.recipes.layer_problem import trellis_rule
from halfbyte.recipes.plan import Plan

WIDEST = 7  # An eighth bit adds nothing within ±63.
_WINOGRAD_WEIGHT_BITS = winograd.LARGEST_CODE.bit_length() + 1
_TABLE = trellis.SUBSETS, trellis.SLOTS
_COSTED_COLUMNS = 4608
# On the narrowest grids, feedback runs into the ends and errors stop behaving like noise.
_SATURATION = {False: {2: 2.2, 3: 1.2}, True: {2: 1.7, 3: 1.15}}
# A runtime holds some 25 bytes for each trellis-coded weight while it unpacks them.
_MOST_CODED_WEIGHTS = 12 << 20
_LEAST_FITTED_WEIGHTS = 1 << 18  # Smaller layers gain too little from a table of their own.
# Roughly, the bytes of a layer's nodes for a trellis, for mixed widths, and more for both.
_CODED_BYTES, _MIXED_BYTES, _BOTH_BYTES = 45, 110, 100


class Storage(NamedTuple):
    """A layer's `bits` by channel, and whether they are trellis-`coded`."""

    bits: Tensor
    coded: bool = False

    @property
    def widths(self) -> set[int]:
        return set(self.bits.unique().tolist())


Storages = Mapping[Layer, Storage]


def keeps_winograd(plan: Plan, layer: Layer) -> bool:
    return winograd.suits_winograd(layer.node, layer.kernel, plan.widths[layer.name].activations)


def _is_winograd_weight(plan: Plan, layer: Layer) -> bool:
    return keeps_winograd(plan, layer) and plan.widths[layer.name].weights <= _WINOGRAD_WEIGHT_BITS


def limits_for(plan: Plan, layer: Layer, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and greatest uniform code of the layer's channels at these widths."""
    low, high = code_limits(bits, plan.settings.full_range)
    if _is_winograd_weight(plan, layer):
        return low.clamp(min=-winograd.LARGEST_CODE), high.clamp(max=winograd.LARGEST_CODE)
    return low, high


def _largest_level(plan: Plan, layer: Layer) -> int:
    return int(limits_for(plan, layer, torch.tensor(8))[1])


def _owns_levels(layer: Layer) -> bool:
    return layer.weight.size >= _LEAST_FITTED_WEIGHTS


def _sampled_rows(plan: Plan, layer: Layer) -> Tensor:
    rows = plan.network.tensor(layer.weight).flatten(1)
    return rows[:, :: -(-layer.fan_in // _COSTED_COLUMNS)].contiguous()


def trellis_rules(plan: Plan) -> dict[str, TrellisRule]:
    """Return the rule of each coded layer. Those without a table of their own share one warp."""
    storages = {x: Storage(plan.bits[x.name], x.name in plan.coded) for x in plan.layers}
    warps = {x: warp_for(_sampled_rows(plan, x)) for x in storages if storages[x].coded}
    sizes = {x: x.weight.size for x in warps if not _owns_levels(x)}
    common = sum(warps[x] * size for x, size in sizes.items()) / max(sum(sizes.values()), 1)
    # A uniform grid takes no more bytes if the file needs no more streams for it.
    streamed = {n for x in storages.values() if not x.coded and x.widths != {4} for n in x.widths}
    rules = {}
    for layer, warp in warps.items():
        own, largest = storages[layer], _largest_level(plan, layer)
        levels = warped_levels(largest, max(own.widths), common if layer in sizes else warp)
        rule = trellis_rule(layer, own.bits, levels, largest)
        or_uniform = own.widths == {4} or own.widths <= streamed
        rules[layer.name] = replace(rule, owns=layer not in sizes, or_uniform=or_uniform)
    return rules


def drafts(plan: Plan, storages: Storages) -> dict[Layer, Draft]:
    drafted = {}
    for index, (layer, storage) in enumerate(storages.items()):
        levels = None
        if storage.coded:
            # Only whether two tables differ counts.
            mark = index + 1 if _owns_levels(layer) else 0
            marks = mark, _largest_level(plan, layer), max(storage.widths) == trellis.WIDTHS[-1]
            levels = np.resize(np.array(marks, np.int32).view(np.int8), _TABLE)
        drafted[layer] = Draft(layer.weight.shape, storage.bits.to(torch.uint8).numpy(), levels)
    return drafted


class Prices:
    """Each channel's cost at each of `widths`, on either grid. It is infinite where not allowed."""

    def __init__(self, plan: Plan, layer: Layer, widths: range) -> None:
        self._layer, self._widths = layer, widths
        self._may_mix = plan.settings.scales == "channel"
        rows, sensitivity = _sampled_rows(plan, layer), plan.observed.sensitivities[layer.name]
        variance = innovation(plan.input_summary(layer), layer.kernel, layer.groups)
        exposure = variance.view(layer.groups, -1).mean(1)
        exposure = exposure.repeat_interleave(layer.channels // layer.groups)
        exposure = lifted(exposure, sensitivity * rows.square().sum(1), 0.01)
        weight = sensitivity * exposure * layer.fan_in / rows.shape[1]
        self._costs = {x: torch.full((len(rows), len(widths)), math.inf) for x in (False, True)}
        for coded, costs in self._costs.items():
            for column, bits in enumerate(widths):
                if _allows(plan, layer, bits, coded):
                    errors = _errors(plan, layer, rows, bits, coded)
                    costs[:, column] = weight * errors * _SATURATION[coded].get(bits, 1)

    def cost(self, storage: Storage) -> float:
        columns = storage.bits[:, None] - self._widths.start
        return float(self._costs[storage.coded].gather(1, columns).double().sum())

    def options(self, coded: bool) -> list[Option]:
        """Return the choices of one width for the layer, and of one for each channel."""
        layer, costs = self._layer, self._costs[coded].double()
        if not costs[:, 0].isfinite().all():
            return []
        whole = Option(costs.sum(0, keepdim=True), layer.weight.size, 8 * _CODED_BYTES * coded)
        if not self._may_mix:
            return [whole]
        if coded:  # The widest shares a layer with no other.
            costs = costs.where(torch.tensor(self._widths) < trellis.WIDTHS[-1], math.inf)
        order = layer.channels * (1 if layer.channels <= 256 else 2)
        extra = whole.overhead + 8 * (_MIXED_BYTES + _BOTH_BYTES * coded + order)
        return [whole, Option(costs, layer.fan_in, extra)]


def _allows(plan: Plan, layer: Layer, bits: int, coded: bool) -> bool:
    narrow = _is_winograd_weight(plan, layer)
    if not coded:
        return not narrow or bits <= _WINOGRAD_WEIGHT_BITS
    shaped = layer.channels >= trellis.LEAST_CHANNELS and layer.weight.size <= _MOST_CODED_WEIGHTS
    # Five uniform bits already reach every code that Winograd takes.
    widest = _WINOGRAD_WEIGHT_BITS - 1 if narrow else trellis.WIDTHS[-1]
    return plan.settings.may_code and shaped and bits <= widest


def _errors(plan: Plan, layer: Layer, rows: Tensor, bits: int, coded: bool) -> Tensor:
    if coded:
        return expected_errors(rows, bits, _largest_level(plan, layer))
    limits = limits_for(plan, layer, torch.full_like(rows[:, :1], bits))
    finest = Grid(torch.full_like(limits[0], MIN_SCALE), *limits)
    rule = ScaleRule(finest, plan.settings.scales, plan.observed.sensitivities[layer.name])
    return rule.search(rows, candidates=6)[1][:, 0]
