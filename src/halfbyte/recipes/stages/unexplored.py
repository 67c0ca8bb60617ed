"""The samples say nothing of the range of what depends on an input that they never vary."""

import logging
from dataclasses import replace

import onnx_ir as ir

from halfbyte.data.calibration import Calibration
from halfbyte.graph.flow import dependents
from halfbyte.graph.network import Network
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.plan import Plan

log = logging.getLogger("halfbyte")


def spare_unexplored(plan: Plan, calibration: Calibration) -> Plan:
    """Leave such activations float, and hold the layers that read them near their weights."""
    for name, values in unexplored_values(plan.network, calibration).items():
        sets = [layers for layers in plan.twin_layers if any(x.input in values for x in layers)]
        guarded = {layer.name for layers in sets for layer in layers}
        own = [x for x in plan.quantizers if set(map(name_of, values)).intersection(x.members)]
        if sets and own:
            log.warning(
                "Input %s is the same in every sample, so the layers that depend on it run in "
                "float. Samples in which it varies give them integer kernels.",
                name,
            )
        why = f"input {name} never varies in the samples"
        plan = replace(plan.left_float(own, why), guarded=plan.guarded | guarded)
    return plan.pinning(plan.guarded)


def unexplored_values(network: Network, calibration: Calibration) -> dict[str, set[ir.Value]]:
    """For each input that never varies while another does, return the values that depend on it."""
    inputs = map(network.value, calibration.constant_inputs)
    return {name_of(value): dependents(network.graph, [value]) for value in inputs}
