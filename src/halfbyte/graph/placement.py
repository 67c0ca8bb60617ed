"""Decide which activations are quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from halfbyte.format.records import DENSE
from halfbyte.graph.network import Network
from halfbyte.onnxkit.nodes import (
    Editor,
    after_clamp,
    ancestors,
    attribute,
    is_op,
    name_of,
    operand,
    produced_by,
    sole_consumer,
)

# These move or select values, so their output stays on their input's grid.
_SELECTING = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice",
              "Split", "Gather", "DepthToSpace")  # fmt: skip
# These compute on quantized inputs, and their output gets a grid of its own.
_COMPUTING = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid",
              "HardSigmoid", "LeakyRelu", "Relu")  # fmt: skip


@dataclass(frozen=True)
class Quantizer:
    """The names of values that share one grid, and of the `readers` whose input width it sets.

    `measured` is the member whose distribution counts: the last one that all uses go through. If
    it `is_copy`, only the readers see the grid, and all else sees the value as it was.
    """

    members: tuple[str, ...]
    measured: str
    bits: int = 8
    readers: tuple[str, ...] = ()
    feeds_layers: bool = True
    is_copy: bool = False

    @classmethod
    def on(cls, value: ir.Value, **fields: Any) -> "Quantizer":
        is_copy = produced_by(value, "Identity") is not None
        return cls((name_of(value),), name_of(value), is_copy=is_copy, **fields)

    @classmethod
    def joined(cls, parts: Sequence["Quantizer"]) -> "Quantizer":
        return cls(
            tuple(name for part in parts for name in part.members),
            parts[0].measured,
            max(part.bits for part in parts),
            tuple(name for part in parts for name in part.readers),
            any(part.feeds_layers for part in parts),
            all(part.is_copy for part in parts),
        )


def selects(node: ir.Node) -> bool:
    nearest = is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest"
    return nearest or is_op(node, *_SELECTING)


def place_for_integer_kernels(
    network: Network, input_bits: Mapping[str, int]
) -> tuple[Quantizer, ...]:
    """Quantize each layer's input, each convolution's output, and the 8-bit stream between them.

    This edits the graph: a layer that reads a float value, or fewer bits than the stream's other
    readers, gets an Identity node whose output is its own copy.
    """
    graph, editor = network.graph, Editor(network.graph)
    by_node = {layer.node: layer for layer in network.layers if layer.name in input_bits}
    inner = ancestors(layer.input for layer in by_node.values())
    first: dict[ir.Value, ir.Value] = {}  # For each quantized value, the first on its grid.
    found: dict[ir.Value, Quantizer] = {}
    copies: dict[tuple[ir.Value, int], ir.Value] = {}

    def start(value: ir.Value, feeds_layers: bool = True) -> None:
        first[value], found[value] = value, Quantizer.on(value, feeds_layers=feeds_layers)

    def measured(value: ir.Value) -> ir.Value:
        node = sole_consumer(value)
        passes = node and len(node.outputs) == 1 and first.get(node.outputs[0]) is first[value]
        return measured(node.outputs[0]) if node and passes else value

    def is_private(value: ir.Value, bits: int) -> bool:
        """Say whether layers of this input width are all that read the value's grid."""
        widths = [input_bits.get(name_of(node)) for node in value.consumers()]
        sole = measured(first[value]) is value and not value.is_graph_output()
        return sole and all(width == bits for width in widths)

    for node in list(graph):
        if (layer := by_node.get(node)) and not layer.transposed:  # That has no integer kernel.
            source, bits = layer.input, input_bits[layer.name]
            if source not in first or (bits < 8 and not is_private(source, bits)):
                if (source, bits) not in copies:
                    copy = copies[source, bits] = editor.op("Identity", source)
                    network.shapes[name_of(copy)] = network.shapes[name_of(source)]
                    start(copy)
                node.replace_input_with(0, copies[source, bits])
            own = found[first[layer.input]]
            found[first[layer.input]] = replace(own, bits=bits, readers=(*own.readers, layer.name))
            # Matrix products have integer kernels with float output; convolutions have none.
            if is_op(node, "Conv") or (node in inner and not is_op(node, DENSE)):
                start(after_clamp(layer.output), feeds_layers=node in inner)
        elif node not in inner or node.outputs[0] in first:
            continue
        elif selects(node) and (head := first.get(operand(node, 0))) is not None:
            outputs = [value for value in node.outputs if name_of(value) in network.shapes]
            first |= dict.fromkeys(outputs, head)
            members = (*found[head].members, *map(name_of, outputs))
            found[head] = replace(found[head], members=members)
        elif is_op(node, *_COMPUTING) and all(value in first for value in node.inputs):
            start(after_clamp(node.outputs[0]))
    graph.sort()
    return tuple(replace(x, measured=name_of(measured(head))) for head, x in found.items())


def place_on_outputs(network: Network, output_bits: Mapping[str, int]) -> tuple[Quantizer, ...]:
    """Banner et al.'s setting: each layer's output, after its ReLU, and pooling at 8 bits."""
    found = []
    for node in network.graph:
        if name_of(node) in output_bits:
            found.append(
                Quantizer.on(after_clamp(node.outputs[0]), bits=output_bits[name_of(node)])
            )
        elif is_op(node, "AveragePool", "GlobalAveragePool", "MaxPool"):
            found.append(Quantizer.on(node.outputs[0]))
    return tuple(quantizer for quantizer in found if quantizer.measured in network.shapes)
