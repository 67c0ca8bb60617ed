"""Decide which activations get a grid."""

from dataclasses import replace

from halfbyte.graph.placement import place_for_integer_kernels
from halfbyte.methods.ranges import Summary
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.settings import FLOAT

_LEAST_STEPS = 16


def place_quantizers(plan: Plan) -> Plan:
    if plan.settings.activations == FLOAT:
        return plan
    network, bits = plan.network.copy(), {name: x.activations for name, x in plan.widths.items()}
    return replace(plan, network=network, quantizers=place_for_integer_kernels(network, bits))


def spare_mixed_outputs(plan: Plan) -> Plan:
    """Leave float an output in which a channel would get few steps, as scores beside boxes do."""
    left = (x for x in plan.quantizers if x.feeds_layers or not _is_mixed(plan.summary(x.measured)))
    return replace(plan, quantizers=tuple(left))


def _is_mixed(summary: Summary) -> bool:
    spans = summary.most - summary.least
    whole = summary.most.max().clamp(min=0) - summary.least.min().clamp(max=0)
    return bool(((spans > 1e-6 * whole) & (spans < _LEAST_STEPS / 255 * whole)).any())
