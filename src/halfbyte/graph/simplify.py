"""Rewrite single operators into the forms that have integer kernels, or that run rightly."""

import numpy as np
import onnx_ir as ir

from halfbyte._support.errors import HalfbyteError
from halfbyte.onnxkit.nodes import (
    Editor,
    attribute,
    constant,
    constant_input,
    operand,
    set_attributes,
    set_inputs,
    take_attribute,
    window,
)


def simplified(editor: Editor, node: ir.Node) -> ir.Value | None:
    """A rule for `Editor.rewrite`."""
    match node.op_type:
        case "HardSwish":
            gate = editor.op("HardSigmoid", node.inputs[0], alpha=1 / 6, beta=0.5)
            return editor.op("Mul", node.inputs[0], gate)
        case "ReduceMean":
            return _mean_as_pooling(editor, node)
        case "BatchNormalization" if attribute(node, "training_mode"):
            return _batch_statistics(editor, node)
        case "SimplifiedLayerNormalization" if not any(x.name for x in node.outputs[1:]):
            return _root_mean_square_norm(editor, node)
        case "HardSigmoid" if attribute(node, "alpha", 0.2) <= 0:  # Gates are taken to rise.
            terms = attribute(node, "alpha"), attribute(node, "beta", 0.5), 0, 1
            alpha, beta, *bounds = (editor.shared_constant(np.float32(term)) for term in terms)
            line = editor.op("Add", editor.op("Mul", node.inputs[0], alpha), beta)
            return editor.op("Clip", line, *bounds)
        case "Resize":
            return _resize(editor, node)
        case "Pad" if any(node.inputs[3:]):
            _pad_all_axes(editor, node)
        case "CenterCropPad" if "axes" in node.attributes:
            _keep_layout(editor, node)
        case "Reshape":
            _state_shape(editor, node)
        case "Split" if "num_outputs" in node.attributes:  # Stated sizes suit older opsets too.
            axis, shapes = attribute(node, "axis", 0), [value.shape for value in node.outputs]
            if all(shape is not None and shape.is_static(axis) for shape in shapes):
                set_inputs(node, [node.inputs[0], editor.integers([x[axis] for x in shapes if x])])
                del node.attributes["num_outputs"]
        case "AveragePool":
            if max(window(node, "dilations", 1)) == 1:
                node.attributes.pop("dilations", None)
            same = attribute(node, "auto_pad", "").startswith("SAME")
            if not same and not any(attribute(node, "pads", ())):
                node.attributes.pop("count_include_pad", None)
    return None


def _mean_as_pooling(editor: Editor, node: ir.Node) -> ir.Value | None:
    """GlobalAveragePool has an integer kernel and ReduceMean has none."""
    x, axes = operand(node, 0), constant_input(node, 1)
    if x.shape is None or axes is None or len(x.shape) < 3 or x.dtype != ir.DataType.FLOAT:
        return None
    if sorted(axes.ravel() % len(x.shape)) != list(range(2, len(x.shape))):
        return None
    pooled = editor.op("GlobalAveragePool", x)
    return pooled if attribute(node, "keepdims", 1) else editor.op("Flatten", pooled)


def _resize(editor: Editor, node: ir.Node) -> ir.Value | None:
    x, scales = operand(node, 0), constant_input(node, 2)
    known = scales is not None and scales.size
    mapping = attribute(node, "coordinate_transformation_mode")
    rounding = attribute(node, "mode", "nearest"), attribute(node, "nearest_mode")
    if mapping == "tf_half_pixel_for_nn" and rounding == ("nearest", "floor"):  # It is deprecated.
        set_attributes(
            node, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil"
        )
    if mapping == "tf_crop_and_resize":
        # It adds a value of its own, so its input's grid and channel factors must end before it.
        node.replace_input_with(0, editor.op("Sum", x))
    elif known and "axes" in node.attributes and x.shape is not None:
        whole = np.ones(len(x.shape), np.float32)
        whole[list(take_attribute(node, "axes"))] = scales
        set_inputs(node, [x, None, editor.constant(whole)])
    elif known and mapping == "asymmetric" and np.all(scales == 1):
        return editor.op("Identity", x)
    if "axes" in node.attributes:
        _keep_layout(editor, node)
    return None


def _pad_all_axes(editor: Editor, node: ir.Node) -> None:
    x, pads, axes = operand(node, 0), constant_input(node, 1), constant_input(node, 3)
    if x.shape is None or pads is None or axes is None:
        _keep_layout(editor, node)
    else:
        whole = np.zeros((2, len(x.shape)), np.int64)
        whole[:, axes] = pads.reshape(2, -1)
        set_inputs(node, [x, editor.integers(whole.ravel()), node.inputs[2]])


def _keep_layout(editor: Editor, node: ir.Node) -> None:
    """Stop ONNX Runtime from moving a node to its integer kernels' layout, as it forgets `axes`."""
    x = operand(node, 0)
    node.replace_input_with(0, editor.op("Reshape", editor.op("Flatten", x), editor.op("Shape", x)))


def _state_shape(editor: Editor, node: ir.Node) -> None:
    """Make a Reshape's target a constant, if each size is known or is the input's, written 0."""
    source, result = operand(node, 0).shape, node.outputs[0].shape
    if (target := constant(node.inputs[1])) is not None:
        if target.all():
            node.attributes.pop("allowzero", None)
    elif source is not None and result is not None:
        sizes = [size if isinstance(size, int) else 0 for size in result]
        kept = [k < len(source) and not result.is_unknown_dim(k) and source[k] == result[k]
                for k in range(len(result))]  # fmt: skip
        if all(size > 0 or copied for size, copied in zip(sizes, kept, strict=True)):
            node.replace_input_with(1, editor.integers(sizes))
            node.attributes.pop("allowzero", None)


def _root_mean_square_norm(editor: Editor, node: ir.Node) -> ir.Value:
    """Spell out an operator that ONNX Runtime has in the standard domain, and ONNX has not."""
    op, (x, gamma) = editor.op, node.inputs
    rows = _normalized(editor, node, op("Flatten", x, axis=attribute(node, "axis", -1)), [1])
    return op("Mul", op("Reshape", rows, op("Shape", x)), gamma)


def _normalized(editor: Editor, node: ir.Node, x: ir.Value, axes: list[int]) -> ir.Value:
    """Return x / √(mean(x²) + ε)."""
    op, epsilon = editor.op, editor.constant(np.float32(attribute(node, "epsilon", 1e-5)))
    square = op("ReduceMean", op("Mul", x, x), editor.integers(axes))
    return op("Div", x, op("Sqrt", op("Add", square, epsilon)))


def _batch_statistics(editor: Editor, node: ir.Node) -> ir.Value:
    """Spell out BatchNorm's training mode, whose kernel writes over the constants that it reads."""
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise HalfbyteError(
            "the model uses the statistics of a BatchNormalization in training mode; export it in "
            "evaluation mode"
        )
    op, x, axes = editor.op, operand(node, 0), [0, 2]
    rows = op("Reshape", x, editor.integers([0, 0, -1]))
    centred = op("Sub", rows, op("ReduceMean", rows, editor.integers(axes)))
    gamma, beta = (op("Reshape", term, editor.integers([-1, 1])) for term in node.inputs[1:3])
    y = op("Add", op("Mul", _normalized(editor, node, centred, axes), gamma), beta)
    return op("Reshape", y, op("Shape", x))
