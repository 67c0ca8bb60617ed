"""Kernels without weights. Each computes one line of one image."""

from typing import Any

import numpy as np

from halfbyte.engine.coding import centred, limits, place, to_codes
from halfbyte.engine.linking import routine
from halfbyte.engine.steps import MAXIMUM, SUM_BYTES, SUMS
from halfbyte.engine.target import BLOCK
from halfbyte.engine.vectors import as_float, load, maximum, narrow, peek, splat, store, widen


@routine
def pool(step: Any, image: int, y: int) -> None:
    """Take the maximum or the mean of each window. Padding is never read."""
    source, target, bounds = step.source, step.target, limits(step.target.coding)
    pixel, pitch, stop, largest = (
        source.pixel,
        source.row,
        step.blocks * BLOCK,
        step.kind == MAXIMUM,
    )
    top = y * step.stride_y - step.top
    bottom = min(top + step.kernel_y, source.height + step.bottom)
    lines = min(bottom, source.height) - max(top, 0)
    for x in range(target.width):
        left = x * step.stride_x - step.left
        right = min(left + step.kernel_x, source.width + step.right)
        columns = min(right, source.width) - max(left, 0)
        corner, out = place(source, image, max(top, 0), max(left, 0)), place(target, image, y, x)
        for channel in range(0, stop, BLOCK):
            if largest:
                best = splat(np.uint8(0))
                for i in range(lines):
                    for j in range(columns):
                        best = maximum(
                            best, load(corner + i * pitch + j * pixel + channel, np.uint8)
                        )
                store(out + channel, best)
            else:
                total = splat(np.int32(-lines * columns * source.coding.zero))
                for i in range(lines):
                    for j in range(columns):
                        total = total + widen(
                            load(corner + i * pitch + j * pixel + channel, np.uint8), np.int32
                        )
                size = (bottom - top) * (right - left) if step.counts_padding else lines * columns
                mean = as_float(total) * splat(step.gain / np.float32(size))
                store(out + channel, narrow(to_codes(mean, bounds)))


@routine
def arithmetic(step: Any, image: int, y: int) -> None:
    """result = a·(gain + product_gain·b) + other_gain·b + shift. Strides of 0 broadcast b."""
    source, other, target, stop = step.source, step.other, step.target, step.blocks * BLOCK
    gain, product_gain, bounds = splat(step.gain), splat(step.product_gain), limits(target.coding)
    other_gain, shift = splat(step.other_gain), splat(step.shift)
    for x in range(target.width):
        first, second = place(source, image, y, x), place(other, image, y, x)
        out = place(target, image, y, x)
        for channel in range(0, stop, BLOCK):
            a = centred(load(first + channel, np.uint8), source.coding)
            b = centred(load(second + channel, np.uint8), other.coding)
            result = a * (gain + product_gain * b) + other_gain * b + shift
            store(out + channel, narrow(to_codes(result, bounds)))


@routine
def look_up(step: Any, image: int, y: int) -> None:
    """Replace each code by its entry in the table of 256 at `weights`."""
    table, channels = step.weights, step.channels
    for x in range(step.target.width):
        at, out = place(step.source, image, y, x), place(step.target, image, y, x)
        for channel in range(channels):
            code = np.int64(peek(at + channel, np.uint8))
            store(out + channel, peek(table + code, np.uint8))


@routine
def quantize(step: Any, image: int, y: int, scratch: int) -> None:
    """Turn float32 planes into codes, four channels at a time. `source.pixel` is a plane's size."""
    source, target, bounds = step.source, step.target, limits(step.target.coding)
    line, scale = source.address + image * source.image + y * source.row, splat(step.gain)
    spare = scratch + SUMS
    for x in range(0, target.width, BLOCK):
        count, out = min(BLOCK, target.width - x), place(target, image, y, x)
        for group in range(0, step.channels, 4):
            word = splat(np.int32(0))
            for k in range(min(4, step.channels - group)):
                at = line + (group + k) * source.pixel + 4 * x
                if count < BLOCK:  # A whole vector might reach past the caller's array.
                    for i in range(count):
                        store(spare + 4 * i, peek(at + 4 * i, np.int32))
                    at = spare
                word = word + (
                    to_codes(load(at, np.float32) / scale, bounds) << splat(np.int32(8 * k))
                )
            if count == BLOCK and target.pixel == 4:
                store(out, word)
            else:
                store(spare + SUM_BYTES, word)
                for i in range(count):
                    store(out + i * target.pixel + group, peek(spare + SUM_BYTES + 4 * i, np.int32))
