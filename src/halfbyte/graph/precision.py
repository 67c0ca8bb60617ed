"""Make a float16 model compute in float32, while its inputs and outputs keep their type."""

import numpy as np
import onnx_ir as ir

from halfbyte.onnxkit.nodes import Editor, redirect

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


def widen_float16(model: ir.Model) -> None:
    main = model.graph
    inputs, outputs = (
        [x for x in side if x.dtype == _HALF] for side in (main.inputs, main.outputs)
    )
    for graph in model.graphs():
        made = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *made):
            if value.const_value is not None and value.const_value.dtype == _HALF:
                value.const_value, value.dtype = _widened(value.const_value), _FLOAT
            elif value.dtype == _HALF and value not in inputs:
                value.dtype = _FLOAT
        for node in graph:
            for name, entry in list(node.attributes.items()):
                if entry.type == ir.AttributeType.TENSOR and entry.value.dtype == _HALF:
                    node.attributes.add(ir.AttrTensor(name, _widened(entry.value)))
                elif name in _TYPE_ATTRIBUTES and entry.value == _HALF:
                    node.attributes.add(ir.AttrInt64(name, _FLOAT))
    editor = Editor(main)
    for value in inputs:
        cast = editor.node("Cast", value, to=_FLOAT)
        for node, index in list(value.uses()):
            if node is not cast:
                node.replace_input_with(index, cast.outputs[0])
    for value in (value for value in outputs if value not in inputs):
        readers, cast = list(value.uses()), editor.node("Cast", value, to=_HALF)
        redirect(value, cast.outputs[0], but=cast)
        cast.outputs[0].type = ir.TensorType(_HALF)
        for node, index in readers:
            node.replace_input_with(index, value)
    main.sort()


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
