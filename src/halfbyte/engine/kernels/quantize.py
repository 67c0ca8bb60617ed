"""The way in: the caller's float32 planes become codes with channels last, four at a time.

source   r₀ r₁ r₂ … │ g₀ g₁ g₂ … │ b₀ b₁ b₂ …      (`source.pixel` is the size of a plane)
target   r₀ g₀ b₀ · │ r₁ g₁ b₁ · │ r₂ g₂ b₂ · │ …
"""

from typing import Any

import numpy as np

from halfbyte.engine.examples import Example
from halfbyte.engine.isa import InstructionSet
from halfbyte.engine.linking import routine
from halfbyte.engine.lowering import Division, Kernel, Lowering, Operation, Step
from halfbyte.engine.steps import Task, fields, limits, place, to_codes
from halfbyte.engine.tensors import Tensor, require
from halfbyte.engine.vectors import load, peek, splat, store
from halfbyte.onnxkit.nodes import attribute, constant, is_op, name_of


@routine
def _loop(isa: Any, step: Any, task: Task) -> None:
    source, target, bounds = step.source, step.target, limits(isa, step.target.coding)
    scale, floats, words = splat(isa, step.gain), task.scratch, task.scratch + 4 * isa.block
    for line in range(task.first, task.stop):
        image, y = line // target.height, line % target.height
        start = source.address + image * source.image + y * source.row
        for x in range(0, target.width, isa.block):
            count, out = min(isa.block, target.width - x), place(target, image, y, x)
            for group in range(0, step.channels, 4):
                word = splat(isa, np.int32(0))
                for k in range(min(4, step.channels - group)):
                    at = start + (group + k) * source.pixel + 4 * x
                    if count < isa.block:  # A whole vector might reach past the caller's array.
                        for i in range(count):
                            store(floats + 4 * i, peek(at + 4 * i, np.int32))
                        at = floats
                    codes = to_codes(load(isa, at, np.float32) / scale, bounds)
                    word = word + (codes << splat(isa, np.int32(8 * k)))
                if count == isa.block and target.pixel == 4:
                    store(out, word)
                else:
                    store(words, word)
                    for i in range(count):
                        store(out + i * target.pixel + group, peek(words + 4 * i, np.int32))


class Quantize(Kernel):
    name, operators = "quantize", ("Identity",)
    loop, fields = staticmethod(_loop), fields("f4", "gain")

    def applies(self, operation: Operation) -> bool:
        source = operation.node.inputs[0]
        floats = name_of(source) not in operation.network.activations and constant(source) is None
        return floats and operation.writes_codes()

    def lower(self, lowering: Lowering, operation: Operation) -> Tensor:
        name, coding = name_of(operation.node.inputs[0]), operation.coding
        require(name in lowering.shapes)
        target = lowering.new_tensor(lowering.shapes[name], coding)
        _, height, width, channels = target.buffer.size
        # Only the multiplier can take positions of four bytes; other kernels take whole blocks.
        readers, plane = operation.output.consumers(), 4 * height * width
        dense = all(is_op(x, "Conv") and attribute(x, "group", 1) == 1 for x in readers)
        if dense and channels <= 4:
            target.buffer.pixel = 4
        step = lowering.add(self, operation, target, target, gain=coding.scale)
        step.numbers["source"] = 0, channels * plane, 4 * width, plane, height, width, (0, 0, 0)
        step.feed = name
        return target

    def divide(self, step: Step, isa: InstructionSet, threads: int) -> Division:
        return super().divide(step, isa, threads)._replace(scratch_bytes=8 * isa.block)

    def example(self, example: Example) -> None:
        example.image()
