"""What the stored bits of a trellis-coded weight mean. The encoder and the file both ask.

A layer has a table of levels, as [8 subsets, 32 slots]. One bit of each weight joins a *path*,
which runs through all output channels for the first input, then for the second, and so on. The
path's last nine bits name the weight's subset, and its other bits pick one of its width's slots.
"""

from dataclasses import dataclass

import numpy as np

WIDTHS = range(2, 7)
SUBSETS, SLOTS, STATES = 8, 32, 256
LEAST_CHANNELS = 16  # Each input's stretch of the path must outlast a state's eight bits.
# The subset is the sum of these modulo 8, for each set bit among the last nine, the newest first.
TAPS = (4, 2, 3, 7, 3, 6, 7, 7, 4)


def slots_of(width: int) -> range:
    """Return the slots of a width. The widest takes all, so it shares a layer with no other."""
    count = 2 ** (width - 1)
    return range(count % SLOTS, count % SLOTS + count)


def along_path(array: np.ndarray) -> np.ndarray:
    """Return the entries of an array shaped like a layer's codes, in the order of its path."""
    return np.moveaxis(array, 0, -1).ravel()


def subsets_along(path: np.ndarray) -> np.ndarray:
    """Return the subset at each bit of the last axis. Before a path, all bits are zero."""
    subsets = np.zeros_like(path)
    for age, tap in enumerate(TAPS):
        subsets[..., age:] += path[..., : max(path.shape[-1] - age, 0)] * path.dtype.type(tap)
    return subsets % SUBSETS


@dataclass(frozen=True)
class Trellis:
    """`symbols` is shaped like the codes, and holds slot + 32 × path bit as uint8.

    A layer's path ends in eight zeros, so that the next layer's can follow it.
    """

    levels: np.ndarray
    symbols: np.ndarray

    @property
    def slots(self) -> np.ndarray:
        return self.symbols % SLOTS

    @property
    def path(self) -> np.ndarray:
        return along_path(self.symbols // SLOTS)

    def symbol_limits(self, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and greatest symbol that each weight can have on the same path."""
        ends = np.array([(own[0], own[-1]) for own in map(slots_of, bits.tolist())], np.uint8)
        first, last = ends.T.reshape(2, -1, *[1] * (self.symbols.ndim - 1))
        return self.symbols - self.slots + first, self.symbols - self.slots + last

    def codes(self) -> np.ndarray:
        subsets = subsets_along(self.path).reshape(*self.symbols.shape[1:], -1)
        return self.levels.take(np.moveaxis(subsets, -1, 0) * SLOTS + self.slots)
