"""Give activation channels scales of their own, folded into the weights around them."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from halfbyte.format.records import QuantizedLayer
from halfbyte.graph.channels import ChannelGroup, channel_groups, gate_reach, rescale
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer
from halfbyte.graph.twins import twin_values
from halfbyte.methods.equalization import LEVELS, Term, activation_term, equalize, weight_term
from halfbyte.methods.grid import Grid
from halfbyte.methods.sensitivity import innovation
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.plan import Plan
from halfbyte.simulate.recording import grid_record

# The share of a group's cost that factors may leave. Across a gate they add an operator.
_WORTHWHILE = 0.9
_WORTHWHILE_GATED = 0.7
_GATE_OVERHEAD = 200
# Allocation, feedback and refitting leave about this share of the weights' plain rounding noise.
_WEIGHT_SHARE = 1 / 8
_SOFT_MAXIMUM = 6.0


def groups_of(plan: Plan) -> dict[str, ChannelGroup]:
    tied = twin_values(plan.network.graph, plan.twin_layers)
    return channel_groups(plan.network, plan.layers, tied)


def with_factors(plan: Plan, name: str, record: QuantizedLayer) -> QuantizedLayer:
    """Return a layer's record with its factors noted."""
    before, after = (
        (side[name] * LEVELS).round().numpy(force=True).astype(np.uint8) if name in side else None
        for side in (plan.input_factors, plan.output_factors)
    )
    return replace(record, input_factors=before, output_factors=after)


def fold_factors(plan: Plan) -> Plan:
    """Rescale each group of channels where that pays."""
    plan = replace(plan, network=plan.network.copy())
    groups = groups_of(plan)
    price = _price_of_a_byte(plan) if any(x.gates for x in groups.values()) else 0
    for group in dict.fromkeys(groups.values()):
        own = [x for x in plan.quantizers if groups.get(x.measured) is group]
        if (factors := _worthwhile_factors(plan, group, own, price)) is not None:
            plan = _folded(plan, group, factors)
    return plan


def _worthwhile_factors(
    plan: Plan, group: ChannelGroup, own: list[Quantizer], price: float
) -> Tensor | None:
    sensitivities, scales = plan.observed.sensitivities, plan.settings.scales
    measured = all(layer.name in sensitivities for layer in group.producers + group.consumers)
    # Across a gate, factors need a grid in steps of 1/255.
    passes_gates = bool(plan.quantizers) and scales != "fixed-point"
    if not (group.scalable and measured) or (group.gates and not passes_gates):
        return None
    terms = [activation_term(plan.summary(x.measured), x.bits) for x in own]
    terms += [_weight_term(plan, layer) for layer in group.consumers if layer.groups == 1]
    if scales != "channel":
        terms += [_shared_scale_term(plan, layer) for layer in group.producers]
    floor = torch.zeros_like(sensitivities[group.producers[0].name])
    for value, cap in group.caps:
        floor = floor.maximum(plan.summary(name_of(value)).most / cap)
    factors, left = equalize(terms, floor)
    ones = torch.ones_like(floor, dtype=torch.float64)
    gains = [float(x.cost(ones) - x.cost(factors.double())) for x in terms]
    gain = sum(gains[: len(own)]) + _WEIGHT_SHARE * sum(gains[len(own) :])
    if group.gates and gain < price * _bytes(group, len(factors)):
        return None
    return factors if left <= (_WORTHWHILE_GATED if group.gates else _WORTHWHILE) else None


def _folded(plan: Plan, group: ChannelGroup, factors: Tensor) -> Plan:
    """Edit the stage's own copy of the graph, and return the plan that matches it."""
    grids, seen = dict(plan.grids), plan.observed
    restorers = rescale(plan.network, group, factors.numpy(force=True))
    for gate, restorer in zip(group.gates, restorers, strict=True):
        for value, ends in ((restorer.outputs[0], gate_reach(gate)), (restorer.inputs[1], (0, 1))):
            least, most = torch.tensor(ends, dtype=torch.float32)
            grids[name_of(value)] = grid_record(Grid.spanning(least, most, 8))
    values = {name_of(value) for value in group.values} & seen.summaries.keys()
    producers, consumers = ([x.name for x in side] for side in (group.producers, group.consumers))
    return replace(
        plan.with_observed(
            summaries={name: seen.summaries[name].divided(factors) for name in values},
            sensitivities={name: seen.sensitivities[name] * factors.square() for name in producers},
        ),
        grids=grids,
        input_factors={**plan.input_factors, **dict.fromkeys(consumers, factors)},
        output_factors={**plan.output_factors, **dict.fromkeys(producers, factors)},
        factor_bytes=plan.factor_bytes + _bytes(group, len(factors)),
    )


def _bytes(group: ChannelGroup, channels: int) -> int:
    stored = channels * 4 // 3 + 16 * len(group.producers + group.consumers)  # As base64, deflated.
    return stored + len(group.gates) * (channels + _GATE_OVERHEAD)


def _price_of_a_byte(plan: Plan) -> float:
    """Factors take their bytes from the weights, whose cost grows fourfold with each bit less."""
    weights = sum(layer.weight.size for layer in plan.layers)
    return weight_cost(plan) * math.log(4) * 8 / weights


def weight_cost(plan: Plan) -> float:
    """Return about what the rounding of all weights will cost at the output."""
    measured = (x for x in plan.layers if x.name in plan.observed.sensitivities)
    return _WEIGHT_SHARE * sum(_weight_noise(plan, layer) for layer in measured)


def _weight_noise(plan: Plan, layer: Layer) -> float:
    rows = plan.network.tensor(layer.weight).flatten(1).square().sum(1)
    variance = innovation(plan.input_summary(layer), layer.kernel, layer.groups)
    exposure = variance.view(layer.groups, -1).mean(1).repeat_interleave(len(rows) // layer.groups)
    return _relative_error(plan, layer) * float(
        plan.observed.sensitivities[layer.name] @ (rows * exposure)
    )


def _relative_error(plan: Plan, layer: Layer) -> float:
    return 3.5 / 4 ** min(plan.widths[layer.name].weights, 7)  # Of a well-scaled row.


def _weight_term(plan: Plan, layer: Layer) -> Term:
    squares = (
        plan.network.tensor(layer.weight)
        .square()
        .reshape(layer.channels, layer.weight.shape[1], -1)
    )
    relative_error = _relative_error(plan, layer)
    energy = (
        plan.observed.sensitivities[layer.name] @ squares.sum(2) * relative_error / squares.shape[1]
    )
    return weight_term(energy, innovation(plan.input_summary(layer), layer.kernel, 1))


def _shared_scale_term(plan: Plan, layer: Layer) -> Term:
    """With one scale for the layer, the step follows its widest rows."""
    reach = plan.network.tensor(layer.weight).flatten(1).abs().amax(1).double() + 1e-30
    bits = min(plan.widths[layer.name].weights, 7)
    variance = innovation(plan.input_summary(layer), layer.kernel, layer.groups)
    exposure = variance.view(layer.groups, -1).mean(1) * layer.fan_in
    gain = plan.observed.sensitivities[layer.name] * exposure.repeat_interleave(
        len(reach) // layer.groups
    )
    step = 2 * reach.max() / reach.norm(_SOFT_MAXIMUM) / 2**bits
    return Term(gain.double() * step**2 / 12, reach, _SOFT_MAXIMUM)
