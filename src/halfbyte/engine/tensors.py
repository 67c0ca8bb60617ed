"""Activations as kernels hold them: channels last, inside a border that holds the zero point."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from halfbyte.format.records import ActivationGrid


class NoKernel(Exception):
    """These shapes or values are outside what the kernels are proved safe and exact for."""


def require(condition: object) -> None:
    if not condition:
        raise NoKernel


@dataclass(frozen=True)
class Coding:
    """value = scale · (code − zero), for codes from `low` to `high`."""

    scale: np.float32
    zero: int
    low: int
    high: int

    @classmethod
    def of(
        cls, grid: ActivationGrid, bounds: tuple[float, float] = (-math.inf, math.inf)
    ) -> "Coding":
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

    def from_channel(self, channel: int) -> "Tensor":
        return replace(self, channel=channel)

    def record(self) -> tuple[object, ...]:
        """Return the fields of `steps.TENSOR`."""
        inside, coding = self.buffer.inside, self.buffer.coding
        assert self.buffer.memory is not None
        address = inside.ctypes.data + self.channel
        strides = self.buffer.memory.strides[:3]
        return address, *strides, *self.buffer.size[1:3], coding.record if coding else (0, 0, 0)
