"""Compile scalar loops with Numba, and spread them over threads."""

import atexit
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import numba
from numba.core import config
from numba.core.caching import FunctionCache, NullCache
from numba.core.registry import cpu_target

# Every file whose functions or constants a kernel may have compiled in.
_COMPILED = (
    "_support/jit.py",
    "format/trellis.py",
    "format/winograd.py",
    "methods/**/*.py",
    "engine/**/*.py",
)


def compiled_for() -> tuple[str, str]:
    """Return LLVM's name for the processor that kernels are compiled for, and its features."""
    return cpu_target.target_context.codegen().magic_tuple()[1:]


@cache
def kernel_digest() -> str:
    """Return a digest of all that decides a kernel's machine code."""
    files = (
        path for pattern in _COMPILED for path in sorted(Path(__file__).parents[1].glob(pattern))
    )
    tools = sys.version, numba.__version__, llvmlite.__version__, config.OPT, config.DISABLE_JIT
    parts = repr((tools, compiled_for())).encode(), *map(Path.read_bytes, files)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


class _Cache(FunctionCache):
    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):  # On a full disk, the kernel is compiled again next time.
            super().save_overload(*arguments)


@cache
def _private_folder() -> str:
    """Numba's cache holds pickles, so a folder that another user could prepare will not do."""
    folder, owner = tempfile.mkdtemp(prefix="halfbyte-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked process inherits this call.
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _open_cache(function: Callable[..., Any]) -> Any:
    """Use Numba's usual folders, else one that lasts as long as this process, else none."""
    with suppress(RuntimeError):  # None of them can be written.
        return _Cache(function)
    usual = config.CACHE_DIR
    try:
        config.CACHE_DIR = _private_folder()
        return _Cache(function)
    except (RuntimeError, OSError):
        return NullCache()
    finally:
        config.CACHE_DIR = usual


@cache
def kernel(function: Callable[..., Any], variant: str = "") -> Any:
    """Compile `function` on first use, without the GIL, and cache it on disk.

    Each `variant` has cache files of its own. Numba numbers one function's files as it saves them,
    so two processes that compile it for different types at once could mix them up.
    """
    function = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    # Numba names the cache after the function and misses edits to helpers in other files.
    function.__qualname__ += re.sub(r"\W", "_", f"_{variant}_{kernel_digest()}")
    options = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
    compiled = numba.njit(function, nogil=True, **options)
    compiled._cache = _open_cache(function)
    return compiled


def cache_folder(compiled: Any) -> Path | None:
    return Path(path) if (path := compiled._cache.cache_path) else None


def environment_for(compiled: Any) -> dict[str, str]:
    """Return the variables with which another process compiles the same, into the same cache."""
    name, features = compiled_for()
    folder = cache_folder(compiled)
    # Under NUMBA_CACHE_DIR each package has a folder of its own. Only `__pycache__` lies elsewhere.
    root = str(folder.parent) if folder and folder.name != "__pycache__" else ""
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": root}


def in_threads(function: Callable[..., None], count: int, threads: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` on slices that together cover range(count)."""
    if threads == 1:
        return function(0, count, *arguments)
    edges = [count * part // threads for part in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda start, stop: function(start, stop, *arguments), edges, edges[1:]))
