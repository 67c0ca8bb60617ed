"""What a model should answer for one sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.spill import MemoryBudget, SpillBuffer

IGNORED = -1  # In a mask: padding, and pixels that the labels leave open.


@dataclass(frozen=True)
class Boxes:
    """`corners` has rows of left, top, right and bottom, in pixels.

    Detections have `scores`. Labels may mark a box as a `crowd`, inside which nothing counts.
    """

    corners: np.ndarray
    classes: np.ndarray
    scores: np.ndarray | None = None
    crowd: np.ndarray | None = None


@dataclass(frozen=True)
class Target:
    """Boxes or an array, in the frame of the model's input. `source` is what an error names."""

    value: Boxes | np.ndarray
    source: str


class TargetBuffer:
    """The targets of samples by their index. Arrays go to disk beyond the budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._arrays = SpillBuffer(budget)
        self._items: dict[int, tuple[Boxes | int, str]] = {}

    def __setitem__(self, index: int, target: Target) -> None:
        if isinstance(target.value, Boxes):
            self._items[index] = target.value, target.source
        else:
            self._items[index] = len(self._arrays), target.source
            self._arrays.append(target.value)

    def __getitem__(self, index: int) -> Target:
        value, source = self._items[index]
        return Target(self._arrays[value] if isinstance(value, int) else value, source)

    def select(self, indices: Iterable[int]) -> Sequence[Target] | None:
        chosen = list(indices)
        known = [index in self._items for index in chosen]
        if any(known) and not all(known):
            raise HalfbyteError("only some samples have labels; label all of them or none")
        return _Selection(self, chosen) if any(known) else None

    def contents(self) -> Iterator[np.ndarray | str]:
        for index in self._items:
            value = self[index].value
            for array in astuple(value) if isinstance(value, Boxes) else [value]:
                if array is not None:
                    yield from (repr((index, array.shape, array.dtype)), array.ravel())


@dataclass(frozen=True)
class _Selection(Sequence[Target]):
    """Each target is read when it is asked for."""

    buffer: TargetBuffer
    indices: list[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return _Selection(self.buffer, self.indices[place])
        return self.buffer[self.indices[place]]
