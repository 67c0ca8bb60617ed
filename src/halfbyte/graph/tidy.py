"""Bring any exporter's graph to one form.

Afterwards a layer is a Conv, Gemm or Dense node with three inputs: its activation, a constant
weight with output channels first, and a constant bias.
"""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from halfbyte._support.errors import HalfbyteError
from halfbyte.format.metadata import NOTES_KEY
from halfbyte.format.records import DENSE, LAYER_OPERATORS, TRANSPOSED, swap_channels
from halfbyte.graph.folding import fold, inferred_shapes
from halfbyte.graph.operators import MOST_SPATIAL_AXES
from halfbyte.graph.precision import widen_float16
from halfbyte.graph.simplify import simplified
from halfbyte.graph.upgrade import inline_functions, upgrade
from halfbyte.onnxkit.files import standardized
from halfbyte.onnxkit.nodes import (
    WEIGHTED,
    Editor,
    attribute,
    constant,
    constant_input,
    is_op,
    name_layers,
    operand,
    redirect,
    set_attributes,
    set_inputs,
    sole_consumer,
    varies,
    window,
)
from halfbyte.onnxkit.opsets import at_opset

_QUANTIZED = {"DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"}
_NEWEST_OPSET = 27  # After it, ONNX Runtime 1.32 has no QuantizeLinear.
_MASK = 1e4  # Adding this or more hides a value, and would swamp a layer's grid or bias.


def tidy(proto: onnx.ModelProto) -> ir.Model:
    """Return an equivalent model with constants, BatchNorm and biases folded into its layers."""
    model = ir.from_proto(standardized(proto))
    model.ir_version = max(model.ir_version, 10)
    passes.RemoveInitializersFromInputsPass()(model)
    inline_functions(model)
    if NOTES_KEY in model.metadata_props or any(x.op_type in _QUANTIZED for x in model.graph):
        raise HalfbyteError("the model is already quantized; give the float model, or use evolve")
    widen_float16(model)
    name_layers(model.graph)
    with inferred_shapes(model):
        upgrade(model)
        fold(model)
    editor = Editor(model.graph)
    editor.rewrite(simplified)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    for node in list(model.graph):
        if node.graph is not None and _canonicalize_layer(editor, node):
            while _fold_affine(editor, node):
                pass
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    name_layers(model.graph)
    if model.opset_imports[""] > _NEWEST_OPSET:
        return at_opset(model, _NEWEST_OPSET) or model
    return model


def is_layer(node: ir.Node) -> bool:
    """Say whether `node` is in the form that `tidy` gives to what can be quantized."""
    if not is_op(node, *LAYER_OPERATORS) or constant_input(node, 2) is None:
        return False
    return _weight(node) is not None and (
        not is_op(node, "Gemm") or {*node.attributes} == {"transB"}
    )


def _weight(node: ir.Node) -> np.ndarray | None:
    """Return the node's weight, if it is one that can be quantized."""
    weight = constant(node.inputs[1])
    if weight is None or weight.dtype != np.float32 or not weight.size:
        return None
    return weight if weight.ndim <= 2 + MOST_SPATIAL_AXES and varies(node.inputs[0]) else None


def _canonicalize_layer(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, *WEIGHTED) or (weight := _weight(node)) is None:
        return False
    if is_op(node, "Gemm"):
        _plain_gemm(editor, node)
    bias = constant_input(node, 2)
    if bias is None and any(value is not None for value in node.inputs[2:]):
        return False
    if is_op(node, "ConvTranspose"):
        if not _state_padding(node, weight.shape[2:]):
            return False
        node.op_type, weight = TRANSPOSED, swap_channels(weight, attribute(node, "group", 1))
    elif not is_op(node, "Conv"):
        if weight.ndim != 2:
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
            set_attributes(node, transB=1)
    _set_parameters(editor, node, weight, np.float32(0) if bias is None else bias)
    return True


def _plain_gemm(editor: Editor, node: ir.Node) -> None:
    """Move transA, and a bias that is not a constant for each column, into nodes of their own."""
    if attribute(node, "transA"):
        node.replace_input_with(0, editor.op("Transpose", node.inputs[0], perm=[1, 0]))
    term, bias = (*node.inputs, None)[2], constant_input(node, 2)
    if term is None or (bias is not None and bias.shape[:-1] in ((), (1,)) and not _masks(bias)):
        return
    if (beta := attribute(node, "beta", 1.0)) != 1:
        term = editor.op("Mul", term, editor.constant(np.float32(beta)))
    set_inputs(node, node.inputs[:2])
    total = editor.node("Add", node.outputs[0], term)
    redirect(node.outputs[0], total.outputs[0], but=total)


def _masks(term: np.ndarray) -> bool:
    return bool((np.abs(term) >= _MASK).any())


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
    else:
        total = total.clip(0)  # ONNX Runtime's output is then shorter than the standard's.
    if total.min() < 0:
        return False
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    node.attributes.pop("auto_pad", None)
    node.attributes.pop("output_shape", None)
    set_attributes(node, pads=[*before.tolist(), *(total - before).tolist()])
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
    if (
        is_op(reader, "BatchNormalization")
        and reader.inputs[0] is output
        and layer.op_type != DENSE
    ):
        gamma, beta, mean, variance = known
        gain = gamma / np.sqrt(variance + attribute(reader, "epsilon", 1e-5))
        shift = beta - mean * gain
    elif is_op(reader, "Add", "Mul") and _is_by_channel(known[0], layer, weight):
        if _masks(known[0]):
            return False
        term = known[0].ravel()
        gain, shift = (np.ones(1), term) if is_op(reader, "Add") else (term, np.zeros(1))
    else:
        return False
    scaled = weight * gain.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
    _set_parameters(editor, layer, scaled, bias * gain + shift)
    redirect(reader.outputs[0], output)
    editor.graph.remove(reader, safe=True)
    return True


def _is_by_channel(term: np.ndarray, layer: ir.Node, weight: np.ndarray) -> bool:
    """Say whether `term` broadcasts against the layer's output along its channels alone."""
    shape = (1,) * (weight.ndim - term.ndim) + term.shape
    rank = len(layer.outputs[0].shape or [1]) if is_op(layer, DENSE) else weight.ndim
    return (
        term.ndim <= min(rank, weight.ndim)
        and term.size == shape[1]
        and shape[1] in (1, len(weight))
    )
