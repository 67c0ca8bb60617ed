"""Write records as standard ONNX, in the forms that get integer kernels."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from halfbyte.format import metadata, packing, shortening
from halfbyte.format.constants import POOL_BYTES, Compactor, contents, has_coded_output
from halfbyte.format.records import (
    DENSE,
    TRANSPOSED,
    ActivationGrid,
    Quantization,
    QuantizedLayer,
    swap_channels,
)
from halfbyte.onnxkit.nodes import (
    Editor,
    attribute,
    clamp_bounds,
    constant,
    is_op,
    name_of,
    operand,
    produced_by,
    redirect,
    set_inputs,
    sole_consumer,
)

OPSET = 21  # The first with int4.
_SPARE_POOLS = 2  # For layers whose scales are unusually small or large.


def write(quantization: Quantization, packed: bool = True) -> onnx.ModelProto:
    """Return the ONNX form. Without `packed`, every weight is a plain int8 constant, and no other
    constant, name or attribute needs decoding either."""
    return _write(quantization, packed, contents)


def most_bytes(draft: Quantization) -> int:
    """Return a close upper bound on the size of a file with these widths, grids and notes, whatever
    codes, scales and biases `layer_record` later gives it.

    Layers are taken to share their codes only if they hold the very same array.
    """
    layers = {}
    for name, layer in draft.layers.items():
        scale = np.full_like(layer.scale, 1 if has_coded_output(layer) else 1 / 3)
        layers[name] = replace(layer, scale=scale, bias=np.zeros_like(layer.bias))
    return _write(replace(draft, layers=layers), True, id).ByteSize() + _SPARE_POOLS * POOL_BYTES


def _write(
    quantization: Quantization, packed: bool, identity: Callable[[np.ndarray], Hashable]
) -> onnx.ModelProto:
    model = quantization.model.clone()
    graph, layers = model.graph, quantization.layers
    editor = Editor(graph)
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    points = {values[name]: grid for name, grid in quantization.activations.items()}
    sources = {value: _source(value, grid, points) for value, grid in points.items()}
    before = set(graph.initializers)
    codes = _pack_once(editor, layers, identity) if packed else {}
    learnt = {value for name, value in graph.initializers.items() if name not in before}
    pooled = []
    for node in list(graph):
        if layer := layers.get(name_of(node)):
            scale, bias = _write_layer(
                editor, node, layer, codes.get(name_of(node)), points.get(operand(node, 0))
            )
            learnt |= {*scale, bias}
            pooled += [scale[0], bias] if has_coded_output(layer) else scale[:1]
    for value, grid in points.items():
        _write_activation(editor, value, sources[value], grid)
    for node in list(graph):
        if is_op(node, DENSE):
            _expand_dense(editor, node)
        elif is_op(node, TRANSPOSED):
            _expand_transposed(editor, node, layers.get(name_of(node)))
    graph.sort()
    RemoveUnusedNodesPass()(model)
    for node in list(graph):
        if is_op(node, "Conv", "ConvTranspose", "Gemm"):
            _keep_float_weights(editor, node)
        elif is_op(node, "AveragePool"):
            _keep_float_pooling(editor, node)
    if packed:
        # The form of what is learnt does not depend on its values, so evolving keeps the size.
        others, compactor = (
            [x for x in graph.initializers.values() if x not in learnt],
            Compactor(editor),
        )
        compactor.pool(pooled)
        compactor.shrink(others)
        RemoveUnusedNodesPass()(model)
        shortening.drop_default_attributes(model)
        shortening.alias_long_names(model)
    graph.sort()
    shortening.shorten_names(model)

    model.ir_version = onnx.helper.find_min_ir_version_for(
        [onnx.helper.make_opsetid("", model.opset_imports[""])]
    )
    model.producer_name, model.producer_version = "halfbyte", None
    model.metadata_props[metadata.NOTES_KEY] = metadata.encode_notes(quantization.notes)
    if any(layer.output_factors is not None for layer in layers.values()):
        model.metadata_props[metadata.FACTORS_KEY] = metadata.encode_factors(layers)
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]  # Runtimes infer shapes again.
    if packed:
        shortening.shorten_integers(proto.graph)
    return proto


def _pack_once(
    editor: Editor,
    layers: Mapping[str, QuantizedLayer],
    identity: Callable[[np.ndarray], Hashable],
) -> dict[str, ir.Value]:
    """Return each layer's codes. Those that several layers have are stored once."""
    firsts: dict[Hashable, str] = {}
    owners = {
        name: firsts.setdefault((identity(layer.codes), layer.bits.tobytes()), name)
        for name, layer in layers.items()
    }
    codes = packing.pack(editor, {name: layers[name] for name in firsts.values()})
    return {name: codes[owner] for name, owner in owners.items()}


def _write_layer(
    editor: Editor,
    node: ir.Node,
    layer: QuantizedLayer,
    packed: ir.Value | None,
    input_grid: ActivationGrid | None,
) -> tuple[list[ir.Value], ir.Value]:
    """Return the constants that hold the layer's scale and any offset, and its bias."""
    transposed = is_op(node, DENSE)  # MatMul takes [inputs, outputs].
    if packed is None:
        codes = editor.constant(np.ascontiguousarray(layer.codes.T) if transposed else layer.codes)
    else:
        codes = editor.op("Transpose", packed, perm=[1, 0]) if transposed else packed
        if is_op(node, "Conv"):  # The codes' shape says the same.
            node.attributes.pop("kernel_shape", None)
    stored = bias = editor.constant(layer.bias)
    if layer.integer:
        assert input_grid is not None
        terms = [scale := editor.constant(layer.scale)]
        zeros = editor.shared_constant(np.zeros(layer.scale.shape, np.int8))
        weight = editor.op("DequantizeLinear", codes, scale, zeros, axis=int(transposed))
        if packed is None:
            bias_scale = editor.constant(input_grid.scale * layer.scale)
        else:  # Folded at load, which saves four bytes a channel.
            bias_scale = editor.op("Mul", editor.shared_constant(input_grid.scale), scale)
        bias = editor.op("DequantizeLinear", bias, bias_scale, axis=0)
    else:
        weight, terms = editor.op("Cast", codes, to=ir.DataType.FLOAT), []
        for op_type, term in (("Mul", layer.scale), ("Add", layer.offset)):
            if term is not None:
                terms.append(editor.constant(term if transposed else layer.by_channel(term)))
                weight = editor.op(op_type, weight, terms[-1])
    set_inputs(node, [node.inputs[0], weight, bias])
    return terms, stored


def _source(
    value: ir.Value, grid: ActivationGrid, points: dict[ir.Value, ActivationGrid]
) -> ir.Node | None:
    """Return the node before `value` that quantizing makes needless, if there is one.

    Integer kernels want Q straight after Conv, and Q saturates as Relu and Clip do. An upper
    bound inside the grid moves to the codes.
    """
    node = value.producer()
    if is_op(node, "Identity"):
        return node
    if node is None or (bounds := clamp_bounds(node)) is None or operand(node, 0) in points:
        return None
    steps = grid.top_code.astype(np.float32) - grid.zero_point
    least, most = -(grid.scale * grid.zero_point).max(), (grid.scale * steps).max()
    capped = most <= bounds[1] * (1 + 1e-6) or (grid.per_tensor and bounds[1] > most / 2)
    return node if bounds[0] <= least and capped else None


def _write_activation(
    editor: Editor, value: ir.Value, skipped: ir.Node | None, grid: ActivationGrid
) -> None:
    scale, zero = (
        editor.shared_constant(field if grid.per_tensor else field.ravel())
        for field in (grid.scale, grid.zero_point)
    )
    if (array := constant(value)) is not None:
        codes = editor.constant((np.rint(array / grid.scale) + grid.zero_point).astype(np.uint8))
    else:
        codes = editor.op("QuantizeLinear", skipped.inputs[0] if skipped else value, scale, zero)
    quantizer = codes.producer()
    top_code = grid.top_code
    if grid.per_tensor and (bounds := clamp_bounds(skipped)):
        cap = np.rint(np.float32(bounds[1]) / grid.scale) + grid.zero_point
        top_code = np.asarray(np.minimum(top_code, cap), np.uint8)
    if (top_code < 255).any():
        top = editor.shared_constant(top_code)
        if grid.per_tensor:
            codes = editor.op("Clip", codes, editor.shared_constant(np.uint8(0)), top)
        else:
            codes = editor.op("Min", codes, top)
    restored = editor.op("DequantizeLinear", codes, scale, zero)
    if not grid.per_tensor:
        # Without this, ONNX Runtime fuses the DQ into kernels that take one scale, and fails.
        restored = editor.op("Sum", restored)
    redirect(value, restored, but=quantizer)


def _expand_dense(editor: Editor, node: ir.Node) -> None:
    source, weight, bias = node.inputs
    if (array := constant(weight)) is not None:
        weight = editor.constant(np.ascontiguousarray(array.T))
    node.op_type = "MatMul"
    set_inputs(node, [source, weight])
    total = editor.node("Add", node.outputs[0], bias)
    redirect(node.outputs[0], total.outputs[0], but=total)


def _expand_transposed(editor: Editor, node: ir.Node, layer: QuantizedLayer | None) -> None:
    node.op_type, groups = "ConvTranspose", attribute(node, "group", 1)
    if layer is None:
        swapped = swap_channels(constant(node.inputs[1]), groups)
        weight = editor.constant(np.ascontiguousarray(swapped))
    else:
        outputs, inputs, *taps = layer.codes.shape
        shapes = [groups, -1, inputs, math.prod(taps)], [groups * inputs, outputs // groups, *taps]
        by_group, final = (editor.shared_constant(np.array(x, np.int64)) for x in shapes)
        weight = editor.op("Reshape", node.inputs[1], by_group)
        weight = editor.op("Reshape", editor.op("Transpose", weight, perm=[0, 2, 1, 3]), final)
    node.replace_input_with(1, weight)


def _keep_float_weights(editor: Editor, node: ir.Node) -> None:
    """Stop ONNX Runtime from rounding float weights to int8 at load.

    It does that to a layer between a DequantizeLinear and a QuantizeLinear. A Sum of one term after
    the layer breaks the pattern.
    """
    source, weight = (produced_by(value, "DequantizeLinear") for value in node.inputs[:2])
    reader = sole_consumer(node.outputs[0])
    if source and not weight and is_op(reader, "QuantizeLinear", "Relu", "Clip"):
        _add_barrier(editor, node)


def _keep_float_pooling(editor: Editor, node: ir.Node) -> None:
    """ONNX Runtime's integer AveragePool takes no dilations, and counts what ceil_mode adds."""
    overhangs = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    barred = is_op(sole_consumer(node.outputs[0]), "Sum")
    if (overhangs or "dilations" in node.attributes) and not barred:
        _add_barrier(editor, node)


def _add_barrier(editor: Editor, node: ir.Node) -> None:
    barrier = editor.node("Sum", node.outputs[0])
    redirect(node.outputs[0], barrier.outputs[0], but=barrier)
