"""Identity, and Flatten or Reshape between [N, C, H, W] and [N, C·H·W]. No data move.

If the grid changes, a copy is made: by the ending of the layer before, or else by a step.
"""

import numpy as np
import onnx_ir as ir

from halfbyte.engine.examples import Example
from halfbyte.engine.kernels.arithmetic import recode
from halfbyte.engine.lowering import Kernel, Lowering, Operation
from halfbyte.engine.tensors import Tensor, require
from halfbyte.onnxkit.nodes import attribute, constant_input, is_op, name_of


def _wanted(reshape: ir.Node) -> list[int]:
    """Return the sizes that a Reshape asks for, or none if they are not constant."""
    sizes = constant_input(reshape, 1)
    return [] if sizes is None else np.ravel(sizes).tolist()


def _shape(node: ir.Node, source: Tensor) -> tuple[int, ...]:
    images, height, width, channels = source.buffer.size
    flat, whole = (images, channels * height * width), (images, channels, height, width)
    if is_op(node, "Identity"):
        return source.shape
    if is_op(node, "Flatten"):
        require(attribute(node, "axis", 1) in (1, 1 - len(source.shape)))
        return flat
    wanted = _wanted(node)
    shape = flat if len(wanted) == 2 else whole
    require(len(wanted) == len(shape) and wanted.count(-1) <= 1)
    require(not (0 in wanted and attribute(node, "allowzero")))
    for axis, (asked, size) in enumerate(zip(wanted, shape, strict=True)):
        require(asked in (-1, size) or (asked == 0 and source.shape[axis : axis + 1] == (size,)))
    return shape


class View(Kernel):
    name, operators = "view", ("Identity", "Flatten", "Reshape")

    def applies(self, operation: Operation) -> bool:
        node = operation.node
        return super().applies(operation) and not (is_op(node, "Reshape") and not _wanted(node))

    def lower(self, lowering: Lowering, operation: Operation) -> Tensor:
        source, coding = lowering.source(operation), operation.coding
        view = Tensor(source.buffer, _shape(operation.node, source))
        if view.coding == coding:
            return view
        target = lowering.tensor_like(view, coding)
        layer = lowering.makers.get(name_of(operation.node.inputs[0]))
        if layer and layer.has_ending and "copy" not in layer.tensors:
            layer.tensors["copy"] = target
            layer.numbers["copy_gain"] = view.coding.scale / coding.scale
            return target
        return recode(lowering, operation, view, target)

    def example(self, example: Example) -> None:
        source = example.image()
        example.node("Flatten", [source], example.values[source].reshape(1, -1), bits=6)

    def needs_whole_batch(self, node: ir.Node) -> bool:
        return is_op(node, "Reshape") and _wanted(node)[0] not in (0, -1)
