"""Compile scalar loops with Numba, and spread them over threads."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numba

# Every file whose functions or constants a kernel may have compiled in.
_COMPILED = ("jit.py", "grid.py", "methods/*.py", "engine/*.py")


@cache
def _kernel_digest() -> str:
    files = (path for pattern in _COMPILED for path in sorted(Path(__file__).parent.glob(pattern)))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:8]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, without the GIL, and cache it on disk."""
    # Numba names the cache after the function and misses edits to helpers in other files.
    function.__qualname__ += f"_{_kernel_digest()}"
    options = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
    return numba.njit(function, nogil=True, cache=True, **options)


def in_threads(function: Callable[..., None], count: int, threads: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` on slices that together cover range(count)."""
    edges = [count * part // threads for part in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda start, stop: function(start, stop, *arguments), edges, edges[1:]))
