"""Convolutions and dense layers: direct, depthwise and Winograd, with one fused ending."""

from typing import Any

import numpy as np

from halfbyte.engine.coding import limits, place, to_codes
from halfbyte.engine.linking import helper, routine
from halfbyte.engine.products import multiply, multiply_depthwise
from halfbyte.engine.steps import (
    COPIES,
    DEPTHWISE,
    OTHERS,
    PRODUCT_BYTES,
    PRODUCTS,
    SOURCES,
    SUM_BYTES,
    SUMS,
    TARGETS,
    TRANSFORMED,
)
from halfbyte.engine.target import BLOCK
from halfbyte.engine.vectors import as_float, load, narrow, peek, splat, store


@helper
def _list_output(step: Any, scratch: int, row: int, image: int, y: int, x: int) -> None:
    store(scratch + TARGETS + 8 * row, place(step.target, image, y, x))
    store(scratch + OTHERS + 8 * row, place(step.other, image, y, x))
    store(scratch + COPIES + 8 * row, place(step.copy, image, y, x))


@helper
def _pad_sources(scratch: int, count: int) -> None:
    for row in range(count, count + 8):
        store(scratch + SOURCES + 8 * row, peek(scratch + SOURCES, np.int64))


@helper
def _following(image: int, y: int, x: int, height: int, width: int) -> tuple[int, int, int]:
    if x + 1 < width:
        return image, y, x + 1
    return (image, y + 1, 0) if y + 1 < height else (image + 1, 0, 0)


@routine
def _finish(step: Any, scratch: int, count: int, block: int) -> None:
    """codes = clamp(round((sum + bias) · gain)), then the residual sum, then the narrower copy.

    Each stage rounds as the file says, so fusing them changes no integer.
    """
    channel, sums = block * BLOCK, scratch + SUMS
    bias, gains = (
        load(step.bias + 4 * channel, np.int32),
        load(step.gains + 4 * channel, np.float32),
    )
    inner, outer, second = limits(step.inner), limits(step.target.coding), limits(step.copy.coding)
    gain, other_gain, shift = splat(step.gain), splat(step.other_gain), splat(step.shift)
    adds, copies, copy_gain = step.other.address, step.copy.address, splat(step.copy_gain)
    floats = step.float_output
    for row in range(count):
        values = as_float(load(sums + row * SUM_BYTES, np.int32) + bias) * gains
        target = peek(scratch + TARGETS + 8 * row, np.int64)
        if floats:
            store(target + 4 * channel, values)
            continue
        codes = to_codes(values, inner)
        if adds:
            other = load(peek(scratch + OTHERS + 8 * row, np.int64) + channel, np.uint8)
            codes = to_codes(as_float(codes) * gain + as_float(other) * other_gain + shift, outer)
        store(target + channel, narrow(codes))
        if copies:
            codes = to_codes(as_float(codes - outer[0]) * copy_gain, second)
            store(peek(scratch + COPIES + 8 * row, np.int64) + channel, narrow(codes))


@routine
def convolve(step: Any, first: int, count: int, start: int, stop: int, scratch: int) -> None:
    """Compute `count` output positions from `first`, for channel blocks `start` to `stop`."""
    height, width = step.target.height, step.target.width
    image, y, x = first // width // height, first // width % height, first % width
    for row in range(count):
        corner = place(
            step.source, image, y * step.stride_y - step.top, x * step.stride_x - step.left
        )
        store(scratch + SOURCES + 8 * row, corner)
        _list_output(step, scratch, row, image, y, x)
        image, y, x = _following(image, y, x, height, width)
    _pad_sources(scratch, count)
    for block in range(start, stop):
        if step.kind == DEPTHWISE:
            multiply_depthwise(step, block, scratch + SOURCES, count, scratch + SUMS)
        else:
            multiply(step, block, scratch + SOURCES, count, np.int64(0), scratch + SUMS)
        _finish(step, scratch, count, block)


@helper
def _spread_line(address: int, pixel: int) -> Any:
    """Return d·B for one line of a tile, with Bᵀ = [1 0 −1 0; 0 1 1 0; 0 −1 1 0; 0 1 0 −1]."""
    a, b = load(address, np.uint8), load(address + pixel, np.uint8)
    c, d = load(address + 2 * pixel, np.uint8), load(address + 3 * pixel, np.uint8)
    return a - c, b + c, c - b, b - d


@helper
def _spread_column(out: int, plane: int, column: Any, offset: Any, second_offset: Any) -> None:
    a, b, c, d = column
    store(out, a - c + offset)
    store(out + 4 * plane, b + c + second_offset)
    store(out + 8 * plane, c - b + offset)
    store(out + 12 * plane, b - d + offset)


@helper
def _fold(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return m·A, with Aᵀ = [2 1 1 0; 0 1 −1 −2]."""
    return a + a + b + c, b - c - d - d


@helper
def _fold_line(at: int) -> Any:
    a, b = load(at, np.int32), load(at + PRODUCT_BYTES, np.int32)
    return _fold(
        a, b, load(at + 2 * PRODUCT_BYTES, np.int32), load(at + 3 * PRODUCT_BYTES, np.int32)
    )


@routine
def winograd(step: Any, first: int, count: int, start: int, stop: int, scratch: int) -> None:
    """Compute `count` 2×2 tiles: 4·y = Aᵀ·(Σ U ⊙ (Bᵀ·d·B + offset))·A − correction, exactly."""
    source, height, width = step.source, (step.target.height + 1) // 2, (step.target.width + 1) // 2
    image, y, x = first // width // height, first // width % height, first % width
    pixel, pitch = source.pixel, source.row
    plane = count * pixel | 64  # An odd number of cache lines, so that planes miss each other.
    # Bytes wrap around. Differences lie within ±2·top, and the one plain sum needs no offset.
    offset = splat(np.uint8(2 * (source.coding.most + source.coding.zero)))
    for tile in range(count):
        corner = place(source, image, 2 * y - step.top, 2 * x - step.left)
        out = scratch + TRANSFORMED + tile * pixel
        store(scratch + SOURCES + 8 * tile, out)
        for channel in range(0, pixel, BLOCK):
            at, to = corner + channel, out + channel
            a, b = _spread_line(at, pixel), _spread_line(at + pitch, pixel)
            c, d = _spread_line(at + 2 * pitch, pixel), _spread_line(at + 3 * pitch, pixel)
            _spread_column(to, plane, (a[0], b[0], c[0], d[0]), offset, offset)
            _spread_column(to + plane, plane, (a[1], b[1], c[1], d[1]), offset, offset - offset)
            _spread_column(to + 2 * plane, plane, (a[2], b[2], c[2], d[2]), offset, offset)
            _spread_column(to + 3 * plane, plane, (a[3], b[3], c[3], d[3]), offset, offset)
        for k in range(4):
            # Past an odd edge the place is that of a later output, which is written over it.
            inner_y, inner_x = 2 * y + 1 - k // 2, 2 * x + 1 - k % 2
            inner_y, inner_x = (
                min(inner_y, step.target.height - 1),
                min(inner_x, step.target.width - 1),
            )
            _list_output(step, scratch, 4 * tile + k, image, inner_y, inner_x)
        image, y, x = _following(image, y, x, height, width)
    _pad_sources(scratch, count)
    two = splat(np.int32(2))
    for block in range(start, stop):
        for k in range(16):
            products = scratch + PRODUCTS + k * PRODUCT_BYTES
            multiply(step, 16 * block + k, scratch + SOURCES, count, k * plane, products)
        fix = step.corrections + 4 * block * SUM_BYTES
        for tile in range(count):
            at, out = scratch + PRODUCTS + tile * SUM_BYTES, scratch + SUMS + 4 * tile * SUM_BYTES
            e, f = _fold_line(at), _fold_line(at + 4 * PRODUCT_BYTES)
            g, h = _fold_line(at + 8 * PRODUCT_BYTES), _fold_line(at + 12 * PRODUCT_BYTES)
            left, right = _fold(e[0], f[0], g[0], h[0]), _fold(e[1], f[1], g[1], h[1])
            store(out, right[1] - load(fix, np.int32) >> two)
            store(out + SUM_BYTES, left[1] - load(fix + SUM_BYTES, np.int32) >> two)
            store(out + 2 * SUM_BYTES, right[0] - load(fix + 2 * SUM_BYTES, np.int32) >> two)
            store(out + 3 * SUM_BYTES, left[0] - load(fix + 3 * SUM_BYTES, np.int32) >> two)
        _finish(step, scratch, 4 * count, block)
