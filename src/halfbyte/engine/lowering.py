"""What a kernel is, and how kernels turn operations into steps for inputs of known shapes."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from halfbyte.engine.examples import Example
from halfbyte.engine.isa import InstructionSet
from halfbyte.engine.steps import Fields
from halfbyte.engine.tensors import Buffer, Coding, NoKernel, Tensor, padded, require
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.nodes import constant, name_of

_MOST_ELEMENTS = 1 << 32
_LEAST_TASK_BYTES = 16 << 10

# By layer: its array of codes, and the layouts that kernels have made of that array.
WeightCache = dict[str, tuple[np.ndarray, dict[object, Any]]]


def is_coded(network: Quantization, value: ir.Value | None) -> bool:
    """Say whether the value is on a grid that kernels take."""
    grid = network.activations.get(name_of(value))
    if grid is None or not grid.per_tensor or grid.scale.dtype != np.float32:
        return False
    return bool(0 < grid.scale < math.inf and grid.zero_point <= grid.top_code)


@dataclass(frozen=True)
class Operation:
    """A node with any clamp that follows it, and the kernels that apply to it, best first."""

    network: Quantization
    node: ir.Node
    output: ir.Value  # After the clamp.
    bounds: tuple[float, float] = (-math.inf, math.inf)
    kernels: Sequence["Kernel"] = ()

    @property
    def coding(self) -> Coding:
        return Coding.of(self.network.activations[name_of(self.output)], self.bounds)

    def reads_codes(self) -> bool:
        return is_coded(self.network, first := self.node.inputs[0]) and constant(first) is None

    def writes_codes(self) -> bool:
        return is_coded(self.network, self.output)


@dataclass(eq=False)
class Step:
    """`tensors`, `numbers` and the addresses of `arrays` fill the fields of the step's record."""

    name: str
    kernel: "Kernel"
    tensors: dict[str, Tensor]
    numbers: dict[str, Any]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    products: int = 0  # Multiplications that a plain convolution would need.
    feed: str | None = None  # The float input that it reads.
    has_ending: bool = False  # Later operations may join it: see `kernels/_ending.py`.


class Division(NamedTuple):
    """A task takes `chunk` of the `items`, and one of `parts` shares of the blocks of channels."""

    items: int
    chunk: int
    parts: int = 1
    scratch_bytes: int = 0


class Kernel(ABC):
    """An entry of the table in `kernels/__init__.py`."""

    name: str
    operators: tuple[str, ...]
    loop: Any = None  # A routine of (isa, step, task), unless other kernels' steps do the work.
    fields: Fields = ()  # What the loop reads beyond `COMMON_FIELDS`.
    product_share: float = 1  # Of `Step.products`, those that it really makes.

    def applies(self, operation: Operation) -> bool:
        """Decide what can be decided before shapes are known."""
        return operation.reads_codes() and operation.writes_codes()

    @abstractmethod
    def lower(self, lowering: "Lowering", operation: Operation) -> Tensor:
        """First `require` all that the loop relies on; then add steps, and return the result."""

    @abstractmethod
    def example(self, example: Example) -> None:
        """Add nodes that reach every path of the loop."""

    def divide(self, step: Step, isa: InstructionSet, threads: int) -> Division:
        """Unless a kernel says otherwise, an item is one line of one image of the target."""
        images, height, width, _ = step.tensors["target"].buffer.size
        line_bytes = width * step.tensors["source"].buffer.pixel
        return Division(images * height, math.ceil(_LEAST_TASK_BYTES / line_bytes))

    def needs_whole_batch(self, node: ir.Node) -> bool:
        return False


@dataclass(frozen=True)
class Segment:
    operations: list[Operation]
    inputs: list[str]
    outputs: list[str]
    native: bool


class Lowering:
    """`shapes` describes the segment's inputs. Raises `NoKernel` if no kernel takes some node."""

    def __init__(
        self,
        segment: Segment,
        shapes: Mapping[str, tuple[int, ...]],
        isa: InstructionSet,
        cache: WeightCache,
    ) -> None:
        self.segment, self.shapes, self.isa, self.cache = segment, shapes, isa, cache
        self.steps: list[Step] = []
        self.tensors: dict[str, Tensor] = {}
        self.makers: dict[str, Step] = {}  # The last step that writes each value.
        read = (name_of(value) for x in segment.operations for value in x.node.inputs)
        self.uses = Counter([*segment.outputs, *read])
        grids = segment.operations[0].network.activations
        for name, shape in shapes.items():
            require(len(shape) in (2, 4))
            if name in grids:
                self.tensors[name] = self.new_tensor(shape, Coding.of(grids[name]))
        for operation in segment.operations:
            self.tensors[name_of(operation.output)] = self._lower(operation)

    def _lower(self, operation: Operation) -> Tensor:
        for kernel in operation.kernels:  # A failed `require` passes it to the next one.
            with suppress(NoKernel):
                return kernel.lower(self, operation)
        raise NoKernel

    def source(self, operation: Operation) -> Tensor:
        return self.tensors[name_of(operation.node.inputs[0])]

    def new_tensor(self, shape: tuple[int, ...], coding: Coding | None) -> Tensor:
        size, block = math.prod(shape), self.isa.block
        require(size > 0 and size // shape[1] * (shape[1] + block) <= _MOST_ELEMENTS)
        height, width = shape[2:] or (1, 1)
        pixel = padded(shape[1], block) * (1 if coding else 4)
        return Tensor(Buffer((shape[0], height, width, shape[1]), pixel, coding), shape)

    def tensor_like(self, source: Tensor, coding: Coding) -> Tensor:
        size = source.buffer.size
        return Tensor(Buffer(size, padded(size[3], self.isa.block), coding), source.shape)

    def add(
        self, kernel: Kernel, operation: Operation, source: Tensor, target: Tensor, **numbers: Any
    ) -> Step:
        numbers.setdefault("channels", source.buffer.size[3])
        step = Step(name_of(operation.node), kernel, {"source": source, "target": target}, numbers)
        self.steps.append(step)
        self.makers[name_of(operation.output)] = step
        return step
