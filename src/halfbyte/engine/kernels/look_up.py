"""Any function of one value: each code is replaced by its entry in a table of 256 bytes."""

from typing import Any

import numpy as np

from halfbyte.engine.examples import Example
from halfbyte.engine.linking import routine
from halfbyte.engine.lowering import Kernel, Lowering, Operation
from halfbyte.engine.steps import Task, fields, place
from halfbyte.engine.tensors import Tensor
from halfbyte.engine.vectors import peek, store
from halfbyte.onnxkit.nodes import attribute, clamp_bounds, is_op

_FUNCTIONS = {
    "Relu": lambda node, x: x.clip(min=0),
    "Clip": lambda node, x: x.clip(*clamp_bounds(node) or ()),
    "Sigmoid": lambda node, x: 0.5 + 0.5 * np.tanh(x / 2),
    "LeakyRelu": lambda node, x: np.where(x < 0, x * attribute(node, "alpha", 0.01), x),
    "HardSigmoid": lambda node, x: np.clip(
        x * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5), 0, 1
    ),
}


@routine
def _loop(isa: Any, step: Any, task: Task) -> None:
    table, channels = step.table, step.channels
    for line in range(task.first, task.stop):
        image, y = line // step.target.height, line % step.target.height
        for x in range(step.target.width):
            at, out = place(step.source, image, y, x), place(step.target, image, y, x)
            for channel in range(channels):
                code = np.int64(peek(at + channel, np.uint8))
                store(out + channel, peek(table + code, np.uint8))


class LookUp(Kernel):
    name, operators = "table", tuple(_FUNCTIONS)
    loop, fields = staticmethod(_loop), fields("i8", "table")

    def applies(self, operation: Operation) -> bool:
        node = operation.node
        return super().applies(operation) and not (is_op(node, "Clip") and not clamp_bounds(node))

    def lower(self, lowering: Lowering, operation: Operation) -> Tensor:
        node, source, coding = operation.node, lowering.source(operation), operation.coding
        table = coding.codes(_FUNCTIONS[node.op_type](node, source.coding.values(np.arange(256))))
        target = lowering.tensor_like(source, coding)
        lowering.add(self, operation, source, target).arrays["table"] = table
        return target

    def example(self, example: Example) -> None:
        x = example.values[source := example.image()]
        example.node("LeakyRelu", [source], np.maximum(x, x / 4), alpha=0.25)
