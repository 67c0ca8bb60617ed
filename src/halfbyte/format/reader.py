"""Read records back from ONNX: the inverse of `writer`. Float and QDQ files are read too."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from halfbyte._support.errors import damaged_file
from halfbyte.format import metadata
from halfbyte.format.constants import restore_constants
from halfbyte.format.records import DENSE, TRANSPOSED, ActivationGrid, Quantization, QuantizedLayer
from halfbyte.format.shortening import restore_names
from halfbyte.format.unpacking import Unpacker
from halfbyte.onnxkit.nodes import (
    WEIGHTED,
    Editor,
    attribute,
    constant,
    constant_input,
    is_op,
    name_layers,
    name_of,
    operand,
    produced_by,
    redirect,
    set_inputs,
    sole_consumer,
)


@damaged_file()
@np.errstate(all="ignore")  # A damaged scale may be NaN.
def read(proto: onnx.ModelProto) -> Quantization:
    """Split a model into its records and a graph without quantization operators."""
    model = ir.from_proto(proto)
    result = Quantization(model, notes=metadata.decode_notes(model.metadata_props))
    graph = model.graph
    editor, unpacker = Editor(graph), Unpacker(graph)
    restore_constants(editor, unpacker.array)
    restore_names(model)
    name_layers(graph)
    for node in list(graph):
        if is_op(node, *WEIGHTED) and (layer := _read_layer(node, unpacker, bool(result.notes))):
            result.layers[name_of(node)] = layer
    RemoveUnusedNodesPass()(model)
    points: dict[ir.Value, ActivationGrid] = {}
    for node in list(graph):
        if is_op(node, "DequantizeLinear"):
            _read_activation(editor, node, points)
    result.activations = {name_of(value): grid for value, grid in points.items()}
    for node in graph if result.notes else ():
        layer = result.layers.get(name_of(node))
        if layer and layer.integer and node.inputs[0] not in points:
            raise ValueError("an integer layer's input has no grid")
    if factors := model.metadata_props.pop(metadata.FACTORS_KEY, None):
        result.layers = metadata.decode_factors(
            factors, result.layers, result.notes.get("format", 1)
        )
    graph.sort()
    RemoveUnusedNodesPass()(model)
    return result


def is_unpacked(proto: onnx.ModelProto) -> bool:
    """Say whether a halfbyte file is an int8 export, whose bias scales are stored, not computed."""
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    return any(
        node.op_type == "DequantizeLinear"
        and node.input[0] in stored
        and node.input[1] in stored
        and stored[node.input[0]].data_type == onnx.TensorProto.INT32
        for node in proto.graph.node
    )


def _read_layer(node: ir.Node, unpacker: Unpacker, own: bool) -> QuantizedLayer | None:
    """Return the record of a quantized layer, and cut its weight and bias out of the graph. In
    halfbyte's `own` files, what the record only implies is checked."""
    weight, offset = operand(node, 1), None
    for op_type in ("Reshape", "Transpose", "Reshape") if is_op(node, "ConvTranspose") else ():
        if (swap := produced_by(weight, op_type)) is None:
            return None
        weight = operand(swap, 0)
    if decoder := produced_by(weight, "DequantizeLinear"):
        if np.any(constant_input(decoder, 2)) or attribute(decoder, "block_size"):
            return None
    else:
        if shift := produced_by(weight, "Add"):
            weight, offset = operand(shift, 0), constant_input(shift, 1)
        decoder = produced_by(weight, "Mul")
        if decoder is None or not produced_by(decoder.inputs[0], "Cast"):
            return None
    codes, scale = unpacker.array(decoder.inputs[0]), constant_input(decoder, 1)
    if codes is None or scale is None:
        return None
    bias_value = node.inputs[2] if len(node.inputs) > 2 else None
    flipped = is_op(node, "MatMul") or (is_op(node, "Gemm") and not attribute(node, "transB"))
    codes = codes.T if flipped else codes
    if is_op(node, "Gemm"):
        node.attributes.add(ir.AttrInt64("transB", 1))
    elif is_op(node, "Conv") and "kernel_shape" not in node.attributes:
        node.attributes.add(ir.AttrInt64s("kernel_shape", codes.shape[2:]))
    elif is_op(node, "ConvTranspose"):
        node.op_type = TRANSPOSED
    elif is_op(node, "MatMul"):
        node.op_type = DENSE
        total = sole_consumer(node.outputs[0])
        if total is not None and is_op(total, "Add"):
            term = _stored_bias(total.inputs[1])
            if term is not None and term.shape == codes.shape[:1]:
                bias_value = total.inputs[1]
                redirect(total.outputs[0], node.outputs[0])
    bias = _stored_bias(bias_value)
    if bias is None:
        bias = np.zeros(len(codes), np.int32 if is_op(decoder, "DequantizeLinear") else np.float32)
    if own and (units := produced_by(bias_value, "DequantizeLinear")):
        source = produced_by(node.inputs[0], "DequantizeLinear")
        if source is None or not np.allclose(
            np.asarray(unpacker.array(units.inputs[1])), scale * constant_input(source, 1), atol=0
        ):
            raise ValueError("a bias is not in units of input scale × weight scale")
    set_inputs(node, node.inputs[:1])
    bits, trellis = unpacker.form(operand(decoder, 0), len(codes), axis=int(flipped))
    if trellis and (trellis.path[-8:].any() or not np.array_equal(trellis.codes(), codes)):
        raise ValueError("a layer's codes do not follow their trellis")
    return QuantizedLayer(
        codes=np.ascontiguousarray(codes, np.int8),
        bits=bits,
        scale=scale.reshape(-1 if scale.size == len(codes) else ()),
        bias=bias,
        offset=None if offset is None else offset.ravel(),
        trellis=trellis,
    )


def _stored_bias(value: ir.Value | None) -> np.ndarray | None:
    decoder = produced_by(value, "DequantizeLinear")
    return constant(decoder.inputs[0] if decoder else value)


def _read_activation(
    editor: Editor, decoder: ir.Node, points: dict[ir.Value, ActivationGrid]
) -> None:
    """Replace Q → [Clip or Min] → DQ with a grid on the value that enters it."""
    scale, zero = constant_input(decoder, 1), constant_input(decoder, 2)
    if scale is None or zero is None or zero.dtype != np.uint8:
        return
    codes, top = operand(decoder, 0), np.full(scale.shape, 255)
    if limiter := produced_by(codes, "Clip", "Min"):
        codes, top = operand(limiter, 0), np.asarray(constant(limiter.inputs[-1]))
    if (stored := constant(codes)) is not None and scale.ndim == 0:
        point = editor.constant(scale * (stored.astype(np.float32) - zero))
    elif quantizer := produced_by(codes, "QuantizeLinear"):
        point = operand(quantizer, 0)
        if any(np.any(constant_input(quantizer, i) != x) for i, x in ((1, scale), (2, zero))):
            return
        if point in points or point.producer() is None or sole_consumer(point) is None:
            point = editor.op("Identity", point)
    else:
        return
    reader, bits = codes.producer(), np.asarray(np.ceil(np.log2(top + 1.0)), np.uint8)
    if scale.ndim == 0 and top != 2 ** int(bits) - 1:  # A bound inside the grid.
        point = editor.op(
            "Clip", point, None, editor.constant(scale * np.float32(int(top) - int(zero)))
        )
    barrier = sole_consumer(decoder.outputs[0]) if scale.ndim else None
    last = barrier if barrier and is_op(barrier, "Sum") and len(barrier.inputs) == 1 else decoder
    redirect(last.outputs[0], point, but=reader)
    points[point] = ActivationGrid(scale.reshape(top.shape), zero.reshape(top.shape), bits)
