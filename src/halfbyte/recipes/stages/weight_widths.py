"""Give each layer the grid, and each channel the bits, that serve the output best for the bytes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from halfbyte._support.errors import HalfbyteError
from halfbyte.format.drafts import packing_bytes
from halfbyte.format.writer import most_bytes
from halfbyte.graph.layers import Layer
from halfbyte.methods.allocation import cheapest_options, cheapest_steps
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.stages.factors import with_factors
from halfbyte.recipes.stages.sharing import with_shared_codes
from halfbyte.recipes.storage import WIDEST, Prices, Storage, Storages, drafts
from halfbyte.simulate.recording import integer_input, layer_record

# Costs are estimates, so nothing falls far below what was asked for.
_DEEPEST_CUT = 2
_LEAST_PACKED_SHARE = 0.02
_NOTES_BYTES = 700  # The most that the metadata takes.
_DECODER_PAYS = 1 << 19  # From this many weights on, beyond doubt.

Priced = Mapping[Layer, Prices]


def allocate_weight_bits(plan: Plan) -> Plan:
    size = plan.settings.max_size
    chosen = _within_uniform(plan) if size is None else _within_size(plan, size)
    bits = {x.name: storage.bits.to(plan.network.device) for x, storage in chosen.items()}
    return replace(plan, bits=bits, coded=frozenset(x.name for x in chosen if chosen[x].coded))


def _all_at(layer: Layer, bits: int) -> Storage:
    return Storage(torch.full((layer.channels,), bits))


def _within_uniform(plan: Plan) -> Storages:
    """Return the best storage for a file that is no larger than with uniform grids and widths.

    That includes the nodes that unpack it, and the channel factors.
    """
    uniform = {x: _all_at(x, plan.widths[x.name].weights) for x in plan.layers}
    moving = plan.settings.allocation and plan.settings.weights < WIDEST
    movable = [layer for layer in plan.layers if moving and plan.is_movable(layer)]
    start = _coded_in_place(plan, uniform, [x for x in plan.layers if x not in movable])
    if not movable:
        return start
    least, measure = max(2, plan.settings.weights - _DEEPEST_CUT), partial(_bytes, plan)
    prices = {layer: Prices(plan, layer, range(least, WIDEST + 1)) for layer in movable}
    allowed = measure(uniform) - plan.factor_bytes
    moved = _best_within(plan, prices, least, _with_packed_ends(plan, start), allowed, measure)
    return min([uniform, *moved], key=partial(_cost, prices))


def _within_size(plan: Plan, megabytes: float) -> Storages:
    """Return the best storage for a file of at most this size. End layers move too."""
    allowed, measure = int(megabytes * 1e6), partial(_file_bytes, plan)
    measured = (x for x in plan.layers if x.name in plan.observed.sensitivities)
    movable = [layer for layer in measured if not plan.widths[layer.name].kept]
    narrowest = {
        x: _all_at(x, 2 if x in movable else plan.widths[x.name].weights) for x in plan.layers
    }
    if (least := measure(narrowest)) > allowed:
        digits = 2 - math.floor(math.log10(least / 1e6))
        nearest = math.ceil((least + 1) / 1e6 * 10**digits) / 10**digits
        raise HalfbyteError(
            f"--max-size {megabytes:g} cannot be met even at 2 bits; the nearest that "
            f"can is {nearest:g}"
        )
    prices = {layer: Prices(plan, layer, range(2, WIDEST + 1)) for layer in movable}
    start = _coded_in_place(plan, narrowest, [x for x in plan.layers if x not in movable])
    moved = _best_within(plan, prices, 2, start, allowed, measure) if prices else []
    return min([narrowest, *moved], key=partial(_cost, prices))


def _cost(prices: Priced, storages: Storages) -> float:
    return sum(own.cost(storages[layer]) for layer, own in prices.items())


def _coded_in_place(plan: Plan, uniform: Storages, layers: list[Layer]) -> Storages:
    """Code those of `layers` that gain more than the same bytes would give as wider codes: a bit
    for each weight takes three quarters off the error."""
    widths = {x: plan.widths[x.name].weights for x in layers}
    priced = (x for x in layers if widths[x] < WIDEST and x.name in plan.observed.sensitivities)
    prices = {x: Prices(plan, x, range(widths[x], widths[x] + 1)) for x in priced}

    def pays(own: Priced, coded: Storages, bits: float) -> bool:
        worth = 0.25 ** (bits / sum(layer.weight.size for layer in own))
        return _cost(own, coded) < worth * _cost(own, uniform)

    coded = {layer: storage._replace(coded=layer in prices) for layer, storage in uniform.items()}
    for layer, own in prices.items():
        options = own.options(coded=True)
        if not (options and pays({layer: own}, coded, options[0].overhead)):
            coded[layer] = uniform[layer]
    chosen = _tied(plan, coded)
    extra = 8 * (_bytes(plan, chosen) - _bytes(plan, uniform)) if prices else 0
    return chosen if prices and pays(prices, chosen, extra) else uniform


def _file_bytes(plan: Plan, storages: Storages) -> int:
    """Return the size of the file with this storage, from a draft."""
    records = {}
    for layer, draft in drafts(plan, storages).items():
        ones = torch.ones(layer.channels, dtype=torch.float32)
        scale = ones if plan.settings.scales == "channel" else ones[0]
        codes, trellis = draft.codes()
        grid = integer_input(plan.grids, layer)
        record = layer_record(torch.tensor(codes), storages[layer].bits, scale, ones, grid)
        records[layer.name] = with_factors(plan, layer.name, replace(record, trellis=trellis))
    return most_bytes(with_shared_codes(plan, records)) + _NOTES_BYTES


def _bytes(plan: Plan, storages: Storages) -> int:
    codes = sum(-(-int(x.bits.sum()) * layer.fan_in // 8) for layer, x in storages.items())
    return codes + packing_bytes(list(drafts(plan, storages).values()))


def _with_packed_ends(plan: Plan, storages: Storages) -> Storages:
    """Codes within ±63 fit 7 bits, so a large first or last layer can give up a bit unchanged."""
    total = sum(layer.weight.size for layer in plan.layers) * plan.settings.weights
    ends = (layer for layer in plan.layers if plan.widths[layer.name].end)
    large = [x for x in ends if x.weight.size >= _LEAST_PACKED_SHARE * total]
    packed = {} if plan.settings.full_range else {x: _all_at(x, WIDEST) for x in large}
    return {**storages, **packed}


def _best_within(
    plan: Plan,
    prices: Priced,
    least: int,
    start: Storages,
    allowed_bytes: int,
    measure: Callable[[Storages], int],
) -> list[Storages]:
    """Return what fits with trellises and, in a small model, without their decoder."""
    small = sum(layer.weight.size for layer in prices) < _DECODER_PAYS
    found: list[Storages] = []
    for coding in (True, False)[not plan.settings.may_code :]:
        if small or not found:
            own = {x: y._replace(coded=y.coded and coding) for x, y in start.items()}
            moved = _moved(plan, prices, least, own, coding, allowed_bytes, measure)
            found += [moved] if moved else []
    return found


def _moved(
    plan: Plan,
    prices: Priced,
    least: int,
    storages: Storages,
    coding: bool,
    allowed_bytes: int,
    measure: Callable[[Storages], int],
) -> Storages | None:
    """Return the storage of least cost within `allowed_bytes`. Only layers with `prices` change."""
    kinds = (False, True)[: 1 + coding]
    menus = [[(x, coded) for coded in kinds for x in own.options(coded)] for own in prices.values()]
    budget = sum(int((storages[x].bits - least).sum()) * x.fan_in for x in prices)
    budget += 8 * (allowed_bytes - measure(storages))
    picks = cheapest_options([[option for option, _ in menu] for menu in menus], budget)
    options, coded = zip(
        *(menu[pick] for menu, pick in zip(menus, picks, strict=True)), strict=True
    )
    costs = torch.cat([option.costs for option in options])
    sizes = torch.cat([torch.full((len(x.costs),), x.size) for x in options])
    budget = max(budget - sum(option.overhead for option in options), min(budget, 0))
    while budget >= 0:  # The overhead depends on the result, so the budget shrinks until it fits.
        steps = cheapest_steps(costs, sizes, budget)
        parts = zip(prices, steps.split([len(x.costs) for x in options]), coded, strict=True)
        moved = {x: Storage((least + own).expand(x.channels).clone(), y) for x, own, y in parts}
        storages = _tied(plan, {**storages, **moved})
        if (excess := measure(storages) - allowed_bytes) <= 0:
            return storages
        budget = int(steps @ sizes) - 8 * excess
    return None


def _tied(plan: Plan, storages: Storages) -> Storages:
    """Twins get one record, which takes no more bytes than any of them was given."""
    tied = dict(storages)
    for layers in plan.twin_layers:
        bits = torch.stack([storages[x].bits for x in layers]).amin(0)
        tied |= dict.fromkeys(layers, Storage(bits, all(storages[x].coded for x in layers)))
    return tied
