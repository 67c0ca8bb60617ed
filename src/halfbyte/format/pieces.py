"""Cut a piece out of a quantized network, to run it on its own."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from halfbyte.format.nodes import Editor, name_of, redirect
from halfbyte.format.records import Quantization

_MOST_AXES = 8

Layout = tuple[np.dtype, Sequence[int | None] | None]


def is_sizes(array: np.ndarray) -> bool:
    """Say whether this may be a vector of sizes, which ONNX takes as empty if it has no length."""
    return array.dtype == np.int64 and array.ndim == 1 and len(array) <= _MOST_AXES


def cut(
    whole: Quantization,
    inputs: Mapping[str, Layout],
    outputs: Sequence[str],
    coded: Collection[str] = (),
) -> Quantization:
    """Return the piece that computes `outputs` from `inputs`, which map to their type and shape.

    Values named in `coded` enter and leave as the uint8 codes of their grids.
    """
    graph = ir.convenience.extract(whole.model.graph, list(inputs), outputs)
    present = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    grids = {name: grid for name, grid in whole.activations.items() if name in present}
    editor = Editor(graph)

    def convert(op_type: str, value: ir.Value) -> ir.Node:
        grid = grids[name_of(value)]
        return editor.node(op_type, value, *map(editor.constant, (grid.scale, grid.zero_point)))

    for value in graph.inputs:
        dtype, shape = inputs[name_of(value)]
        value.type = ir.TensorType(ir.DataType.from_numpy(dtype))
        value.shape = None if shape is None else ir.Shape(shape)
        if value.name in coded:
            decoder = convert("DequantizeLinear", value)
            redirect(value, decoder.outputs[0], but=decoder)
            grids[name_of(decoder.outputs[0])] = grids.pop(name_of(value))
    for index, value in enumerate(list(graph.outputs)):
        value.shape = None
        if value.name in coded:
            codes = graph.outputs[index] = convert("QuantizeLinear", value).outputs[0]
            value.name, codes.name = codes.name, value.name
            grids[name_of(value)] = grids.pop(name_of(codes))
    graph.sort()
    names = {name_of(node) for node in graph}
    layers = {name: layer for name, layer in whole.layers.items() if name in names}
    return Quantization(ir.Model(graph, ir_version=whole.model.ir_version), layers, grids)
