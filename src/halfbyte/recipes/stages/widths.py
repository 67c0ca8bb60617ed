"""Move bits to where the output gains most, while the totals do not grow."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from halfbyte._support.errors import HalfbyteError
from halfbyte.format import packing, winograd
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer
from halfbyte.methods.allocation import cheapest_steps
from halfbyte.methods.grid import MIN_SCALE, Grid, code_limits
from halfbyte.methods.ranges import lifted, search_range
from halfbyte.methods.scales import ScaleRule
from halfbyte.methods.sensitivity import innovation
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.job import Job
from halfbyte.recipes.observation import Observations

_WINOGRAD_WEIGHT_BITS = winograd.LARGEST_CODE.bit_length() + 1
# Costs are estimates, so nothing falls far below what was asked for.
_DEEPEST_CUT = 2
# In smaller layers, ordering the channels by width takes more bytes than it gains.
_LEAST_MIXED_FAN_IN = 64
_LEAST_MIXED_WEIGHTS = 16384
_LEAST_PACKED_SHARE = 0.02
_COSTED_COLUMNS = 4608
# On the narrowest grids, feedback runs into the ends and errors stop behaving like noise.
_SATURATION = {2: 2.2, 3: 1.2}


Widths = dict[Layer, Tensor]
Twins = Sequence[Sequence[Layer]]


def _keeps_winograd(job: Job, layer: Layer) -> bool:
    return winograd.suits_winograd(layer.node, layer.kernel, job.widths[layer.name].activations)


def _is_winograd_weight(job: Job, layer: Layer) -> bool:
    return _keeps_winograd(job, layer) and job.widths[layer.name].weights <= _WINOGRAD_WEIGHT_BITS


def limits_for(job: Job, layer: Layer, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and greatest code of the layer's channels at these widths."""
    low, high = code_limits(bits, job.settings.full_range)
    if _is_winograd_weight(job, layer):
        return low.clamp(min=-winograd.LARGEST_CODE), high.clamp(max=winograd.LARGEST_CODE)
    return low, high


def activation_widths(job: Job, points: Sequence[Quantizer], seen: Observations) -> list[int]:
    """Return each point's bits. Their sum over the elements of layer inputs does not grow."""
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
            for bits in range(least, (winograd.INPUT_BITS if narrow else 8) + 1):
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


def weight_widths(
    job: Job, seen: Observations, spent_bytes: int, twins: Twins = ()
) -> dict[str, Tensor]:
    """Return each layer's bits by channel, so that the file is no larger than with uniform widths.

    That includes the nodes that unpack mixed widths, and `spent_bytes` of other additions.
    """
    nominal = job.settings.weights
    uniform = {x: torch.full((x.channels,), job.widths[x.name].weights) for x in job.layers}
    movable = [layer for layer in job.layers if _is_movable(job, layer, seen)]
    chosen = uniform
    if movable and job.settings.allocation and nominal < 7:
        least = max(2, nominal - _DEEPEST_CUT)
        tables = {layer: _weight_costs(job, layer, seen, least).cpu() for layer in movable}
        packed = _with_packed_ends(job, uniform)
        moved = _moved(job, tables, least, packed, _bytes(uniform) - spent_bytes, _bytes, twins)

        def cost(widths: Widths) -> float:
            picks = (table.gather(1, widths[x][:, None] - least) for x, table in tables.items())
            return sum(float(pick.sum()) for pick in picks)

        chosen = moved if moved and cost(moved) < cost(uniform) else uniform
    return {layer.name: bits.to(job.network.device) for layer, bits in chosen.items()}


def widths_within_size(
    job: Job, seen: Observations, file_bytes: Callable[[Widths], int], twins: Twins = ()
) -> dict[str, Tensor]:
    """Return the best bits by channel for a file of at most `--max-size`. End layers move too."""
    assert job.settings.max_size is not None
    allowed = int(job.settings.max_size * 1e6)
    movable = [
        x for x in job.layers if x.name in seen.sensitivities and not job.widths[x.name].kept
    ]
    narrowest = {
        x: torch.full((x.channels,), 2 if x in movable else job.widths[x.name].weights)
        for x in job.layers
    }
    if (least := file_bytes(narrowest)) > allowed:
        digits = 2 - math.floor(math.log10(least / 1e6))
        nearest = math.ceil((least + 1) / 1e6 * 10**digits) / 10**digits
        raise HalfbyteError(
            f"--max-size {job.settings.max_size:g} cannot be met even at 2 bits; the nearest that "
            f"can is {nearest:g}"
        )
    tables = {layer: _weight_costs(job, layer, seen, 2).cpu() for layer in movable}
    moved = tables and _moved(job, tables, 2, narrowest, allowed, file_bytes, twins)
    chosen = moved or narrowest
    return {layer.name: bits.to(job.network.device) for layer, bits in chosen.items()}


def _bytes(widths: Widths) -> int:
    codes = sum(-(-int(bits.sum()) * layer.fan_in // 8) for layer, bits in widths.items())
    return codes + packing.overhead([bits.numpy() for bits in widths.values()])


def _with_packed_ends(job: Job, widths: Widths) -> Widths:
    """Codes within ±63 fit 7 bits, so a large first or last layer can give up a bit unchanged."""
    total = sum(layer.weight.size for layer in job.layers) * job.settings.weights
    ends = (layer for layer in job.layers if job.widths[layer.name].end)
    large = [x for x in ends if x.weight.size >= _LEAST_PACKED_SHARE * total]
    return widths if job.settings.full_range else widths | {x: widths[x] - 1 for x in large}


def _moved(
    job: Job,
    tables: dict[Layer, Tensor],
    least: int,
    widths: Widths,
    allowed_bytes: int,
    measure: Callable[[Widths], int],
    twins: Twins,
) -> Widths | None:
    """Return the widths of least cost within `allowed_bytes`. Only layers in `tables` change."""
    costs = [t if _mixes_widths(job, x) else t.sum(0, keepdim=True) for x, t in tables.items()]
    sizes = torch.cat(
        [torch.full((len(c),), x.weight.size // len(c)) for x, c in zip(tables, costs, strict=True)]
    )
    budget = sum(int((widths[x] - least).sum()) * x.fan_in for x in tables)
    budget += 8 * (allowed_bytes - measure(widths))
    while budget >= 0:  # The overhead depends on the result, so the budget shrinks until it fits.
        steps = cheapest_steps(torch.cat(costs), sizes, budget)
        parts = zip(tables, steps.split(list(map(len, costs))), strict=True)
        widths = widths | {x: (least + own).expand(x.channels).contiguous() for x, own in parts}
        for layers in twins:
            widths |= dict.fromkeys(layers, torch.stack([widths[x] for x in layers]).amin(0))
        if (excess := measure(widths) - allowed_bytes) <= 0:
            return widths
        budget = int(steps @ sizes) - 8 * excess
    return None


def _mixes_widths(job: Job, layer: Layer) -> bool:
    large = layer.fan_in >= _LEAST_MIXED_FAN_IN and layer.weight.size >= _LEAST_MIXED_WEIGHTS
    return large and job.settings.scales == "channel"


def _weight_costs(job: Job, layer: Layer, seen: Observations, least: int) -> Tensor:
    """Return each channel's cost at `least` to 7 bits. An eighth adds nothing within ±63."""
    rows = job.tensor(layer.weight).flatten(1)
    rows = rows[:, :: -(-layer.fan_in // _COSTED_COLUMNS)].contiguous()
    variance = innovation(seen.summaries[name_of(layer.input)], layer.kernel, layer.groups)
    exposure = (
        variance.view(layer.groups, -1).mean(1).repeat_interleave(layer.channels // layer.groups)
    )
    exposure = lifted(exposure, seen.sensitivities[layer.name] * rows.square().sum(1), 0.01)
    exposure *= layer.fan_in / rows.shape[1]
    costs = torch.full((layer.channels, 8 - least), math.inf, device=rows.device)
    for bits in range(least, (_WINOGRAD_WEIGHT_BITS if _is_winograd_weight(job, layer) else 7) + 1):
        limits = limits_for(job, layer, torch.full_like(rows[:, :1], bits))
        finest = Grid(torch.full_like(limits[0], MIN_SCALE), *limits)
        rule = ScaleRule(finest, job.settings.scales, seen.sensitivities[layer.name])
        errors = rule.search(rows, candidates=6)[1][:, 0]
        costs[:, bits - least] = (
            seen.sensitivities[layer.name] * exposure * errors * _SATURATION.get(bits, 1)
        )
    return costs
