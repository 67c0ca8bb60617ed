"""Lists of arrays that stay in memory within a shared budget and go to disk beyond it."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

from halfbyte._support.errors import HalfbyteError


@dataclass
class MemoryBudget:
    """Bytes of memory that buffers may still take."""

    free: int


class _Spilled(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    axes: np.ndarray


class SpillBuffer:
    """An append-only list of arrays. Dropping it returns its memory and its disk space."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self._items: list[np.ndarray | _Spilled] = []
        weakref.finalize(self, _refund, budget, self._items)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - nameless, so a kill leaves nothing
        weakref.finalize(self, file.close)
        return file

    def append(self, array: np.ndarray) -> None:
        if isinstance(array, list):  # An ONNX sequence, which is rare enough to stay in memory.
            self._items.append(array)
            return
        if array.nbytes <= self._budget.free or not array.nbytes:
            self._budget.free -= array.nbytes
            self._items.append(array)
            return
        # Write in memory order, so that a channels-last tensor comes back as one.
        order = np.argsort([-stride for stride in array.strides], kind="stable")
        stored = array.transpose(order)
        try:
            offset = self._file.seek(0, 2)
            self._file.write(stored.ravel().data)
            self._file.flush()
        except OSError as error:
            raise HalfbyteError(
                f"cannot keep working data in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a larger disk or use fewer --samples"
            ) from error
        self._items.append(_Spilled(offset, stored.shape, array.dtype, np.argsort(order)))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> np.ndarray:
        item = self._items[index]
        if not isinstance(item, _Spilled):
            return item
        array = np.empty(item.shape, item.dtype)
        with self._lock:
            self._file.seek(item.offset)
            self._file.readinto(array.reshape(-1).data)  # type: ignore[attr-defined]
        return array.transpose(item.axes)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))


class FeedBuffer:
    """An append-only list of arrays by name, on a buffer for each name."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self._buffers: dict[str, SpillBuffer] = {}

    def extend(self, items: Iterable[dict[str, np.ndarray]]) -> None:
        for feeds in items:
            for name, array in feeds.items():
                if name not in self._buffers:
                    self._buffers[name] = SpillBuffer(self.budget)
                self._buffers[name].append(array)

    def __len__(self) -> int:
        return min(map(len, self._buffers.values()), default=0)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {name: buffer[index] for name, buffer in self._buffers.items()}


def _refund(budget: MemoryBudget, items: list[np.ndarray | _Spilled]) -> None:
    budget.free += sum(item.nbytes for item in items if isinstance(item, np.ndarray))
