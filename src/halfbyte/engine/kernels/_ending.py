"""The ending of every layer: its int32 sums become codes, in one pass with what may follow.

A task first lists its outputs, at most `MOST_ROWS`, in its scratch memory:

    SOURCES │ TARGETS │ OTHERS │ COPIES │ SUMS
    └─── an address for each row ───┘     a block of int32 for each row
"""

from typing import Any

import numpy as np

from halfbyte.engine.linking import helper, routine
from halfbyte.engine.steps import CODING, fields, limits, place, to_codes
from halfbyte.engine.vectors import as_float, load, narrow, peek, splat, store

MOST_ROWS = 192
LISTED_ROWS = MOST_ROWS + 8  # The multiplier completes its last group of rows.
SOURCES, TARGETS, OTHERS, COPIES, SUMS = (8 * LISTED_ROWS * index for index in range(5))
# `inner` is the coding of the layer's own result, before any sum.
ENDING_FIELDS = fields(CODING, "inner") + fields("i8", "bias gains float_output")
ENDING_FIELDS += fields("f4", "gain other_gain shift copy_gain")


@helper
def list_output(step: Any, scratch: int, row: int, image: int, y: int, x: int) -> None:
    store(scratch + TARGETS + 8 * row, place(step.target, image, y, x))
    store(scratch + OTHERS + 8 * row, place(step.other, image, y, x))
    store(scratch + COPIES + 8 * row, place(step.copy, image, y, x))


@routine
def finish(isa: Any, step: Any, scratch: int, count: int, block: int) -> None:
    """codes = clamp(round((sum + bias) · gain)), then the residual sum, then the narrower copy.

    Each stage rounds as the file says, so fusing them changes no integer.
    """
    channel, sums = block * isa.block, scratch + SUMS
    bias = load(isa, step.bias + 4 * channel, np.int32)
    gains = load(isa, step.gains + 4 * channel, np.float32)
    inner, outer = limits(isa, step.inner), limits(isa, step.target.coding)
    gain, other_gain = splat(isa, step.gain), splat(isa, step.other_gain)
    shift, copy_gain = splat(isa, step.shift), splat(isa, step.copy_gain)
    second = limits(isa, step.copy.coding)
    floats, adds, copies = step.float_output, step.other.address, step.copy.address
    for row in range(count):
        values = as_float(load(isa, sums + row * 4 * isa.block, np.int32) + bias) * gains
        target = peek(scratch + TARGETS + 8 * row, np.int64)
        if floats:
            store(target + 4 * channel, values)
            continue
        codes = to_codes(values, inner)
        if adds:
            other = load(isa, peek(scratch + OTHERS + 8 * row, np.int64) + channel, np.uint8)
            codes = to_codes(as_float(codes) * gain + as_float(other) * other_gain + shift, outer)
        store(target + channel, narrow(codes))
        if copies:
            codes = to_codes(as_float(codes - outer[0]) * copy_gain, second)
            store(peek(scratch + COPIES + 8 * row, np.int64) + channel, narrow(codes))
