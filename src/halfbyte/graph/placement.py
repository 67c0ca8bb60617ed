"""Decide which activations are quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from halfbyte.format.records import DENSE
from halfbyte.graph.layers import Layer
from halfbyte.graph.network import Network
from halfbyte.onnxkit.nodes import (
    Editor,
    after_clamp,
    ancestors,
    attribute,
    is_op,
    name_of,
    produced_by,
    sole_consumer,
)

# These move or select values, so their output stays on their input's grid.
_SELECTING = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice",
              "Split", "Gather", "DepthToSpace")  # fmt: skip
# These compute on quantized inputs, and their output gets a grid of its own.
_COMPUTING = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid",
              "HardSigmoid", "LeakyRelu", "Relu")  # fmt: skip


@dataclass(eq=False)
class Quantizer:
    """Values that share one grid. `readers` are the layers whose input width it sets."""

    members: list[ir.Value]
    bits: int = 8
    readers: list[Layer] = field(default_factory=list)
    feeds_layers: bool = True

    @property
    def measured(self) -> ir.Value:
        """The member whose distribution counts: the last one that all uses go through."""
        value = self.members[0]
        while (node := sole_consumer(value)) and len(node.outputs) == 1:
            if node.outputs[0] not in self.members:
                break
            value = node.outputs[0]
        return value

    @property
    def is_copy(self) -> bool:
        """Whether only `readers` see the grid, and all else the value as it was."""
        return all(produced_by(value, "Identity") for value in self.members)

    def absorb(self, other: "Quantizer") -> None:
        self.members += other.members
        self.readers += other.readers
        self.bits = max(self.bits, other.bits)
        self.feeds_layers |= other.feeds_layers


def _selects(node: ir.Node) -> bool:
    nearest = is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest"
    return nearest or is_op(node, *_SELECTING)


def place_for_integer_kernels(
    network: Network, layers: Sequence[Layer], input_bits: Mapping[str, int]
) -> list[Quantizer]:
    """Quantize each layer's input, each convolution's output, and the 8-bit stream between them.

    A layer that reads a float value, or fewer bits than the stream's other readers, gets an
    Identity node whose output is its own copy.
    """
    graph, editor = network.graph, Editor(network.graph)
    by_node = {layer.node: layer for layer in layers}
    inner = ancestors(layer.input for layer in layers)
    point_of: dict[ir.Value, Quantizer] = {}
    copies: dict[tuple[ir.Value, int], ir.Value] = {}

    def start(value: ir.Value, bits: int = 8, feeds_layers: bool = True) -> None:
        point_of[value] = Quantizer([value], bits, feeds_layers=feeds_layers)

    def is_private(value: ir.Value, bits: int) -> bool:
        """Say whether layers of this input width are all that read the value's grid."""
        widths = [input_bits.get(name_of(node)) for node in value.consumers()]
        sole = point_of[value].measured is value and not value.is_graph_output()
        return sole and all(width == bits for width in widths)

    for node in list(graph):
        if (layer := by_node.get(node)) and not layer.transposed:  # That has no integer kernel.
            source, bits = layer.input, input_bits[layer.name]
            if source not in point_of or (bits < 8 and not is_private(source, bits)):
                if (source, bits) not in copies:
                    copy = copies[source, bits] = editor.op("Identity", source)
                    network.shapes[name_of(copy)] = network.shapes[name_of(source)]
                    start(copy)
                node.replace_input_with(0, copies[source, bits])
            point_of[layer.input].bits = bits
            point_of[layer.input].readers.append(layer)
            # Matrix products have integer kernels with float output; convolutions have none.
            if is_op(node, "Conv") or (node in inner and not is_op(node, DENSE)):
                start(after_clamp(layer.output), feeds_layers=node in inner)
        elif node not in inner or node.outputs[0] in point_of:
            continue
        elif _selects(node) and node.inputs[0] in point_of:
            point = point_of[node.inputs[0]]
            for output in node.outputs:
                if name_of(output) in network.shapes:
                    point.members.append(output)
                    point_of[output] = point
        elif is_op(node, *_COMPUTING) and all(value in point_of for value in node.inputs):
            start(after_clamp(node.outputs[0]))
    graph.sort()
    return list(dict.fromkeys(point_of.values()))


def place_on_outputs(network: Network, output_bits: Mapping[str, int]) -> list[Quantizer]:
    """Banner et al.'s setting: each layer's output, after its ReLU, and pooling at 8 bits."""
    points = []
    for node in network.graph:
        if name_of(node) in output_bits:
            points.append(Quantizer([after_clamp(node.outputs[0])], output_bits[name_of(node)]))
        elif is_op(node, "AveragePool", "GlobalAveragePool", "MaxPool"):
            points.append(Quantizer([node.outputs[0]]))
    return [point for point in points if name_of(point.measured) in network.shapes]
