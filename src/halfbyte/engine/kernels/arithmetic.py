"""Add, Mul and changes of grid: result = a·(gain + product_gain·b) + other_gain·b + shift.

`a` is the source and `b` the other tensor, less their zero points. `b` has the shape of `a`, or one
value for each channel: then its strides are 0.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from halfbyte.engine.examples import Example
from halfbyte.engine.linking import helper, routine
from halfbyte.engine.lowering import Kernel, Lowering, Operation, is_coded
from halfbyte.engine.steps import Task, fields, limits, place, to_codes
from halfbyte.engine.tensors import Coding, Tensor, require
from halfbyte.engine.vectors import as_float, load, narrow, splat, store
from halfbyte.onnxkit.nodes import constant, is_op, name_of


def operands(lowering: Lowering, operation: Operation) -> tuple[str, Tensor, Tensor]:
    """Return the name of the larger operand, or of the later one; then it, and the other."""

    def tensor_of(value: ir.Value | None) -> Tensor:
        if (array := constant(value)) is None:
            return lowering.tensors[name_of(value)]
        require(array.ndim == 4 and array.size == array.shape[1])
        coding = Coding.of(operation.network.activations[name_of(value)])
        tensor = lowering.new_tensor(array.shape, coding)
        tensor.buffer.memory = np.zeros(tensor.buffer.extent, np.uint8)
        tensor.buffer.inside[0, 0, 0] = coding.codes(array.ravel())
        return tensor

    def priority(pair: tuple[str, Tensor]) -> tuple[int, int]:
        maker = lowering.makers.get(pair[0])
        return math.prod(pair[1].shape), lowering.steps.index(maker) if maker else -1

    named = [(name_of(value), tensor_of(value)) for value in operation.node.inputs]
    (_, other), (name, source) = sorted(named, key=priority)
    return name, source, other


def recode(lowering: Lowering, operation: Operation, source: Tensor, target: Tensor) -> Tensor:
    """Add a step that copies the source onto the target's grid."""
    gain = source.coding.scale / target.coding.scale
    lowering.add(Arithmetic(), operation, source, target, gain=gain).tensors["other"] = source
    return target


@helper
def _centred(isa: Any, address: int, coding: Any) -> Any:
    return as_float(load(isa, address, np.uint8)) - splat(isa, np.float32(coding.zero))


@routine
def _loop(isa: Any, step: Any, task: Task) -> None:
    source, other, target, stop = step.source, step.other, step.target, step.blocks * isa.block
    gain, product_gain = splat(isa, step.gain), splat(isa, step.product_gain)
    other_gain, shift = splat(isa, step.other_gain), splat(isa, step.shift)
    bounds = limits(isa, target.coding)
    for line in range(task.first, task.stop):
        image, y = line // target.height, line % target.height
        for x in range(target.width):
            first, second = place(source, image, y, x), place(other, image, y, x)
            out = place(target, image, y, x)
            for channel in range(0, stop, isa.block):
                a = _centred(isa, first + channel, source.coding)
                b = _centred(isa, second + channel, other.coding)
                result = a * (gain + product_gain * b) + other_gain * b + shift
                store(out + channel, narrow(to_codes(result, bounds)))


class Arithmetic(Kernel):
    name = "arithmetic"
    loop: Any = staticmethod(_loop)
    operators: tuple[str, ...] = ("Add", "Mul")
    fields = fields("f4", "gain other_gain product_gain shift")

    def applies(self, operation: Operation) -> bool:
        inputs = operation.node.inputs
        coded = all(is_coded(operation.network, value) for value in (*inputs, operation.output))
        return coded and len(inputs) == 2 and any(constant(value) is None for value in inputs)

    def lower(self, lowering: Lowering, operation: Operation) -> Tensor:
        (_, source, other), coding = operands(lowering, operation), operation.coding
        by_channel = other.shape in [(n, source.shape[1], 1, 1) for n in (1, source.shape[0])]
        require(source.lies_like(other) or (by_channel and source.is_map and other.is_map))
        target, gain = lowering.tensor_like(source, coding), source.coding.scale / coding.scale
        gains = {"gain": gain, "other_gain": other.coding.scale / coding.scale}
        if is_op(operation.node, "Mul"):
            gains = {"product_gain": gain * other.coding.scale}
        lowering.add(self, operation, source, target, **gains).tensors["other"] = other
        return target

    def example(self, example: Example) -> None:
        a, b = example.image(), example.input(1, example.channels, 1, 1)
        example.node("Mul", [a, b], example.values[a] * example.values[b])
        example.node("Add", [a, b], example.values[a] + example.values[b])
