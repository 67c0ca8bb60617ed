"""Round every weight to its nearest code."""

from dataclasses import replace

import torch

from halfbyte.format.records import ActivationGrid, QuantizedLayer
from halfbyte.graph.layers import Layer
from halfbyte.graph.twins import by_weight
from halfbyte.methods.grid import Grid, code_limits
from halfbyte.methods.scales import ScaleRule
from halfbyte.recipes.plan import Plan
from halfbyte.simulate.recording import integer_input, layer_record, least_scale


def round_to_nearest(plan: Plan) -> Plan:
    records = {
        x.name: nearest_layer(plan, x, plan.widths[x.name].weights, integer_input(plan.grids, x))
        for x in plan.layers
    }
    return replace(plan, records=records)


def nearest_layer(
    plan: Plan, layer: Layer, width: int, input_grid: ActivationGrid | None = None
) -> QuantizedLayer:
    weight, bias = plan.network.tensor(layer.weight), plan.network.tensor(layer.bias)[:, None]
    bits = torch.full_like(bias, width)
    least = least_scale(bias, input_grid)
    for same in by_weight(map(plan.network.layer, plan.rounded)):
        for other in same if layer in same else ():  # They all get the same codes.
            own = plan.network.tensor(other.bias)[:, None], integer_input(plan.grids, other)
            least = least.maximum(least_scale(*own))
    finest = Grid(least, *code_limits(bits, plan.settings.full_range))
    rule = ScaleRule(finest, plan.settings.scales)
    grid = replace(finest, scale=rule.covering(weight.flatten(1)))
    codes = grid.steps(weight.flatten(1)).view(weight.shape)
    scale = grid.scale.max() if rule.shared else grid.scale
    return layer_record(codes, bits, scale, bias, input_grid)
