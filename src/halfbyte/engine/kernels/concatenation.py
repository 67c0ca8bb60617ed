"""Concat of channels. Each part is copied in whole blocks, and the next overwrites the excess.

part 0   aaaaa···
part 1        bbbbbbbbbb······
result   aaaaabbbbbbbbbb
"""

from dataclasses import replace

import numpy as np

from halfbyte.engine.examples import Example
from halfbyte.engine.kernels.arithmetic import recode
from halfbyte.engine.lowering import Kernel, Lowering, Operation, is_coded
from halfbyte.engine.tensors import Tensor, padded, require
from halfbyte.onnxkit.nodes import attribute, constant, name_of


class Concatenation(Kernel):
    name, operators = "concatenation", ("Concat",)

    def applies(self, operation: Operation) -> bool:
        inputs = operation.node.inputs
        coded = all(is_coded(operation.network, value) for value in (*inputs, operation.output))
        return coded and all(constant(value) is None for value in inputs)

    def lower(self, lowering: Lowering, operation: Operation) -> Tensor:
        parts = [lowering.tensors[name_of(value)] for value in operation.node.inputs]
        first, widths, block = parts[0], [part.shape[1] for part in parts], lowering.isa.block
        require(attribute(operation.node, "axis") in (1, 1 - len(first.shape)))
        for part in parts:
            require(part.buffer.size == (*first.buffer.size[:3], part.shape[1]))
            require(part.shape[2:] == first.shape[2:])
        shape = first.shape[0], sum(widths), *first.shape[2:]
        target = lowering.new_tensor(shape, operation.coding)
        for part, start in zip(parts, np.cumsum([0, *widths[:-1]]).tolist(), strict=True):
            end = start + padded(part.shape[1], block)
            target.buffer.pixel = max(target.buffer.pixel, padded(end, block))
            recode(lowering, operation, part, replace(target, channel=start))
        return target

    def example(self, example: Example) -> None:
        parts = [example.image(), example.image()]
        example.node("Concat", parts, np.concatenate([example.values[x] for x in parts], 1), axis=1)
