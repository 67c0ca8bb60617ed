"""Which nodes have kernels, and how a graph divides between them and ONNX Runtime."""

from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from halfbyte.engine.kernels import KERNELS
from halfbyte.engine.lowering import Operation, Segment
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.nodes import clamp_bounds, is_op, name_of, reads, sole_consumer

# Fewer layers than this do not pay for changing the layout on the way in and out.
_LEAST_LAYERS = 6


def _is_well_formed(node: ir.Node) -> bool:
    """Kernels may rely on an input, one output, and attributes of the types that ONNX declares."""
    declared: dict[str, Any] = onnx.defs.get_schema(node.op_type).attributes
    types = {name: entry.type.value for name, entry in declared.items()}
    typed = all(types.get(name) == entry.type for name, entry in node.attributes.items())
    whole = all(name in node.attributes for name, entry in declared.items() if entry.required)
    return typed and whole and len(node.outputs) == 1 and len(node.inputs) > 0


def _with_kernels(operation: Operation) -> Operation:
    listed = [kernel for kernel in KERNELS if is_op(operation.node, *kernel.operators)]
    if not (listed and _is_well_formed(operation.node)):
        return operation
    return replace(operation, kernels=[kernel for kernel in listed if kernel.applies(operation)])


def _operations(network: Quantization) -> list[Operation]:
    found: list[Operation] = []
    absorbed: set[ir.Node] = set()
    for node in network.model.graph:
        if node in absorbed:
            continue
        output = node.outputs[0]
        follower = None if output.name in network.activations else sole_consumer(output)
        if follower and (bounds := clamp_bounds(follower)):
            clamped = _with_kernels(Operation(network, node, follower.outputs[0], bounds))
            if clamped.kernels:
                absorbed.add(follower)
                found.append(clamped)
                continue
        found.append(_with_kernels(Operation(network, node, output)))
    return found


def _read(operation: Operation) -> list[ir.Value]:
    return [value for value in reads(operation.node) if not value.is_initializer()]


def _made(operation: Operation) -> list[ir.Value]:
    return [operation.output, *operation.node.outputs[1:]]


def divide(network: Quantization, everywhere: bool) -> list[Segment]:
    """Return the fewest segments that alternate between kernels and ONNX Runtime.

    Unless `everywhere`, short stretches of kernels are left to ONNX Runtime too.
    """
    graph, operations = network.model.graph, _operations(network)
    # Even stages are ONNX Runtime's. An operation goes in the first one that it can.
    stage_of: dict[ir.Value, int] = {}
    stages: dict[int, list[Operation]] = {}
    for operation in operations:
        stage = max((stage_of.get(value, 0) for value in _read(operation)), default=0)
        stage += (stage + bool(operation.kernels)) % 2
        stage_of |= dict.fromkeys(_made(operation), stage)
        stages.setdefault(stage, []).append(operation)
    groups: list[tuple[bool, list[Operation]]] = []
    least = 0 if everywhere else min(_LEAST_LAYERS, max(len(network.layers), 1))
    for stage, members in sorted(stages.items()):
        native = stage % 2 == 1 and sum(x.node.name in network.layers for x in members) >= least
        if groups and not native and not groups[-1][0]:
            groups[-1][1].extend(members)
        else:
            groups.append((native, members))
    segments, needed = [], set(graph.outputs)
    for native, members in reversed(groups):
        made = [value for operation in members for value in _made(operation)]
        outputs = [name_of(value) for value in made if value in needed]
        inputs = dict.fromkeys(v for x in members for v in _read(x) if v not in set(made))
        needed.update(inputs)
        segments.append(Segment(members, list(map(name_of, inputs)), outputs, native))
    return segments[::-1]


def pays(network: Quantization, segments: list[Segment]) -> bool:
    """Cutting a graph costs ONNX Runtime some speed, so kernels must get most of the weights."""
    taken = {name_of(x.node) for segment in segments if segment.native for x in segment.operations}
    sizes = {name: layer.codes.size for name, layer in network.layers.items()}
    return 2 * sum(size for name, size in sizes.items() if name in taken) > sum(sizes.values())
