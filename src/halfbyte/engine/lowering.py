"""Turn operations into steps for inputs of known shapes, checking all that kernels rely on."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from halfbyte.engine import steps
from halfbyte.engine.operations import LAYERS, POOLS, VIEWS, Operation, Segment, coded_grid
from halfbyte.engine.selection import WeightCache, select_kernel
from halfbyte.engine.shapes import geometry, new_tensor, tensor_like, viewed
from halfbyte.engine.tensors import Coding, Tensor, require
from halfbyte.engine.weights import by_block, whole_blocks
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.nodes import attribute, clamp_bounds, constant, is_op, name_of


@dataclass(eq=False)
class Step:
    """`tensors`, `numbers` and the addresses of `arrays` fill the fields of a `steps.STEP`."""

    name: str
    kind: int
    tensors: dict[str, Tensor]
    numbers: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    products: int = 0  # Multiplications that a plain convolution would need.
    feed: str | None = None  # The float input that it reads.


class Lowering:
    """`shapes` describes the segment's inputs. Raises `NoKernel` where a check fails."""

    def __init__(
        self,
        network: Quantization,
        segment: Segment,
        shapes: Mapping[str, tuple[int, ...]],
        cache: WeightCache,
    ) -> None:
        self._network, self._shapes, self._cache = network, shapes, cache
        self.steps: list[Step] = []
        self.tensors: dict[str, Tensor] = {}
        self._makers: dict[str, Step] = {}
        self._uses = Counter(
            [*segment.outputs, *(name_of(v) for x in segment.operations for v in x.inputs)]
        )
        for name, shape in shapes.items():
            require(len(shape) in (2, 4))
            if name in network.activations:
                self.tensors[name] = new_tensor(shape, Coding.of(network.activations[name]))
        for operation in segment.operations:
            self.tensors[name_of(operation.output)] = self._lower(operation)

    def _lower(self, operation: Operation) -> Tensor:
        node, grid = operation.node, coded_grid(self._network, operation.output)
        coding = Coding.of(grid, operation.bounds) if grid else None
        if is_op(node, *LAYERS):
            return self._layer(operation, coding)
        assert coding is not None
        if is_op(node, "Add", "Mul"):
            return self._binary(operation, coding)
        if is_op(node, "Concat"):
            return self._concatenation(operation, coding)
        if name_of(node.inputs[0]) not in self.tensors:
            return self._from_float(operation, coding)
        source = self.tensors[name_of(node.inputs[0])]
        if is_op(node, *POOLS):
            return self._pool(operation, source, coding)
        if is_op(node, *VIEWS):
            return self._recoded(operation, viewed(node, source), coding)
        if is_op(node, "Identity"):
            return self._recoded(operation, source, coding)
        table = coding.codes(_function(node)(source.coding.values(np.arange(256))))
        target = tensor_like(source, coding)
        self._add(operation, steps.TABLE, source, target).arrays["weights"] = table
        return target

    def _add(
        self, operation: Operation, kind: int, source: Tensor, target: Tensor, **numbers: Any
    ) -> Step:
        numbers["channels"] = (target if kind <= steps.WINOGRAD else source).buffer.size[3]
        step = Step(name_of(operation.node), kind, {"source": source, "target": target}, numbers)
        self.steps.append(step)
        self._makers[name_of(operation.output)] = step
        return step

    def _from_float(self, operation: Operation, coding: Coding) -> Tensor:
        target = new_tensor(self._shapes[name := name_of(operation.node.inputs[0])], coding)
        # Only the multiplier can take positions of four bytes; other kernels take whole blocks.
        readers = operation.output.consumers()
        dense = all(is_op(x, "Conv") and attribute(x, "group", 1) == 1 for x in readers)
        if dense and target.shape[1] <= 4:
            target.buffer.pixel = 4
        self._add(operation, steps.QUANTIZE, target, target, gain=coding.scale).feed = name
        return target

    def _recoded(self, operation: Operation, source: Tensor, coding: Coding) -> Tensor:
        if source.coding == coding:
            return source
        target, gain = tensor_like(source, coding), source.coding.scale / coding.scale
        maker = self._makers.get(name_of(operation.node.inputs[0]))
        if maker and maker.kind <= steps.WINOGRAD and "copy" not in maker.tensors:
            maker.tensors["copy"], maker.numbers["copy_gain"] = target, gain
        else:
            self._add(operation, steps.ARITHMETIC, source, target, gain=gain).tensors["other"] = (
                source
            )
        return target

    def _concatenation(self, operation: Operation, coding: Coding) -> Tensor:
        parts = [self.tensors[name_of(value)] for value in operation.node.inputs]
        first, widths = parts[0], [part.shape[1] for part in parts]
        require(attribute(operation.node, "axis") in (1, 1 - len(first.shape)))
        for part in parts:
            require(part.buffer.size == (*first.buffer.size[:3], part.shape[1]))
            require(part.shape[2:] == first.shape[2:])
        target = new_tensor((first.shape[0], sum(widths), *first.shape[2:]), coding)
        # Each part is written in whole blocks, and the next part overwrites the excess.
        starts = np.cumsum([0, *widths[:-1]]).tolist()
        ends = (start + whole_blocks(width) for start, width in zip(starts, widths, strict=True))
        target.buffer.pixel = whole_blocks(max(ends))
        for part, start in zip(parts, starts, strict=True):
            gain = part.coding.scale / coding.scale
            step = self._add(
                operation, steps.ARITHMETIC, part, target.from_channel(start), gain=gain
            )
            step.tensors["other"] = part
        return target

    def _operand(self, value: ir.Value | None) -> Tensor:
        if (array := constant(value)) is None:
            return self.tensors[name_of(value)]
        require(array.ndim == 4 and array.size == array.shape[1])
        tensor = new_tensor(array.shape, Coding.of(self._network.activations[name_of(value)]))
        tensor.buffer.memory = np.zeros(tensor.buffer.extent, np.uint8)
        tensor.buffer.inside[0, 0, 0] = tensor.coding.codes(array.ravel())
        return tensor

    def _binary(self, operation: Operation, coding: Coding) -> Tensor:
        require(len(operation.node.inputs) == 2)
        named = [(name_of(value), self._operand(value)) for value in operation.node.inputs]

        def priority(pair: tuple[str, Tensor]) -> tuple[int, int]:
            maker = self._makers.get(pair[0])
            return math.prod(pair[1].shape), self.steps.index(maker) if maker else -1

        (_, other), (name, source) = sorted(named, key=priority)
        alike = source.shape == other.shape and source.buffer.size == other.buffer.size
        by_channel = other.shape in [(n, source.shape[1], 1, 1) for n in (1, source.shape[0])]
        require(alike or (by_channel and source.is_map and other.is_map))
        target = tensor_like(source, coding)
        gain, other_gain = source.coding.scale / coding.scale, other.coding.scale / coding.scale
        maker = self._makers.get(name)
        fuses = (
            maker and maker.kind <= steps.WINOGRAD and maker.tensors.keys() == {"source", "target"}
        )
        if is_op(operation.node, "Mul"):
            step = self._add(
                operation, steps.ARITHMETIC, source, target, product_gain=gain * other.coding.scale
            )
        elif maker and fuses and alike and self._uses[name] == 1 and self._precedes(other, maker):
            step = self._makers[name_of(operation.output)] = maker
            shift = -gain * source.coding.zero - other_gain * other.coding.zero
            step.numbers |= {"gain": gain, "other_gain": other_gain, "shift": shift}
            step.tensors["target"] = target
        else:
            step = self._add(
                operation, steps.ARITHMETIC, source, target, gain=gain, other_gain=other_gain
            )
        step.tensors["other"] = other
        return target

    def _precedes(self, tensor: Tensor, step: Step) -> bool:
        """Say whether the tensor is complete before the step starts."""
        later = self.steps[self.steps.index(step) :]
        written = (x.tensors[k] for x in later for k in ("target", "copy") if k in x.tensors)
        return all(other.buffer is not tensor.buffer for other in written)

    def _pool(self, operation: Operation, source: Tensor, coding: Coding) -> Tensor:
        node = operation.node
        require(source.is_map)
        kernel = attribute(node, "kernel_shape", source.shape[2:])
        numbers, sides = geometry(node, source, kernel)
        # Every window must hold a real position, and its sum must fit an int32.
        for side, axis, before in zip(sides, "yx", ("top", "left"), strict=True):
            size, start = source.shape[2 + (axis == "x")], numbers[before]
            require(
                start < numbers[f"kernel_{axis}"]
                and (side - 1) * numbers[f"stride_{axis}"] - start < size
            )
        require(255 * math.prod(kernel) < 2**31)
        largest = is_op(node, "MaxPool")
        target = new_tensor((*source.shape[:2], *sides), source.coding if largest else coding)
        numbers["counts_padding"] = bool(attribute(node, "count_include_pad"))
        kind, gain = steps.MAXIMUM if largest else steps.AVERAGE, source.coding.scale / coding.scale
        self._add(operation, kind, source, target, gain=gain, **numbers)
        if target.coding == coding:
            return target
        final, gain = tensor_like(target, coding), target.coding.scale / coding.scale
        self._add(operation, steps.ARITHMETIC, target, final, gain=gain).tensors["other"] = target
        return final

    def _layer(self, operation: Operation, coding: Coding | None) -> Tensor:
        node, source = operation.node, self.tensors[name_of(operation.node.inputs[0])]
        layer = self._network.layers[name_of(node)]
        images, height, width, channels = source.buffer.size
        codes, groups = layer.codes, attribute(node, "group", 1)
        if is_op(node, "Gemm"):  # A convolution whose kernel covers the whole input.
            require(source.shape == (images, codes.shape[1]))
            codes = codes.reshape(-1, channels, height, width)
            source = Tensor(source.buffer, (images, channels, height, width))
        require(source.is_map and isinstance(groups, int) and codes.shape[1] * groups == channels)
        require(
            len(codes) % groups == 0
            and tuple(attribute(node, "kernel_shape", codes.shape[2:])) == codes.shape[2:]
        )
        require(128 * 255 * codes[0].size + int(np.abs(layer.bias.astype(np.int64)).max()) < 2**31)
        numbers, sides = geometry(node, source, codes.shape[2:])
        known = self._cache.layouts(name_of(node), layer.codes)
        kind, laid_out = select_kernel(known, codes, groups, source, numbers, sides)
        needed = np.array([numbers[side] for side in ("top", "left", "bottom", "right")])
        if kind == steps.WINOGRAD:  # Whole tiles reach one past an odd edge.
            needed[2:] += np.array(sides) % 2
        source.buffer.border = np.maximum(source.buffer.border, needed)
        target = new_tensor((images, len(codes), *(sides if is_op(node, "Conv") else ())), coding)
        step = self._add(operation, kind, source, target, float_output=coding is None, **numbers)
        step.products = codes.size * images * math.prod(sides)
        step.numbers["inner"] = coding.record if coding else (0, 0, 0)
        gains = source.coding.scale * layer.scale / (coding.scale if coding else np.float32(1))
        bias = layer.bias.astype(np.int64) - laid_out.excess
        if source.coding.zero:
            bias -= source.coding.zero * codes.sum((1, 2, 3), dtype=np.int64)
        step.arrays = laid_out.arrays | {
            "gains": by_block(np.broadcast_to(gains, len(codes)), np.float32),
            "bias": by_block(bias.astype(np.int32), np.int32),  # It may wrap; the sum does not.
        }
        return target


def _function(node: ir.Node) -> Callable[[np.ndarray], np.ndarray]:
    if bounds := clamp_bounds(node):
        return lambda x: x.clip(*bounds)
    if is_op(node, "Sigmoid"):
        return lambda x: 0.5 + 0.5 * np.tanh(x / 2)
    if is_op(node, "LeakyRelu"):
        return lambda x: np.where(x < 0, x * attribute(node, "alpha", 0.01), x)
    return lambda x: (x * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5)).clip(0, 1)
