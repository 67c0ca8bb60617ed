"""Bring any exporter's graph to one form.

Afterwards a layer is a Conv, Gemm or Dense node with three inputs: its activation, a constant
weight with output channels first, and a constant bias.
"""

import logging

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants

from halfbyte.errors import HalfbyteError, brief
from halfbyte.format.metadata import NOTES_KEY
from halfbyte.format.nodes import (
    WEIGHTED,
    Editor,
    attribute,
    constant,
    constant_input,
    is_op,
    name_layers,
    operand,
    redirect,
    set_inputs,
    sole_consumer,
    window,
)
from halfbyte.format.records import DENSE, LAYER_OPERATORS, TRANSPOSED, swap_channels
from halfbyte.format.writer import OPSET
from halfbyte.graph.precision import widen_float16
from halfbyte.onnx_files import MAX_MODEL_BYTES

_QUANTIZED = {"DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"}

logging.getLogger("onnxscript").setLevel(logging.ERROR)  # It warns of every fold it declines.


def tidy(proto: onnx.ModelProto) -> ir.Model:
    """Return an equivalent model with constants, BatchNorm and biases folded into its layers."""
    ours = any(entry.key == NOTES_KEY for entry in proto.metadata_props)
    if ours or any(node.op_type in _QUANTIZED for node in proto.graph.node):
        raise HalfbyteError("the model is already quantized; give the float model, or use evolve")
    model = ir.from_proto(proto)
    model.ir_version = max(model.ir_version, 10)
    passes.RemoveInitializersFromInputsPass()(model)
    passes.InlinePass()(model)
    widen_float16(model)
    model = _upgraded(model)
    name_layers(model.graph)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    fold_constants(model, onnx_shape_inference=True, input_size_limit=MAX_MODEL_BYTES,
                   should_fold=_folds_weights)  # fmt: skip
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)

    editor = Editor(model.graph)
    for node in list(model.graph):
        if node.graph is None:
            continue
        if _canonicalize_layer(editor, node):
            while _fold_affine(editor, node):
                pass
        elif is_op(node, "HardSwish"):
            gate = editor.op("HardSigmoid", node.inputs[0], alpha=1 / 6, beta=0.5)
            old, new = node.outputs[0], editor.op("Mul", node.inputs[0], gate)
            new.type, new.shape = old.type, old.shape
            redirect(old, new)
        elif is_op(node, "ReduceMean"):
            _mean_as_pooling(editor, node)
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    name_layers(model.graph)
    return model


def is_layer(node: ir.Node) -> bool:
    """Say whether `node` is in the form that `tidy` gives to what can be quantized."""
    if not is_op(node, *LAYER_OPERATORS) or len(node.inputs) < 3:
        return False
    weight = constant(node.inputs[1])
    canonical = not is_op(node, "Gemm") or set(node.attributes) == {"transB"}
    fixed = constant(node.inputs[2]) is not None and constant(node.inputs[0]) is None
    return canonical and fixed and weight is not None and weight.dtype == np.float32


def _folds_weights(node: ir.Node) -> bool | None:
    """Fold rearrangements of any size; by default large ones, such as weights, are skipped."""
    return True if is_op(node, "Transpose", "Reshape", "Cast", "Squeeze", "Unsqueeze") else None


def _upgraded(model: ir.Model) -> ir.Model:
    opset = model.opset_imports.get("", OPSET)
    if opset >= OPSET:
        return model
    # The converter copies the model several times, so large weights wait outside.
    graph = model.graph
    large = {
        name: value.const_value
        for name, value in graph.initializers.items()
        if value.const_value is not None and value.const_value.size > 1024
    }
    for name, tensor in large.items():
        value = graph.initializers.pop(name)
        value.const_value, value.dtype, value.shape = (
            None,
            tensor.dtype,
            ir.Shape(tensor.shape.numpy()),
        )
        graph.inputs.append(value)
    try:
        model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise HalfbyteError(
            f"cannot upgrade the model from opset {opset}: {brief(error)}; export it at 13 or later"
        ) from error
    for value in [value for value in model.graph.inputs if value.name in large]:
        model.graph.inputs.remove(value)
        value.const_value = large[value.name or ""]
        model.graph.register_initializer(value)
    return model


def _canonicalize_layer(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, *WEIGHTED) or constant(node.inputs[0]) is not None:
        return False
    weight, bias = constant(node.inputs[1]), constant_input(node, 2)
    varying_bias = bias is None and any(value is not None for value in node.inputs[2:])
    if weight is None or weight.dtype != np.float32 or varying_bias:
        return False
    if is_op(node, "ConvTranspose"):
        if not _state_padding(node, weight.shape[2:]):
            return False
        node.op_type, weight = TRANSPOSED, swap_channels(weight, attribute(node, "group", 1))
    elif not is_op(node, "Conv"):
        if weight.ndim != 2 or attribute(node, "transA") or np.ndim(np.squeeze(bias)) > 1:  # type: ignore[arg-type]
            return False
        weight = weight if attribute(node, "transB") else weight.T
        if (alpha := attribute(node, "alpha", 1.0)) != 1:
            weight = weight * np.float32(alpha)
        bias = None if bias is None else bias.ravel() * np.float32(attribute(node, "beta", 1.0))
        shape = operand(node, 0).shape
        flat = is_op(node, "Gemm") or (shape is not None and len(shape) == 2)
        node.op_type = "Gemm" if flat else DENSE
        node.attributes.clear()
        if flat:
            node.attributes.add(ir.AttrInt64("transB", 1))
    _set_parameters(editor, node, weight, np.float32(0) if bias is None else bias)
    return True


def _state_padding(node: ir.Node, kernel: tuple[int, ...]) -> bool:
    """Replace a ConvTranspose's `auto_pad` or `output_shape` by `pads`, if they allow that."""
    rank, mode = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (np.array(window(node, x, rank)) for x in ("strides", "dilations"))
    extra = np.array(attribute(node, "output_padding", [0] * rank))
    total = extra + (np.array(kernel) - 1) * dilations + 1 - strides
    if wanted := attribute(node, "output_shape"):
        shape = operand(node, 0).shape
        if shape is None or not all(isinstance(size, int) for size in shape[2:]):
            return False
        total += strides * np.array(shape[2:]) - wanted[-rank:]
    elif not mode.startswith("SAME"):
        return True
    if total.min() < 0:
        return False
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    node.attributes.pop("auto_pad", None)
    node.attributes.pop("output_shape", None)
    node.attributes.add(ir.AttrInt64s("pads", [*before.tolist(), *(total - before).tolist()]))
    return True


def _set_parameters(
    editor: Editor, node: ir.Node, weight: np.ndarray, bias: np.ndarray | np.float32
) -> None:
    """Give the layer constants of its own, since the old ones may be shared."""
    arrays = (weight, np.broadcast_to(bias, len(weight)))
    own = [editor.constant(np.ascontiguousarray(array, np.float32)) for array in arrays]
    set_inputs(node, [node.inputs[0], *own])


def _fold_affine(editor: Editor, layer: ir.Node) -> bool:
    """Fold the layer's one reader into it, if that is y·gain + shift by channel."""
    output = layer.outputs[0]
    reader = sole_consumer(output)
    if reader is None:
        return False
    weight, bias = constant(layer.inputs[1]), constant(layer.inputs[2])
    assert weight is not None and bias is not None
    terms = [constant(value) for value in reader.inputs if value is not output]
    if not terms or any(term is None for term in terms):
        return False
    known = [np.asarray(term, np.float64) for term in terms]
    if is_op(reader, "BatchNormalization") and len(reader.outputs) == 1 and layer.op_type != DENSE:
        gamma, beta, mean, variance = known
        gain = gamma / np.sqrt(variance + attribute(reader, "epsilon", 1e-5))
        shift = beta - mean * gain
    elif is_op(reader, "Add", "Mul") and _is_by_channel(known[0], weight):
        term = known[0].ravel()
        gain, shift = (np.ones(1), term) if is_op(reader, "Add") else (term, np.zeros(1))
    else:
        return False
    scaled = weight * gain.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
    _set_parameters(editor, layer, scaled, bias * gain + shift)
    redirect(reader.outputs[0], output)
    editor.graph.remove(reader, safe=True)
    return True


def _is_by_channel(term: np.ndarray, weight: np.ndarray) -> bool:
    """Say whether `term` broadcasts against the layer's output along its channels alone."""
    shape = (1,) * (weight.ndim - term.ndim) + term.shape
    return term.ndim <= weight.ndim and term.size == shape[1] and shape[1] in (1, len(weight))


def _mean_as_pooling(editor: Editor, node: ir.Node) -> None:
    """GlobalAveragePool has an integer kernel and ReduceMean has none."""
    shape, axes = operand(node, 0).shape, constant_input(node, 1)
    if (
        shape is None
        or axes is None
        or len(shape) < 3
        or operand(node, 0).dtype != ir.DataType.FLOAT
    ):
        return
    if sorted(axes % len(shape)) == list(range(2, len(shape))):
        pooled = editor.op("GlobalAveragePool", node.inputs[0])
        keep = attribute(node, "keepdims", 1)
        redirect(node.outputs[0], pooled if keep else editor.op("Flatten", pooled))
