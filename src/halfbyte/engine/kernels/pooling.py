"""The maximum or the mean of each window. Padding is never read, so the input needs no border."""

import math
from typing import Any

import numpy as np

from halfbyte.engine.examples import Example, windows
from halfbyte.engine.kernels._windows import WINDOW_FIELDS, geometry
from halfbyte.engine.kernels.arithmetic import recode
from halfbyte.engine.linking import routine
from halfbyte.engine.lowering import Kernel, Lowering, Operation
from halfbyte.engine.steps import Task, fields, limits, place, to_codes
from halfbyte.engine.tensors import Tensor, require
from halfbyte.engine.vectors import as_float, load, maximum, narrow, splat, store, widen
from halfbyte.onnxkit.nodes import attribute, is_op, window


@routine
def _loop(isa: Any, step: Any, task: Task) -> None:
    source, target, bounds = step.source, step.target, limits(isa, step.target.coding)
    pixel, pitch, stop, largest = source.pixel, source.row, step.blocks * isa.block, step.largest
    for line in range(task.first, task.stop):
        image, y = line // target.height, line % target.height
        top = y * step.stride_y - step.top
        bottom = min(top + step.kernel_y, source.height + step.bottom)
        lines = min(bottom, source.height) - max(top, 0)
        for x in range(target.width):
            left = x * step.stride_x - step.left
            right = min(left + step.kernel_x, source.width + step.right)
            columns = min(right, source.width) - max(left, 0)
            corner = place(source, image, max(top, 0), max(left, 0))
            out = place(target, image, y, x)
            for channel in range(0, stop, isa.block):
                at = corner + channel
                if largest:
                    best = splat(isa, np.uint8(0))
                    for i in range(lines):
                        for j in range(columns):
                            best = maximum(best, load(isa, at + i * pitch + j * pixel, np.uint8))
                    store(out + channel, best)
                    continue
                total = splat(isa, np.int32(-lines * columns * source.coding.zero))
                for i in range(lines):
                    for j in range(columns):
                        codes = load(isa, at + i * pitch + j * pixel, np.uint8)
                        total = total + widen(codes, np.int32)
                size = (bottom - top) * (right - left) if step.counts_padding else lines * columns
                mean = as_float(total) * splat(isa, step.gain / np.float32(size))
                store(out + channel, narrow(to_codes(mean, bounds)))


class Pool(Kernel):
    loop = staticmethod(_loop)
    fields = WINDOW_FIELDS + fields("i8", "largest counts_padding") + fields("f4", "gain")

    def __init__(self, name: str, *operators: str) -> None:
        self.name, self.operators = name, operators

    def applies(self, operation: Operation) -> bool:
        return super().applies(operation) and set(window(operation.node, "dilations", 2)) == {1}

    def lower(self, lowering: Lowering, operation: Operation) -> Tensor:
        node, source, coding = operation.node, lowering.source(operation), operation.coding
        kernel = attribute(node, "kernel_shape", source.shape[2:])
        numbers, sides = geometry(node, source, kernel)
        # Every window must hold a real position, and its sum must fit an int32.
        for k, (before, stride) in enumerate([("top", "stride_y"), ("left", "stride_x")]):
            last_start = (sides[k] - 1) * numbers[stride] - numbers[before]
            require(numbers[before] < kernel[k] and last_start < source.shape[2 + k])
        require(255 * math.prod(kernel) < 2**31)
        largest = numbers["largest"] = is_op(node, "MaxPool")
        numbers["counts_padding"] = bool(attribute(node, "count_include_pad"))
        shape = *source.shape[:2], *sides
        target = lowering.new_tensor(shape, source.coding if largest else coding)
        gain = source.coding.scale / coding.scale
        lowering.add(self, operation, source, target, gain=gain, **numbers)
        if target.coding == coding:
            return target
        return recode(lowering, operation, target, lowering.tensor_like(target, coding))

    def example(self, example: Example) -> None:
        source, pool = example.image(), {"kernel_shape": [2, 3], "pads": [1, 1, 1, 1]}
        x = example.values[source]
        seen = windows(x, pool["kernel_shape"], pool["pads"], np.nan)
        example.node("MaxPool", [source], np.nanmax(seen, (4, 5)), **pool)
        example.node("AveragePool", [source], np.nanmean(seen, (4, 5)), **pool)
        with_padding = np.nansum(seen, (4, 5)) / 6
        example.node("AveragePool", [source], with_padding, count_include_pad=1, **pool)
        example.node("GlobalAveragePool", [source], x.mean((2, 3), keepdims=True))
