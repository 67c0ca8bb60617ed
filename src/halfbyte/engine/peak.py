"""Measure the multiplier at its best: one long run, on data in the first cache."""

import time
from typing import Any

import numpy as np

from halfbyte._support.jit import kernel
from halfbyte.engine.isa import InstructionSet
from halfbyte.engine.kernels import STEP
from halfbyte.engine.kernels._multiplier import multiply
from halfbyte.engine.kernels._panels import as_panels
from halfbyte.engine.tensors import aligned

_INPUTS = 512


def peak_products(isa: InstructionSet, repeats: int = 2000) -> float:
    """Return the products a second that one thread reaches."""
    ones = np.ones((1, _INPUTS // 4, 4 * isa.block), np.int8).view(np.int32)
    weights = as_panels(isa, ones, np.arange(_INPUTS // 4)[:, None] * [0, 4], 1, False)
    table, rows, seconds = np.zeros(1, STEP), 2 * isa.rows, []
    for name, array in weights.arrays.items():
        table[name] = array.ctypes.data
    codes, sums = aligned(rows * _INPUTS), aligned(rows * 4 * isa.block)
    starts = codes.ctypes.data + _INPUTS * np.arange(rows)
    for _ in range(10):
        started = time.perf_counter()
        kernel(_repeat, isa.name)(isa, table, starts.ctypes.data, rows, sums.ctypes.data, repeats)
        seconds.append(time.perf_counter() - started)
    return repeats * rows * isa.block * _INPUTS / min(seconds)


def _repeat(isa: Any, table: np.ndarray, starts: int, rows: int, sums: int, repeats: int) -> None:
    for _ in range(repeats):
        multiply(isa, table[0], np.int64(0), starts, rows, np.int64(0), sums)
