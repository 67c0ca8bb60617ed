"""Treat branches that share weights alike, so that equal inputs still give equal results."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from halfbyte.graph.placement import Quantizer
from halfbyte.graph.twins import twin_layers, twin_values
from halfbyte.methods.ranges import Summary
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.plan import Plan


def find_twins(plan: Plan) -> Plan:
    graph, selected = plan.network.graph, plan.network.after_selection
    sets = twin_layers(graph, plan.layers, lambda x: (plan.widths[x.name], x.node in selected))
    return replace(plan, twins=tuple(tuple(layer.name for layer in layers) for layers in sets))


def tie_twins(plan: Plan) -> Plan:
    """Give each set of equal values one grid, and twin layers the same measurements."""
    for equal in twin_values(plan.network.graph, plan.twin_layers):
        own = list(dict.fromkeys(filter(None, (plan.quantizer(name_of(x)) for x in equal))))
        if len(own) > 1 and (pooled := _pooled(plan, [x.measured for x in own])):
            left = (Quantizer.joined(own) if x == own[0] else x for x in plan.quantizers)
            plan = replace(pooled, quantizers=tuple(x for x in left if x not in own))
    for layers in (layers for layers in plan.twin_layers if len(layers) > 1):
        plan = _pooled(plan, [name_of(layer.input) for layer in layers]) or plan
        names, found = [layer.name for layer in layers], plan.observed.sensitivities
        if measured := [found[name] for name in names if name in found]:
            mean = torch.stack(measured).mean(0)
            plan = plan.with_observed(sensitivities=dict.fromkeys(names, mean))
    return plan


def _pooled(plan: Plan, values: Sequence[str]) -> Plan | None:
    distinct = list({id(x): x for x in map(plan.summary, values)}.values())
    if len({len(summary.least) for summary in distinct}) > 1:
        return None
    return plan.with_observed(summaries=dict.fromkeys(values, Summary.pooled(distinct)))
