"""Compile scalar loops with Numba, and spread them over threads."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numba


@cache
def _kernel_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    compiled = (
        text
        for text in sources
        if b"@kernel" in text or b"halfbyte.engine" in text or b"numba" in text
    )
    return hashlib.sha256(b"".join(compiled)).hexdigest()[:8]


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
