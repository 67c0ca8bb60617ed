"""Move bits to where the output gains most, while the totals do not grow."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from halfbyte.format import packing
from halfbyte.format.nodes import name_of
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Point
from halfbyte.grid import code_limits
from halfbyte.methods.allocation import cheapest_steps
from halfbyte.methods.ranges import search_range
from halfbyte.methods.rounding import search_scales
from halfbyte.methods.sensitivity import innovation
from halfbyte.workflows.job import Job
from halfbyte.workflows.observation import Observations

# Winograd F(2×2, 3×3) is exact in bytes for activations of up to 6 bits and weights within ±14,
# since a transformed weight is a signed sum of at most nine.
_WINOGRAD_ACTIVATION_BITS = 6
_WINOGRAD_WEIGHT_BITS = 5
_WINOGRAD_CODE = 14
# Costs are estimates, so nothing falls far below what was asked for.
DEEPEST_CUT = 2
# In a layer with fewer inputs, ordering the channels by width takes more bytes than it gains.
_LEAST_MIXED_FAN_IN = 64
_COSTED_COLUMNS = 4608


def _keeps_winograd(job: Job, layer: Layer) -> bool:
    narrow = job.widths[layer.name].activations <= _WINOGRAD_ACTIVATION_BITS
    return narrow and layer.suits_winograd


def _is_winograd_weight(job: Job, layer: Layer) -> bool:
    return _keeps_winograd(job, layer) and job.widths[layer.name].weights <= _WINOGRAD_WEIGHT_BITS


def limits_for(job: Job, layer: Layer, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and greatest code of the layer's channels at these widths."""
    low, high = code_limits(bits, job.settings.full_range)
    if _is_winograd_weight(job, layer):
        return low.clamp(min=-_WINOGRAD_CODE), high.clamp(max=_WINOGRAD_CODE)
    return low, high


def activation_widths(job: Job, points: Sequence[Point], seen: Observations) -> list[int]:
    """Return each point's bits. Their sum over layer inputs, weighted by elements, does not grow."""
    widths = {point: point.bits for point in points}
    movable = [
        point
        for point in points
        if point.bits < 8 and all(_is_movable(job, layer, seen) for layer in point.readers)
    ]
    if movable and job.settings.allocation:
        least = max(2, job.settings.activations - 1)
        costs = torch.full((len(movable), 9 - least), math.inf)
        for row, point in zip(costs, movable, strict=True):
            narrow = any(_keeps_winograd(job, layer) for layer in point.readers)
            summary = seen.summaries[name_of(point.measured)]
            for bits in range(least, (_WINOGRAD_ACTIVATION_BITS if narrow else 8) + 1):
                row[bits - least] = search_range(summary, bits)[1]
        shapes = job.network.shapes
        sizes = torch.tensor(
            [sum(math.prod(shapes[name_of(x.input)]) for x in point.readers) for point in movable]
        )
        steps = cheapest_steps(costs, sizes, (job.settings.activations - least) * int(sizes.sum()))
        widths |= dict(zip(movable, (least + steps).tolist(), strict=True))
    return list(widths.values())


def _is_movable(job: Job, layer: Layer, seen: Observations) -> bool:
    return not job.widths[layer.name].pinned and layer.name in seen.sensitivities


def weight_widths(job: Job, seen: Observations, spent_bytes: int) -> dict[str, Tensor]:
    """Return each layer's bits by channel, so that the file is no larger than with uniform widths.

    That includes the nodes that unpack mixed widths, and `spent_bytes` of other additions.
    """
    nominal, device = job.settings.weights, job.network.device
    widths = {
        layer.name: torch.full((layer.channels,), job.widths[layer.name].weights, device=device)
        for layer in job.layers
    }
    movable = [layer for layer in job.layers if _is_movable(job, layer, seen)]
    if not movable or not job.settings.allocation or nominal >= 7:
        return widths
    least = max(2, nominal - DEEPEST_CUT)
    costs, sizes, overhead = [], [], spent_bytes + packing.STREAMS_OVERHEAD
    for layer in movable:
        table = _weight_costs(job, layer, seen, least)
        mixed = (
            layer.fan_in >= _LEAST_MIXED_FAN_IN
            and layer.weight.size >= 100 * packing.LAYER_OVERHEAD
        )
        costs.append(table if mixed else table.sum(0, keepdim=True))
        sizes.append(torch.full((len(costs[-1]),), layer.weight.size // len(costs[-1])))
        order_bytes = layer.channels * packing.order_dtype(layer.channels).itemsize
        overhead += packing.LAYER_OVERHEAD + order_bytes if mixed else packing.LAYER_OVERHEAD // 3
    table, size = torch.cat(costs).cpu(), torch.cat(sizes)
    steps = cheapest_steps(table, size, (nominal - least) * int(size.sum()) - 8 * overhead)
    if table.take_along_dim(steps[:, None], 1).sum() < table[:, nominal - least].sum():
        for layer, own in zip(movable, steps.split([len(part) for part in costs]), strict=True):
            widths[layer.name] = (least + own).expand(layer.channels).contiguous().to(device)
    return widths


def _weight_costs(job: Job, layer: Layer, seen: Observations, least: int) -> Tensor:
    """Return each channel's cost at `least` to 7 bits. An eighth adds nothing within ±63."""
    rows = job.tensor(layer.weight).flatten(1)
    rows = rows[:, :: -(-layer.fan_in // _COSTED_COLUMNS)].contiguous()
    variance = innovation(seen.summaries[name_of(layer.input)], layer.kernel, layer.groups)
    exposure = (
        variance.view(layer.groups, -1).mean(1).repeat_interleave(layer.channels // layer.groups)
    )
    exposure = (exposure + 0.01 * exposure.mean()) * layer.fan_in / rows.shape[1]
    costs = torch.full((layer.channels, 8 - least), math.inf, device=rows.device)
    for bits in range(least, (_WINOGRAD_WEIGHT_BITS if _is_winograd_weight(job, layer) else 7) + 1):
        limits = limits_for(job, layer, torch.full_like(rows[:, :1], bits))
        errors = search_scales(rows, *limits, candidates=6)[1][:, 0]
        costs[:, bits - least] = seen.sensitivities[layer.name] * exposure * errors
    return costs
