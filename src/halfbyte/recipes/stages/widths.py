"""Move bits to where the output gains most, while the totals do not grow."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from halfbyte._support.errors import HalfbyteError
from halfbyte.format import packing, winograd
from halfbyte.format.writer import most_bytes
from halfbyte.graph.layers import Layer
from halfbyte.methods.allocation import cheapest_steps
from halfbyte.methods.grid import MIN_SCALE, Grid, code_limits
from halfbyte.methods.ranges import lifted, search_range
from halfbyte.methods.scales import ScaleRule
from halfbyte.methods.sensitivity import innovation
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.stages.factors import with_factors
from halfbyte.recipes.stages.sharing import with_shared_codes
from halfbyte.simulate.recording import integer_input, layer_record

_WINOGRAD_WEIGHT_BITS = winograd.LARGEST_CODE.bit_length() + 1
# Costs are estimates, so nothing falls far below what was asked for.
_DEEPEST_CUT = 2
# In smaller layers, ordering the channels by width takes more bytes than it gains.
_LEAST_MIXED_FAN_IN = 64
_LEAST_MIXED_WEIGHTS = 16384
_LEAST_PACKED_SHARE = 0.02
_COSTED_COLUMNS = 4608
_NOTES_BYTES = 700  # The most that the metadata takes.
# On the narrowest grids, feedback runs into the ends and errors stop behaving like noise.
_SATURATION = {2: 2.2, 3: 1.2}


Widths = dict[Layer, Tensor]


def _keeps_winograd(plan: Plan, layer: Layer) -> bool:
    return winograd.suits_winograd(layer.node, layer.kernel, plan.widths[layer.name].activations)


def _is_winograd_weight(plan: Plan, layer: Layer) -> bool:
    return _keeps_winograd(plan, layer) and plan.widths[layer.name].weights <= _WINOGRAD_WEIGHT_BITS


def limits_for(plan: Plan, layer: Layer, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and greatest code of the layer's channels at these widths."""
    low, high = code_limits(bits, plan.settings.full_range)
    if _is_winograd_weight(plan, layer):
        return low.clamp(min=-winograd.LARGEST_CODE), high.clamp(max=winograd.LARGEST_CODE)
    return low, high


def allocate_activation_bits(plan: Plan) -> Plan:
    """The sum of bits over the elements of layer inputs does not grow."""
    readers = {x: list(map(plan.network.layer, x.readers)) for x in plan.quantizers if x.bits < 8}
    movable = {x: own for x, own in readers.items() if all(_is_movable(plan, y) for y in own)}
    if not (movable and plan.settings.allocation):
        return plan
    least, shapes = max(2, plan.settings.activations - 1), plan.network.shapes
    costs = torch.full((len(movable), 9 - least), math.inf, dtype=torch.float32)
    for row, (quantizer, layers) in zip(costs, movable.items(), strict=True):
        narrow = any(_keeps_winograd(plan, layer) for layer in layers)
        for bits in range(least, (winograd.INPUT_BITS if narrow else 8) + 1):
            row[bits - least] = search_range(plan.summary(quantizer.measured), bits)[1]
    sizes = [sum(math.prod(shapes[name_of(x.input)]) for x in own) for own in movable.values()]
    budget = (plan.settings.activations - least) * sum(sizes)
    steps = cheapest_steps(costs, torch.tensor(sizes), budget).tolist()
    moved = {x: replace(x, bits=least + step) for x, step in zip(movable, steps, strict=True)}
    return replace(plan, quantizers=tuple(moved.get(x, x) for x in plan.quantizers))


def _is_movable(plan: Plan, layer: Layer) -> bool:
    return not plan.widths[layer.name].pinned and layer.name in plan.observed.sensitivities


def allocate_weight_bits(plan: Plan) -> Plan:
    size = plan.settings.max_size
    chosen = _within_uniform(plan) if size is None else _within_size(plan, size)
    return replace(plan, bits={x.name: bits.to(plan.network.device) for x, bits in chosen.items()})


def _within_uniform(plan: Plan) -> Widths:
    """Return the best bits by channel for a file that is no larger than with uniform widths.

    That includes the nodes that unpack mixed widths, and the channel factors.
    """
    uniform = {x: torch.full((x.channels,), plan.widths[x.name].weights) for x in plan.layers}
    movable = [layer for layer in plan.layers if _is_movable(plan, layer)]
    if not (movable and plan.settings.allocation and plan.settings.weights < 7):
        return uniform
    least, allowed = max(2, plan.settings.weights - _DEEPEST_CUT), _bytes(uniform)
    tables = {layer: _weight_costs(plan, layer, least).cpu() for layer in movable}
    packed = _with_packed_ends(plan, uniform)
    moved = _moved(plan, tables, least, packed, allowed - plan.factor_bytes, _bytes)

    def cost(widths: Widths) -> float:
        picks = (table.gather(1, widths[x][:, None] - least) for x, table in tables.items())
        return sum(float(pick.sum()) for pick in picks)

    return moved if moved and cost(moved) < cost(uniform) else uniform


def _within_size(plan: Plan, megabytes: float) -> Widths:
    """Return the best bits by channel for a file of at most this size. End layers move too."""
    allowed, file_bytes = int(megabytes * 1e6), partial(_file_bytes, plan)
    measured = (x for x in plan.layers if x.name in plan.observed.sensitivities)
    movable = [layer for layer in measured if not plan.widths[layer.name].kept]
    narrowest = {
        x: torch.full((x.channels,), 2 if x in movable else plan.widths[x.name].weights)
        for x in plan.layers
    }
    if (least := file_bytes(narrowest)) > allowed:
        digits = 2 - math.floor(math.log10(least / 1e6))
        nearest = math.ceil((least + 1) / 1e6 * 10**digits) / 10**digits
        raise HalfbyteError(
            f"--max-size {megabytes:g} cannot be met even at 2 bits; the nearest that "
            f"can is {nearest:g}"
        )
    tables = {layer: _weight_costs(plan, layer, 2).cpu() for layer in movable}
    return (tables and _moved(plan, tables, 2, narrowest, allowed, file_bytes)) or narrowest


def _file_bytes(plan: Plan, widths: Widths) -> int:
    """Return the size of the file with these widths, from a draft whose codes are zero."""
    records = {}
    for layer, bits in widths.items():
        ones = torch.ones(layer.channels, dtype=torch.float32)
        scale = ones if plan.settings.scales == "channel" else ones[0]
        codes = torch.zeros(layer.weight.shape, dtype=torch.int8)
        record = layer_record(codes, bits, scale, ones, integer_input(plan.grids, layer))
        records[layer.name] = with_factors(plan, layer.name, record)
    return most_bytes(with_shared_codes(plan, records)) + _NOTES_BYTES


def _bytes(widths: Widths) -> int:
    codes = sum(-(-int(bits.sum()) * layer.fan_in // 8) for layer, bits in widths.items())
    return codes + packing.overhead([bits.numpy() for bits in widths.values()])


def _with_packed_ends(plan: Plan, widths: Widths) -> Widths:
    """Codes within ±63 fit 7 bits, so a large first or last layer can give up a bit unchanged."""
    total = sum(layer.weight.size for layer in plan.layers) * plan.settings.weights
    ends = (layer for layer in plan.layers if plan.widths[layer.name].end)
    large = [x for x in ends if x.weight.size >= _LEAST_PACKED_SHARE * total]
    return widths if plan.settings.full_range else widths | {x: widths[x] - 1 for x in large}


def _moved(
    plan: Plan,
    tables: dict[Layer, Tensor],
    least: int,
    widths: Widths,
    allowed_bytes: int,
    measure: Callable[[Widths], int],
) -> Widths | None:
    """Return the widths of least cost within `allowed_bytes`. Only layers in `tables` change."""
    costs = [t if _mixes_widths(plan, x) else t.sum(0, keepdim=True) for x, t in tables.items()]
    sizes = torch.cat(
        [torch.full((len(c),), x.weight.size // len(c)) for x, c in zip(tables, costs, strict=True)]
    )
    budget = sum(int((widths[x] - least).sum()) * x.fan_in for x in tables)
    budget += 8 * (allowed_bytes - measure(widths))
    while budget >= 0:  # The overhead depends on the result, so the budget shrinks until it fits.
        steps = cheapest_steps(torch.cat(costs), sizes, budget)
        parts = zip(tables, steps.split(list(map(len, costs))), strict=True)
        widths = widths | {x: (least + own).expand(x.channels).contiguous() for x, own in parts}
        for layers in plan.twin_layers:
            widths |= dict.fromkeys(layers, torch.stack([widths[x] for x in layers]).amin(0))
        if (excess := measure(widths) - allowed_bytes) <= 0:
            return widths
        budget = int(steps @ sizes) - 8 * excess
    return None


def _mixes_widths(plan: Plan, layer: Layer) -> bool:
    large = layer.fan_in >= _LEAST_MIXED_FAN_IN and layer.weight.size >= _LEAST_MIXED_WEIGHTS
    return large and plan.settings.scales == "channel"


def _weight_costs(plan: Plan, layer: Layer, least: int) -> Tensor:
    """Return each channel's cost at `least` to 7 bits. An eighth adds nothing within ±63."""
    rows, sensitivity = (
        plan.network.tensor(layer.weight).flatten(1),
        plan.observed.sensitivities[layer.name],
    )
    rows = rows[:, :: -(-layer.fan_in // _COSTED_COLUMNS)].contiguous()
    variance = innovation(plan.input_summary(layer), layer.kernel, layer.groups)
    exposure = (
        variance.view(layer.groups, -1).mean(1).repeat_interleave(layer.channels // layer.groups)
    )
    exposure = lifted(exposure, sensitivity * rows.square().sum(1), 0.01)
    exposure *= layer.fan_in / rows.shape[1]
    costs = rows.new_full((layer.channels, 8 - least), math.inf)
    for bits in range(
        least, (_WINOGRAD_WEIGHT_BITS if _is_winograd_weight(plan, layer) else 7) + 1
    ):
        limits = limits_for(plan, layer, torch.full_like(rows[:, :1], bits))
        finest = Grid(torch.full_like(limits[0], MIN_SCALE), *limits)
        rule = ScaleRule(finest, plan.settings.scales, sensitivity)
        errors = rule.search(rows, candidates=6)[1][:, 0]
        costs[:, bits - least] = sensitivity * exposure * errors * _SATURATION.get(bits, 1)
    return costs
