"""Which nodes have kernels, and how a graph divides between them and ONNX Runtime."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.onnxkit.nodes import (
    attribute,
    clamp_bounds,
    constant,
    constant_input,
    is_op,
    name_of,
    reads,
    sole_consumer,
)

LAYERS = ("Conv", "Gemm")
POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
UNARY = ("Identity", "Relu", "Clip", "Sigmoid", "HardSigmoid", "LeakyRelu")
VIEWS = ("Flatten", "Reshape")
# Fewer layers than this do not pay for changing the layout on the way in and out.
_LEAST_LAYERS = 6
_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0}


@dataclass(frozen=True)
class Operation:
    """A node, with any clamp that follows it. `output` is the name of the clamped result."""

    node: ir.Node
    inputs: list[ir.Value]
    output: ir.Value
    bounds: tuple[float, float]
    native: bool


@dataclass(frozen=True)
class Segment:
    operations: list[Operation]
    inputs: list[str]
    outputs: list[str]
    native: bool


def coded_grid(network: Quantization, value: ir.Value | None) -> ActivationGrid | None:
    """Return the value's grid, if it is one that kernels take."""
    grid = network.activations.get(name_of(value))
    if grid is None or not grid.per_tensor or grid.scale.dtype != np.float32:
        return None
    return grid if 0 < grid.scale < math.inf and grid.zero_point <= grid.top_code else None


def _is_sound(layer: QuantizedLayer | None, rank: int) -> bool:
    if layer is None or not layer.integer or layer.offset is not None:
        return False
    channels = layer.codes.shape[:1]
    shaped = layer.codes.ndim == rank and layer.codes.size and layer.bias.shape == channels
    return bool(shaped and layer.scale.shape in ((), channels) and np.isfinite(layer.scale).all())


def _has_kernel(network: Quantization, node: ir.Node, output: ir.Value) -> bool:
    coded = [coded_grid(network, value) is not None for value in node.inputs]
    if len(node.outputs) > 1 or not coded:
        return False
    if not coded_grid(network, output):
        plain = output is node.outputs[0] and name_of(output) not in network.activations
        if not (plain and is_op(node, "Gemm")):
            return False
    if is_op(node, "Add", "Mul", "Concat"):
        variables = [constant(value) is None for value in node.inputs]
        return all(coded) and (all(variables) if is_op(node, "Concat") else any(variables))
    if constant(node.inputs[0]) is not None:
        return False
    if is_op(node, *LAYERS):
        plain = is_op(node, "Conv") or all(
            attribute(node, k, v) == v for k, v in _PLAIN_GEMM.items()
        )
        rank = 4 if is_op(node, "Conv") else 2
        return coded[0] and plain and _is_sound(network.layers.get(name_of(node)), rank)
    if is_op(node, *POOLS):
        return coded[0] and set(attribute(node, "dilations", [1])) == {1}
    if is_op(node, *VIEWS):
        return coded[0] and (is_op(node, "Flatten") or constant_input(node, 1) is not None)
    if is_op(node, "Identity"):  # From float too.
        return coded[0] or name_of(node.inputs[0]) not in network.activations
    return (
        coded[0] and is_op(node, *UNARY) and (not is_op(node, "Clip") or bool(clamp_bounds(node)))
    )


def _operations(network: Quantization) -> list[Operation]:
    found: list[Operation] = []
    absorbed: set[ir.Node] = set()
    for node in network.model.graph:
        if node in absorbed:
            continue
        output, bounds = node.outputs[0], (-math.inf, math.inf)
        follower = None if output.name in network.activations else sole_consumer(output)
        clamp = clamp_bounds(follower)
        if follower and clamp and _has_kernel(network, node, follower.outputs[0]):
            output, bounds = follower.outputs[0], clamp
            absorbed.add(follower)
        inputs = [value for value in reads(node) if not value.is_initializer()]
        found.append(Operation(node, inputs, output, bounds, _has_kernel(network, node, output)))
    return found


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
        stage = max((stage_of.get(value, 0) for value in operation.inputs), default=0)
        stage += (stage + operation.native) % 2
        stage_of |= dict.fromkeys(_made(operation), stage)
        stages.setdefault(stage, []).append(operation)
    groups: list[tuple[bool, list[Operation]]] = []
    least = 0 if everywhere else min(_LEAST_LAYERS, max(len(network.layers), 1))
    for stage, members in sorted(stages.items()):
        native = stage % 2 == 1 and sum(is_op(x.node, *LAYERS) for x in members) >= least
        if groups and not native and not groups[-1][0]:
            groups[-1][1].extend(members)
        else:
            groups.append((native, members))
    segments, needed = [], set(graph.outputs)
    for native, members in reversed(groups):
        made = [value for operation in members for value in _made(operation)]
        outputs = [name_of(value) for value in made if value in needed]
        inputs = dict.fromkeys(v for x in members for v in x.inputs if v not in set(made))
        needed.update(inputs)
        segments.append(Segment(members, list(map(name_of, inputs)), outputs, native))
    return segments[::-1]


def pays(network: Quantization, segments: list[Segment]) -> bool:
    """Cutting a graph costs ONNX Runtime some speed, so kernels must get most of the weights."""
    taken = {name_of(x.node) for segment in segments if segment.native for x in segment.operations}
    sizes = {name: layer.codes.size for name, layer in network.layers.items()}
    return 2 * sum(size for name, size in sizes.items() if name in taken) > sum(sizes.values())
