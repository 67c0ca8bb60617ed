"""Follow channels through the graph, and rescale them where that changes no output."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from halfbyte.format.records import LAYER_OPERATORS
from halfbyte.graph.layers import Layer
from halfbyte.graph.network import Network
from halfbyte.onnxkit.nodes import (
    Editor,
    attribute,
    clamp_bounds,
    constant,
    is_op,
    name_of,
    operand,
    produced_by,
    reads,
    set_inputs,
    sole_consumer,
)

_GATES = ("Sigmoid", "HardSigmoid")
# f(c·x) = c·f(x) for c > 0, channel by channel.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity",
                "Resize")  # fmt: skip
_SIGMOID_REACH = 6.5  # Beyond it a sigmoid rounds to 0 or 1 at 8 bits.


@dataclass(eq=False)
class ChannelGroup:
    """Values whose channels correspond. If `scalable`, dividing a channel in all of them by c is
    undone by the producers' rows and the consumers' columns."""

    values: list[ir.Value]
    producers: list[Layer] = field(default_factory=list)
    consumers: list[Layer] = field(default_factory=list)
    gates: list[ir.Node] = field(default_factory=list)
    caps: list[tuple[ir.Value, float]] = field(default_factory=list)
    scalable: bool = True

    @property
    def axis(self) -> int | None:
        axes = {layer.axis for layer in self.producers + self.consumers}
        return axes.pop() if len(axes) == 1 else None


def _is_self_gate(node: ir.Node) -> bool:
    """Say whether `node` is the gate of x · gate(x), as in SiLU and hard-swish."""
    readers = node.outputs[0].consumers()
    joined = len(readers) == 1 and is_op(readers[0], "Mul") and node.inputs[0] in readers[0].inputs
    return is_op(node, *_GATES) and joined


def _carried(node: ir.Node, shapes: dict[str, tuple[int, ...]]) -> list[ir.Value]:
    """Return the inputs whose channel scales carry over to the node's output."""
    output, bounds = shapes.get(name_of(node.outputs[0]), ()), clamp_bounds(node)
    inputs = [value for value in node.inputs if value is not None]
    if len(output) < 2 or len(node.outputs) > 1:
        return []
    if is_op(node, *_HOMOGENEOUS) or (bounds and bounds[0] == 0):
        carried = inputs[:1]
    elif is_op(node, "Flatten", "Reshape", "Squeeze", "Unsqueeze"):
        carried = inputs[:1] if math.prod(output[2:]) == 1 else []
        return [value for value in carried if shapes.get(name_of(value), ())[:2] == output[:2]]
    elif is_op(node, "Add"):
        carried = inputs
    elif is_op(node, "Mul"):
        carried = [value for value in inputs if not produced_by(value, *_GATES)]
        carried = carried if len(carried) == 1 else []
    else:
        return []
    found = [shapes.get(name_of(value), ()) for value in carried]
    alike = all(len(shape) == len(output) and shape[1] == output[1] for shape in found)
    return carried if alike else []


def channel_groups(
    network: Network, layers: list[Layer], tied: Iterable[Sequence[ir.Value]] = ()
) -> dict[str, ChannelGroup]:
    """Return the group of every float activation. Only `layers` may take up a scale, and each set
    of `tied` values takes the same."""
    graph, shapes = network.graph, network.shapes
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    group_of = {value: ChannelGroup([value]) for value in values}
    links = [(value, node.outputs[0]) for node in graph for value in _carried(node, shapes)]
    for first, second in links + [(equal[0], value) for equal in tied for value in equal[1:]]:
        kept, merged = group_of[first], group_of[second]
        if kept is not merged:
            kept.values += merged.values
            group_of.update(dict.fromkeys(merged.values, kept))
    by_node = {layer.node: layer for layer in layers}
    fixed = [*graph.inputs, *graph.outputs]
    for node in graph:
        carried = _carried(node, shapes)
        if layer := by_node.get(node):
            group_of[layer.input].consumers.append(layer)
            group_of[layer.output].producers.append(layer)
        elif is_op(node, "Shape"):
            continue
        elif _is_self_gate(node):
            group_of[operand(node, 0)].gates.append(node)
            fixed += node.outputs
        else:
            fixed += [value for value in reads(node) if value not in carried]
            fixed += [] if carried else node.outputs
            if carried and (bounds := clamp_bounds(node)) and bounds[1] < math.inf:
                group_of[carried[0]].caps.append((node.outputs[0], bounds[1]))
    for value in fixed:
        if constant(value) is None:
            group_of[value].scalable = False
    for group in set(group_of.values()):
        widths = {shapes[name_of(v)][group.axis or 0] for v in group.values if group.axis}
        if len(widths) > 1:  # Broadcasting joined axes that are not the same channels.
            group.producers, group.consumers = [], []
        group.scalable &= group.axis == 1 and bool(group.consumers)
    return {name_of(value): group for value, group in group_of.items() if name_of(value) in shapes}


def gate_reach(gate: ir.Node) -> tuple[float, float]:
    """Return the inputs at which a gate reaches 0 and 1."""
    if is_op(gate, "Sigmoid"):
        return -_SIGMOID_REACH, _SIGMOID_REACH
    alpha, beta = attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)
    least, most = sorted([-beta / alpha, (1 - beta) / alpha])
    return least, most


def useful_range(value: ir.Value) -> tuple[float, float]:
    """Return the range outside which the value's readers cannot tell its size.

    The tails of a last sigmoid are the model's small probabilities, so all of them count.
    """
    readers = value.consumers()
    gates = [node for node in readers if is_op(node, *_GATES) and not _is_last_sigmoid(node)]
    if len(gates) == 1 and not value.is_graph_output():
        if len(readers) == 1:
            return gate_reach(gates[0])
        if len(readers) == 2 and _is_self_gate(gates[0]):
            return gate_reach(gates[0])[0], math.inf
    return -math.inf, math.inf


def negative_slope(value: ir.Value) -> float:
    """Return how much of a negative value its reader passes on, as a leaky ReLU does."""
    node = sole_consumer(value)
    if node and is_op(node, "LeakyRelu"):
        return abs(attribute(node, "alpha", 0.01))
    slopes = constant(node.inputs[1]) if node and is_op(node, "PRelu") else None
    return 1.0 if slopes is None else min(float(np.sqrt(np.square(slopes).mean())), 1)


def _is_last_sigmoid(node: ir.Node) -> bool:
    if not is_op(node, "Sigmoid") or _is_self_gate(node):
        return False
    later, seen = list(node.successors()), set()
    while later:
        if is_op(reader := later.pop(), *LAYER_OPERATORS):
            return False
        later += () if reader in seen else reader.successors()
        seen.add(reader)
    return True


def rescale(network: Network, group: ChannelGroup, factors: np.ndarray) -> list[ir.Node]:
    """Divide the group's channels by `factors`, which are at most 1.

    A Clip keeps its bound, so the caller picks factors that leave every channel below it. Each gate
    gets its old input back from a new Mul; these nodes are returned.
    """
    editor = Editor(network.graph)
    for layer in group.producers:
        weight, bias = layer.rescaled(None, factors)
        layer.node.replace_input_with(1, editor.constant(weight))
        layer.node.replace_input_with(2, editor.constant(bias))
    for layer in group.consumers:
        layer.node.replace_input_with(1, editor.constant(layer.rescaled(factors, None)[0]))
    restorers = []
    for gate in group.gates:
        shape = network.shapes[name_of(gate.inputs[0])]
        term = editor.constant(factors.reshape(1, -1, *[1] * (len(shape) - 2)))
        restorers.append(editor.node("Mul", gate.inputs[0], term))
        gate.replace_input_with(0, restorers[-1].outputs[0])
        network.shapes[name_of(gate.inputs[0])] = shape
    if restorers:
        network.graph.sort()
    return restorers


def reads_padding(layer: Layer) -> bool:
    """Say whether some of the layer's taps may fall on zeros that are not part of its input."""
    same = attribute(layer.node, "auto_pad", "").startswith("SAME") and max(layer.kernel) > 1
    return layer.transposed or same or any(attribute(layer.node, "pads", ()))


def in_units(
    layer: Layer, shift: np.ndarray, unit: np.ndarray, parameters: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and bias that give the same output from (x − shift) / unit."""
    weight, bias = parameters
    taps = weight.reshape(layer.groups, -1, weight.shape[1], math.prod(layer.kernel))
    shift, unit = (x.reshape(layer.groups, 1, -1, 1) for x in (shift, unit))
    moved = (taps * shift.astype(np.float64)).sum((2, 3)).ravel()
    return (taps * unit).reshape(weight.shape), (bias + moved).astype(np.float32)


def convert_units(network: Network, layer: Layer, shift: np.ndarray, unit: np.ndarray) -> None:
    """Give the layer (x − shift) / unit as its input, and leave its output as it is."""
    editor, shape = Editor(network.graph), network.shapes[name_of(layer.input)]
    value = layer.input
    for op_type, term in (("Add", -shift), ("Div", unit)):
        by_channel = term.reshape(-1, *[1] * len(layer.kernel))
        value = editor.op(op_type, value, editor.constant(by_channel))
        network.shapes[name_of(value)] = shape
    parameters = in_units(layer, shift, unit, (layer.weight, layer.bias))
    set_inputs(layer.node, [value, *map(editor.constant, parameters)])
    network.graph.sort()


def conversion(value: ir.Value | None) -> np.ndarray | None:
    """Return [shift, unit] if `value` is made in the way of `convert_units`."""
    while copy := produced_by(value, "Identity"):
        value = copy.inputs[0]
    if (divider := produced_by(value, "Div")) and (adder := produced_by(divider.inputs[0], "Add")):
        term, unit = constant(adder.inputs[1]), constant(divider.inputs[1])
        if term is not None and unit is not None and term.shape == unit.shape:
            return np.stack([-term.ravel(), unit.ravel()])
    return None
