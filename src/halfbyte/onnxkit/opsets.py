"""How operators changed between opsets, and a model's form at older ones."""

from collections.abc import Iterator
from functools import partial

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from halfbyte.onnxkit.nodes import (
    Editor,
    ancestors,
    attribute,
    constant,
    constant_input,
    is_op,
    operand,
    set_attributes,
    set_inputs,
    take_attribute,
)

_OLDEST = 13  # The first with per-channel QDQ.
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# The opset at which attributes became inputs, and their names from the second input on.
BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "DFT": (20, ("", "axis")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Reshape": (5, ("shape",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
} | {f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS}
GRID_SAMPLE_MODES = {"bilinear": "linear", "bicubic": "cubic"}  # Renamed at opset 20.
# The first opset for the values of attributes, which ONNX's checker does not look at.
_NEW_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
} | {(x, "reduction", y): 18 for x in ("ScatterElements", "ScatterND") for y in ("min", "max")}
_MAY_FIND_NOTHING = ("NonZero", "NonMaxSuppression", "Compress", "Unique", "If", "Loop")


class _TooOld(Exception):
    """A node has no form at the opset."""


def older_forms(proto: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """Yield the model at each opset from 13 that has its operators, and at last at its own.

    An older opset may still lack a type, which loading the model shows.
    """
    newest = ir.from_proto(proto)
    current = newest.opset_imports[""]
    for opset in range(min(_OLDEST, current), current + 1):
        if (model := at_opset(newest, opset)) is not None:
            yield ir.to_proto(model)


def at_opset(newer: ir.Model, opset: int) -> ir.Model | None:
    """Return a copy at an opset from 13 to the model's own, if that has its operators."""
    model = newer.clone()
    try:
        Editor(model.graph).rewrite(partial(_lowered, newer.opset_imports[""], opset))
    except _TooOld:
        return None
    model.opset_imports[""] = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    RemoveUnusedNodesPass()(model)
    return model


def _lowered(current: int, opset: int, editor: Editor, node: ir.Node) -> ir.Value | None:
    if is_op(node, "Resize"):  # OpenCV has no default for it.
        set_attributes(node, mode=attribute(node, "mode", "nearest"))
    if opset == current or not onnx.defs.has(node.op_type):
        return None
    if not onnx.defs.has(node.op_type, opset):
        raise _TooOld
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (opset, current))
    match node.op_type:
        case "AveragePool" | "LpPool" if max(attribute(node, "dilations", [1])) == 1:
            node.attributes.pop("dilations", None)
        case "DFT" if opset < 20 <= current:
            set_attributes(node, axis=-2)
        case "GridSample" if opset < 20:
            mode = attribute(node, "mode", "linear")
            set_attributes(node, mode={y: x for x, y in GRID_SAMPLE_MODES.items()}.get(mode, mode))
        case "Reshape" if opset < 14 and not _may_hold_zero(operand(node, 1)):
            node.attributes.pop("allowzero", None)
        case "RoiAlign" if opset < 16:
            if take_attribute(node, "coordinate_transformation_mode") != "output_half_pixel":
                raise _TooOld
        case "Shape" if opset < 15 and node.attributes:
            bounds = [attribute(node, "start", 0)], [attribute(node, "end", 2**62)]
            shape = editor.op("Shape", node.inputs[0])
            return editor.op("Slice", shape, *map(editor.integers, bounds))
        case "Split" if opset < 18 and take_attribute(node, "num_outputs"):
            set_inputs(node, [node.inputs[0], _split_sizes(editor, node)])
    since, names = BECAME_INPUTS.get(node.op_type, (0, ()))
    if opset < since and (value := constant_input(node, len(names))) is not None:
        node.resize_inputs(len(names))
        if value.size:
            set_attributes(
                node, **{names[-1]: value.item() if is_op(node, "DFT") else value.ravel().tolist()}
            )
            node.attributes.pop("noop_with_empty_axes", None)
    for name, entry in list(node.attributes.items()):
        if isinstance(entry.value, str) and opset < _NEW_VALUES.get(
            (node.op_type, name, entry.value), 0
        ):
            raise _TooOld
        if name not in old.attributes and name in new.attributes:
            default = new.attributes[name].default_value
            if not default.name or entry.value != ir.serde.deserialize_attribute(default).value:
                raise _TooOld
            del node.attributes[name]
    if old.deprecated or len(node.inputs) > old.max_input:
        raise _TooOld
    return None


def _may_hold_zero(shape: ir.Value) -> bool:
    if (sizes := constant(shape)) is not None:
        return not sizes.all()
    return any(is_op(node, *_MAY_FIND_NOTHING) for node in ancestors([shape]))


def _split_sizes(editor: Editor, node: ir.Node) -> ir.Value:
    """Each of k parts of n has ⌈n / k⌉, but the last has what is left."""
    op, integers, count = editor.op, editor.integers, len(node.outputs)
    x, axis = operand(node, 0), attribute(node, "axis", 0)
    whole = op("Gather", op("Shape", x), integers([axis]))
    each = op("Div", op("Add", whole, integers(count - 1)), integers(count))
    last = op("Sub", whole, op("Mul", each, integers(count - 1)))
    return op("Concat", *[each] * (count - 1), last, axis=0)
