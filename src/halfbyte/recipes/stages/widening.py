"""Leave float the few activations whose rounding costs most, within a little more latency."""

import math
from dataclasses import replace

from halfbyte.graph.latency import Latency
from halfbyte.graph.placement import Quantizer
from halfbyte.methods.grid import Grid
from halfbyte.onnxkit.nodes import known_name, name_of, produced_by
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.stages.factors import weight_cost

# A model that stays in integers throughout suits more runtimes. So each change must remove the
# first of these shares of the estimated error. Together they must remove the second, and a
# `noticeable` loss. Heads aside, they may cost this share of the layers their kernels.
_LEAST_GAIN, _LEAST_TOTAL, _MOST_LAYERS = 0.004, 0.05, 0.25
_FREE = 0.02  # A change that takes nothing ranks as one that takes this share of the limits.
_WHY = "a value beside it is wider than 8 bits"

Change = frozenset[Quantizer]


def widen_costliest(plan: Plan, noticeable: float) -> Plan:
    """More `slack` than usual eases every limit too."""
    if not plan.settings.may_widen:
        return plan
    costs, ease = {x: _cost(plan, x) for x in plan.quantizers}, plan.slack / Plan.slack
    total = sum(costs.values()) + weight_cost(plan)
    # A cost is twice the loss of all the probed samples.
    enough = max(_LEAST_TOTAL * total, 2 * noticeable * plan.observed.probed) / ease**3
    if not enough < sum(costs.values()) < math.inf:
        return plan
    latency, values = Latency(plan.network), {x: _values(plan, x) for x in plan.quantizers}
    wide = _chosen(plan, costs, values, latency, _LEAST_GAIN * total / ease, _MOST_LAYERS * ease)
    if math.fsum(costs[x] for x in wide) < enough:
        return plan
    coded = set(plan.grids).difference(*(values[x] for x in wide))
    for x in (x for x in plan.quantizers if not latency.serves(coded, x.members)):
        wide.add(x)
        coded -= values[x]
    order = sorted((x for x in plan.quantizers if x in wide), key=lambda x: -costs[x])
    names = (known_name(plan.network.value(x.members[0])) for x in order)
    grids = {name: grid for name, grid in plan.grids.items() if name in coded}
    return replace(plan.left_float(wide, _WHY), grids=grids, wide=tuple(dict.fromkeys(names)))


def _chosen(
    plan: Plan,
    costs: dict[Quantizer, float],
    values: dict[Quantizer, set[str]],
    latency: Latency,
    least_gain: float,
    share_of_layers: float,
) -> set[Quantizer]:
    """Take the change with the best gain for its price, while time and layers last."""
    coded, wide, heads = set(plan.grids), set[Quantizer](), plan.network.last_layers()
    beside = {x: {y.name for y in plan.layers_beside([x])} - heads for x in plan.quantizers}
    whole, changes, floats = latency.of(coded), _changes(plan), set[str]()
    spare, most = plan.slack * whole, share_of_layers * len(plan.layers)

    def gain(change: Change) -> float:
        return math.fsum(costs[x] for x in change)

    def lost_layers(change: Change) -> set[str]:
        return set().union(*(beside[x] for x in change)) - floats

    def price(change: Change, time: float) -> float:
        return max(time, 0) / (plan.slack * whole) + len(lost_layers(change)) / most + _FREE

    def delay(change: Change) -> float:
        if len(floats) + len(lost_layers(change)) > most:
            return math.inf
        names = coded.intersection(name for x in change for name in values[x])
        return latency.of(coded - names, names) - latency.of(coded, names)

    while True:
        changes = [x - wide for x in changes if gain(x - wide) > least_gain]
        if not (delays := {x: time for x in changes if (time := delay(x)) <= spare}):
            return wide
        best = max(delays, key=lambda x: gain(x) / price(x, delays[x]))
        wide, spare = wide | best, spare - delays[best]
        coded.difference_update(*(values[x] for x in best))
        floats |= lost_layers(best)


def _cost(plan: Plan, quantizer: Quantizer) -> float:
    summary, record = plan.summary(quantizer.measured), plan.grids[quantizer.measured]
    fields = record.scale, record.zero_point, record.top_code
    scale, zero, top = (plan.network.tensor(x.reshape(1)).float() for x in fields)
    return float(summary.costs(Grid(scale, -zero, top - zero))) if summary.probed else 0.0


def _values(plan: Plan, quantizer: Quantizer) -> set[str]:
    """Return the members, and any value that restores a gate's input from its channel factors."""
    members = list(map(plan.network.value, quantizer.members))
    after = [node.outputs[0] for value in members for node in value.consumers()]
    before = [x for value in members if (node := value.producer()) for x in node.inputs[:1]]
    own = (name_of(x) for x in (*after, *before) if produced_by(x, "Mul"))
    return {*quantizer.members, *(x for x in own if x in plan.grids and not plan.quantizer(x))}


def _changes(plan: Plan) -> list[Change]:
    """Return each grid alone, with those that follow it before the next layer, and with those
    before it. So a SiLU goes float in part or whole."""
    owners = {name: {x} for x in plan.quantizers for name in x.members}
    layers = {layer.node for layer in plan.network.layers}
    sources: dict[str, set[Quantizer]] = {}
    for node in plan.network.graph:
        if node not in layers and node.op_type not in ("Add", "Concat"):  # These join whole blocks.
            found = (y.get(name_of(x), ()) for x in node.inputs for y in (owners, sources))
            sources |= dict.fromkeys(map(name_of, node.outputs), set().union(*found))
    before = {x: sources.get(x.members[0], set()) for x in plan.quantizers}
    after = {x: {x} for x in plan.quantizers}
    for x in plan.quantizers:
        for source in before[x]:
            after[source].add(x)
    changes = (own for x in plan.quantizers for own in ({x}, {x, *before[x]}, after[x]))
    return list(dict.fromkeys(map(frozenset, changes)))
