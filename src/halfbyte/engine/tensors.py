"""Activations as kernels hold them: channels last, inside a border that holds the zero point.

z z z z z     Each position is `pixel` bytes: its channels, filled up to whole blocks.
z a b c z     The border is as wide as the widest padding that a reader of the tensor needs.
z z z z z
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from halfbyte.format.records import ActivationGrid


class NoKernel(Exception):
    """These shapes or values are outside what the kernels are proved safe and exact for."""


def require(condition: object) -> None:
    if not condition:
        raise NoKernel


def padded(count: int, block: int) -> int:
    return -(-count // block) * block


def by_block(values: np.ndarray, block: int) -> np.ndarray:
    """Pad the first axis with zeros to whole blocks."""
    result = np.zeros((padded(len(values), block), *values.shape[1:]), values.dtype)
    result[: len(values)] = values
    return result


def aligned(size: int) -> np.ndarray:
    """Return `size` zero bytes that start on a cache line."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


@dataclass(frozen=True)
class Coding:
    """value = scale · (code − zero), for codes from `low` to `high`."""

    scale: np.float32
    zero: int
    low: int
    high: int

    @classmethod
    def of(cls, grid: ActivationGrid, bounds: Sequence[float] = (-math.inf, math.inf)) -> "Coding":
        scale, zero = np.float32(grid.scale), int(grid.zero_point)
        ends = np.rint(np.array(bounds, np.float32) / scale) + zero
        require(ends[0] <= ends[1])
        low, high = ends.clip(0, int(grid.top_code)).astype(int).tolist()
        require(low <= zero <= high)  # Borders hold the zero point.
        return cls(scale, zero, low, high)

    @property
    def record(self) -> tuple[int, int, int]:
        return self.zero, self.low - self.zero, self.high - self.zero

    def values(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray((codes.astype(np.float32) - np.float32(self.zero)) * self.scale)

    def codes(self, values: np.ndarray) -> np.ndarray:
        return (np.rint(values / self.scale) + self.zero).clip(self.low, self.high).astype(np.uint8)


@dataclass(eq=False)
class Buffer:
    """`size` is images, height, width and channels; `border` is top, left, bottom and right.

    With no `coding` it holds float32.
    """

    size: tuple[int, int, int, int]
    pixel: int
    coding: Coding | None
    border: np.ndarray = field(default_factory=lambda: np.zeros(4, int))
    memory: np.ndarray | None = None

    @property
    def extent(self) -> tuple[int, int, int, int]:
        images, height, width, _ = self.size
        top, left, bottom, right = self.border.tolist()
        return images, top + height + bottom, left + width + right, self.pixel

    @property
    def inside(self) -> np.ndarray:
        assert self.memory is not None
        (top, left), (_, height, width, channels) = self.border[:2], self.size
        memory = self.memory if self.coding else self.memory.view(np.float32)
        return memory[:, top : top + height, left : left + width, :channels]


@dataclass(frozen=True)
class Tensor:
    """A buffer under the `shape` that ONNX sees, or its channels from `channel` on."""

    buffer: Buffer
    shape: tuple[int, ...]
    channel: int = 0

    @property
    def coding(self) -> Coding:
        require(self.buffer.coding)
        assert self.buffer.coding
        return self.buffer.coding

    @property
    def is_map(self) -> bool:
        images, height, width, channels = self.buffer.size
        return self.shape == (images, channels, height, width)

    def lies_like(self, other: "Tensor") -> bool:
        return self.shape == other.shape and self.buffer.size == other.buffer.size

    def record(self) -> tuple[object, ...]:
        """Return the fields of `steps.TENSOR`."""
        inside, coding = self.buffer.inside, self.buffer.coding
        assert self.buffer.memory is not None
        address = inside.ctypes.data + self.channel
        strides = self.buffer.memory.strides[:3]
        return address, *strides, *self.buffer.size[1:3], coding.record if coding else (0, 0, 0)
