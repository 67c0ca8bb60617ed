"""What the kernels of Conv and Gemm share: the checks, the step, and the division into tasks."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from halfbyte.engine.isa import InstructionSet
from halfbyte.engine.kernels import _ending
from halfbyte.engine.kernels._ending import SOURCES, list_output
from halfbyte.engine.kernels._panels import Weights
from halfbyte.engine.kernels._windows import WINDOW_FIELDS, geometry
from halfbyte.engine.linking import helper, routine
from halfbyte.engine.lowering import Division, Kernel, Lowering, Operation, Step, WeightCache
from halfbyte.engine.steps import Task, fields, place
from halfbyte.engine.tensors import Tensor, by_block, require
from halfbyte.engine.vectors import peek, store
from halfbyte.onnxkit.nodes import attribute, is_op, name_of

_TASK_POSITIONS = 96
_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0}


class Layer:
    """A layer as a convolution, with `codes` of [outputs, inputs, height, width]."""

    def __init__(self, lowering: Lowering, operation: Operation) -> None:
        node, source = operation.node, lowering.source(operation)
        record = operation.network.layers[name_of(node)]
        codes, groups = record.codes, attribute(node, "group", 1)
        images, height, width, channels = source.buffer.size
        if is_op(node, "Gemm"):  # Its kernel covers the whole input.
            require(source.shape == (images, codes.shape[1]))
            codes = codes.reshape(-1, channels, height, width)
            source = Tensor(source.buffer, (images, channels, height, width))
        require(codes.shape[1] * groups == channels and len(codes) % groups == 0)
        require(tuple(attribute(node, "kernel_shape", codes.shape[2:])) == codes.shape[2:])
        require(128 * 255 * codes[0].size + int(np.abs(record.bias.astype(np.int64)).max()) < 2**31)
        self.window, self.sides = geometry(node, source, codes.shape[2:])
        require(codes.shape[3] * self.window["dilation_x"] * source.buffer.pixel < 2**31)
        self.source, self.codes, self.groups, self.isa = source, codes, groups, lowering.isa
        self.node, self.record, self.top_code = node, record, source.coding.high

    def tap_places(self) -> np.ndarray:
        """Return each tap's input row and byte offset, from the corner of the window."""
        steps = self.window["dilation_y"], self.window["dilation_x"] * self.source.buffer.pixel
        return np.indices(self.codes.shape[2:]).reshape(2, -1).T * steps


class LayerKernel(Kernel):
    operators: tuple[str, ...] = ("Conv",)
    fields = WINDOW_FIELDS + _ending.ENDING_FIELDS + fields("i8", "weights panels runs")
    tile = 1  # The loop computes whole squares of outputs with this side.

    def applies(self, operation: Operation) -> bool:
        """Only a Gemm with no clamp may give floats."""
        node, network, dense = operation.node, operation.network, is_op(operation.node, "Gemm")
        layer = network.layers.get(name_of(node))
        if layer is None or not layer.integer or layer.offset is not None:
            return False
        channels, output = layer.codes.shape[:1], operation.output
        floats = dense and output is node.outputs[0] and output.name not in network.activations
        return (
            operation.reads_codes()
            and (operation.writes_codes() or floats)
            and all(attribute(node, name, plain) == plain for name, plain in _PLAIN_GEMM.items())
            and layer.codes.ndim == (2 if dense else 4)
            and layer.codes.size > 0
            and layer.bias.shape == channels
            and layer.scale.shape in ((), channels)
            and bool(np.isfinite(layer.scale).all())
        )

    def suits(self, layer: Layer) -> bool:
        return True

    @abstractmethod
    def lay_out(self, layer: Layer) -> Weights | None:
        """Return the weights as the loop reads them, or None to decline these codes."""

    def lower(self, lowering: Lowering, operation: Operation) -> Tensor:
        require(self.suits(layer := Layer(lowering, operation)))
        require(weights := self._laid_out(layer, lowering.cache))
        source, codes = layer.source, layer.codes
        coding = operation.coding if operation.writes_codes() else None
        sides = layer.sides if is_op(operation.node, "Conv") else ()
        target = lowering.new_tensor((source.shape[0], len(codes), *sides), coding)
        border = np.array([layer.window[side] for side in ("top", "left", "bottom", "right")])
        border[2:] += -np.array(layer.sides) % self.tile
        source.buffer.border = np.maximum(source.buffer.border, border)
        step = lowering.add(self, operation, source, target, **layer.window)
        step.numbers |= {"channels": len(codes), "float_output": coding is None}
        step.numbers["inner"] = coding.record if coding else (0, 0, 0)
        step.products, step.has_ending = codes.size * source.shape[0] * math.prod(layer.sides), True
        scale = coding.scale if coding else np.float32(1)
        gains = np.broadcast_to(source.coding.scale * layer.record.scale / scale, len(codes))
        bias = layer.record.bias.astype(np.int64) - weights.excess
        if source.coding.zero:
            bias -= source.coding.zero * codes.sum((1, 2, 3), dtype=np.int64)
        step.arrays = weights.arrays | {
            "gains": by_block(gains.astype(np.float32), layer.isa.block),
            "bias": by_block(bias.astype(np.int32), layer.isa.block),  # It may wrap; no sum does.
        }
        return target

    def _laid_out(self, layer: Layer, cache: WeightCache) -> Any:
        entry = cache.get(name_of(layer.node))
        if entry is None or entry[0] is not layer.record.codes:
            entry = cache[name_of(layer.node)] = layer.record.codes, {}
        key = self, layer.isa, layer.codes.shape, layer.top_code, layer.source.buffer.pixel
        if key not in entry[1]:
            entry[1][key] = self.lay_out(layer)
        return entry[1][key]

    def divide(self, step: Step, isa: InstructionSet, threads: int) -> Division:
        positions = math.prod(step.tensors["target"].buffer.size[:3])
        return share_out(step, isa, threads, positions, _TASK_POSITIONS, 2 * threads)


def share_out(
    step: Step, isa: InstructionSet, threads: int, items: int, most: int, parts: int
) -> Division:
    """Make even tasks of whole groups of rows, with at most `most` items. Threads share whichever
    is larger: the positions, or the weights in `parts` shares of blocks."""
    *positions, channels = step.tensors["target"].buffer.size
    touched = math.prod(positions) * (step.tensors["source"].buffer.pixel + 2 * channels)
    heavy = threads > 1 and step.arrays["weights"].nbytes > touched
    parts = min(math.ceil(channels / isa.block), parts) if heavy else 1
    groups, shares = math.ceil(items / isa.rows), math.ceil(threads / parts)
    chunks = math.ceil(groups / (max(most // isa.rows, 1) * shares)) * shares
    scratch = _ending.SUMS + _ending.LISTED_ROWS * 4 * isa.block
    return Division(items, isa.rows * math.ceil(groups / chunks), parts, scratch)


@helper
def following(image: int, y: int, x: int, height: int, width: int) -> tuple[int, int, int]:
    if x + 1 < width:
        return image, y, x + 1
    return (image, y + 1, 0) if y + 1 < height else (image + 1, 0, 0)


@helper
def pad_sources(scratch: int, count: int) -> None:
    for row in range(count, count + 8):
        store(scratch + SOURCES + 8 * row, peek(scratch + SOURCES, np.int64))


@routine
def list_windows(step: Any, task: Task) -> int:
    """List the corner of each position's window and its outputs, and return how many there are."""
    height, width, count = step.target.height, step.target.width, task.stop - task.first
    image, y, x = task.first // width // height, task.first // width % height, task.first % width
    for row in range(count):
        top, left = y * step.stride_y - step.top, x * step.stride_x - step.left
        store(task.scratch + SOURCES + 8 * row, place(step.source, image, top, left))
        list_output(step, task.scratch, row, image, y, x)
        image, y, x = following(image, y, x, height, width)
    pad_sources(task.scratch, count)
    return count
