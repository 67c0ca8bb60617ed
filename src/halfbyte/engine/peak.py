"""Measure the multiplier at its best: one long run, on data in the first cache."""

import time

import numpy as np

from halfbyte._support.jit import kernel
from halfbyte.engine import steps, weights
from halfbyte.engine.products import ROWS, multiply
from halfbyte.engine.target import BLOCK

_INPUTS = 512


def peak_products(repeats: int = 2000) -> float:
    """Return the products a second that one thread reaches."""
    laid_out = weights.direct(
        np.ones((BLOCK, _INPUTS, 1, 1), np.int8), 1, (1, 1), _INPUTS, 1, False
    )
    table = np.zeros(1, steps.STEP)
    for name, array in laid_out.arrays.items():
        table[name] = array.ctypes.data
    rows = 2 * ROWS
    codes, sums = weights.aligned(rows * _INPUTS), weights.aligned(rows * steps.SUM_BYTES)
    starts = codes.ctypes.data + _INPUTS * np.arange(rows)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        _repeat(table, starts.ctypes.data, rows, sums.ctypes.data, repeats)
        seconds.append(time.perf_counter() - started)
    return repeats * rows * BLOCK * _INPUTS / min(seconds)


@kernel
def _repeat(table: np.ndarray, starts: int, rows: int, sums: int, repeats: int) -> None:
    for _ in range(repeats):
        multiply(table[0], np.int64(0), starts, rows, np.int64(0), sums)
