"""Bring a model to the opset of our files, so that it does what it did in ONNX Runtime.

ONNX's own converter changes the meaning of some operators and does not know others.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from halfbyte._support.errors import HalfbyteError
from halfbyte.format.writer import OPSET
from halfbyte.onnxkit.nodes import (
    Editor,
    attribute,
    operand,
    set_attributes,
    set_inputs,
    take_attribute,
)
from halfbyte.onnxkit.opsets import BECAME_INPUTS, GRID_SAMPLE_MODES


def inline_functions(model: ir.Model) -> None:
    """As in ONNX Runtime, a function's body is read at the model's opsets."""
    model.opset_imports.setdefault("", OPSET)
    for function in model.functions.values():
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    InlinePass()(model)


def upgrade(model: ir.Model) -> None:
    if (opset := model.opset_imports[""]) < OPSET:
        Editor(model.graph).rewrite(partial(_upgraded, opset))
        model.opset_imports[""] = OPSET


def _upgraded(opset: int, editor: Editor, node: ir.Node) -> ir.Value | None:
    node.version = None
    for name in ("consumed_inputs", "is_test", "output_sequence"):
        node.attributes.pop(name, None)
    if node.op_type == "DFT" and opset < 20:
        set_attributes(node, axis=attribute(node, "axis", 1))
    since, names = BECAME_INPUTS.get(node.op_type, (0, ()))
    for position, name in enumerate(names if opset < since else (), 1):
        if (value := take_attribute(node, name, ())) != ():
            node.resize_inputs(max(position + 1, len(node.inputs)))
            node.replace_input_with(position, _as_input(editor, node, name, value))
    match node.op_type:
        case "BatchNormalization" if opset < 14:
            return _batch_norm(editor, node)
        case "GridSample" if opset < 20:
            mode = attribute(node, "mode", "bilinear")
            set_attributes(node, mode=GRID_SAMPLE_MODES.get(mode, mode))
        case "GroupNormalization":  # Its scale and bias were by group.
            shape = editor.integers([0, attribute(node, "num_groups"), -1])
            groups = editor.op("Reshape", node.inputs[0], shape)
            epsilon = attribute(node, "epsilon", 1e-5)
            y = editor.op("InstanceNormalization", groups, *node.inputs[1:], epsilon=epsilon)
            return editor.op("Reshape", y, editor.op("Shape", node.inputs[0]))
        case "Resize" | "Upsample" if opset < 11:
            return _resize(editor, node)
        case "Resize" if opset < 13 and len(node.inputs) > 3 and node.inputs[3] is not None:
            node.replace_input_with(2, None)  # It had to be given, as an empty tensor.
        case "RoiAlign" if opset < 16:
            set_attributes(node, coordinate_transformation_mode="output_half_pixel")
        case "Scan" if opset < 9:
            _scan_each_sample(editor, node)
        case "Scatter":
            node.op_type = "ScatterElements"
        case "Softmax" | "LogSoftmax" | "Hardmax" if opset < 13:
            return _over_later_axes(editor, node)
        case "Split" if opset < 18 and not any(node.inputs[1:]):
            set_attributes(node, num_outputs=len(node.outputs))
        case _ if opset < 10:
            return _experimental(editor, node, opset)
    return None


def _number(editor: Editor, node: ir.Node, value: Any) -> ir.Value:
    """Return a constant of the type of the node's input."""
    dtype = operand(node, 0).dtype or ir.DataType.FLOAT
    return editor.shared_constant(np.asarray(value, dtype.numpy()))


def _as_input(editor: Editor, node: ir.Node, name: str, value: Any) -> ir.Value:
    if name in ("scales", "ratio"):
        return editor.constant(np.asarray(value, np.float32))
    if isinstance(value, float):
        return _number(editor, node, value)
    return editor.integers([value] if name == "k" else value)


def _batch_norm(editor: Editor, node: ir.Node) -> ir.Value | None:
    if len(node.outputs) > 1:
        set_attributes(node, training_mode=1)
    if take_attribute(node, "spatial", 1):
        return None
    # With a statistic for each position, a sample is one long row of channels.
    x, row = node.inputs[0], editor.integers([-1])
    terms = [editor.op("Reshape", term, row) for term in node.inputs[1:]]
    epsilon = attribute(node, "epsilon", 1e-5)
    y = editor.op("BatchNormalization", editor.op("Flatten", x), *terms, epsilon=epsilon)
    return editor.op("Reshape", y, editor.op("Shape", x))


def _resize(editor: Editor, node: ir.Node) -> ir.Value:
    """Positions were not centred, and the nearest one was rounded up on axes that shrink."""
    (x, scales), mode = node.inputs, attribute(node, "mode", "nearest")
    resize = partial(editor.op, "Resize", coordinate_transformation_mode="asymmetric")
    if mode != "nearest":
        return resize(x, None, scales, mode="linear")
    if node.op_type == "Resize":
        one = editor.shared_constant(np.float32(1))
        x = resize(x, None, editor.op("Min", scales, one), mode=mode, nearest_mode="ceil")
        scales = editor.op("Max", scales, one)
    return resize(x, None, scales, mode=mode, nearest_mode="floor")


def _scan_each_sample(editor: Editor, node: ir.Node) -> None:
    """Scan had a batch axis first, which an outer Scan now walks along."""
    lengths, *inputs = node.inputs
    if lengths is not None:
        raise HalfbyteError("cannot use a Scan with sequence_lens; export at opset 9 or later")
    if directions := take_attribute(node, "directions"):
        set_attributes(node, scan_input_directions=directions)
    samples, results = ([ir.val(editor.fresh_name()) for _ in x] for x in (inputs, node.outputs))
    inner = ir.node("Scan", samples, dict(node.attributes), outputs=results)
    node.attributes.clear()
    body = ir.Graph(samples, results, nodes=[inner], name="sample")
    set_attributes(node, body=body, num_scan_inputs=len(inputs))
    set_inputs(node, inputs)


def _over_later_axes(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Softmax and its like took all the axes from `axis` on as one."""
    x, axis = operand(node, 0), attribute(node, "axis", 1)
    if axis == -1 or (x.shape is not None and all(size == 1 for size in x.shape[axis:][1:])):
        set_attributes(node, axis=axis)
        return None
    rows = editor.op(node.op_type, editor.op("Flatten", x, axis=axis), axis=-1)
    return editor.op("Reshape", rows, editor.op("Shape", x))


def _experimental(editor: Editor, node: ir.Node, opset: int) -> ir.Value | None:
    """Spell out the operators that ONNX dropped and ONNX Runtime still runs."""
    op, x = editor.op, (*node.inputs, None)[0]

    def times(value: ir.Value | None, name: str) -> ir.Value:
        return op("Mul", value, _number(editor, node, attribute(node, name, 1)))

    match node.op_type:
        case "Affine":
            return op("Add", times(x, "alpha"), _number(editor, node, attribute(node, "beta", 0)))
        case "Crop":
            left, top, right, bottom = attribute(node, "border")
            ends = [-bottom or 2**62, -right or 2**62]
            if size := attribute(node, "scale"):
                ends = [top + size[0], left + size[1]]
            return op("Slice", x, *map(editor.integers, ([top, left], ends, [2, 3])))
        case "DynamicSlice":
            node.op_type = "Slice"
        case "ImageScaler":
            bias = np.reshape(attribute(node, "bias") or 0, (-1, 1, 1))
            return op("Add", times(x, "scale"), _number(editor, node, bias))
        case "MeanVarianceNormalization" if opset < 9:
            axes = [0, 1, 2, 3] if take_attribute(node, "across_channels") else [0, 2, 3]
            if not take_attribute(node, "normalize_variance", 1):
                return op("Sub", x, op("ReduceMean", x, editor.integers(axes)))
            set_attributes(node, axes=axes)
        case "ParametricSoftplus":
            return times(op("Softplus", times(x, "beta")), "alpha")
        case "Scale":
            return times(x, "scale")
        case "ScaledTanh":
            return times(op("Tanh", times(x, "beta")), "alpha")
    return None
