"""Keep a long loop's freed memory from piling up.

glibc cannot reuse a freed tensor's place for another of the same size and alignment, once any small
object has settled beside it. A loop over batches can so grow by all of its temporaries.
"""

import ctypes
import mmap
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

_GROWTH = 384 << 20
_SIZES = Path("/proc/self/statm")

Item = TypeVar("Item")


def trimming(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items, and give free pages back whenever the process has grown far beyond what it
    needed for one of them."""
    if platform.libc_ver()[0] != "glibc" or not _SIZES.exists():
        yield from items
        return
    needed = None
    for item in items:
        yield item
        resident = int(_SIZES.read_text().split()[1]) * mmap.PAGESIZE
        if resident > (needed := needed or resident) + _GROWTH:
            ctypes.CDLL(None).malloc_trim(0)
            needed = None
