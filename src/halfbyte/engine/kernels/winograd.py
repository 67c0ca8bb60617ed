"""Winograd F(2×2, 3×3): 4·y = Aᵀ·(Σ U ⊙ (Bᵀ·d·B + offset))·A − correction, exactly.

Each of the 16 entries of U = G·g·Gᵀ is a 1×1 layer, with a panel for each block of outputs. A task
takes tiles of 2×2 outputs, and keeps a plane for each entry in its scratch memory:

    weights   block 0: U₀₀ │ U₀₁ │ … │ U₃₃ ║ block 1: U₀₀ │ …
    scratch   lists and sums (see `_ending`) │ 16 planes of products │ 16 planes of Bᵀ·d·B
"""

import math
from typing import Any

import numpy as np

from halfbyte.engine.examples import Example
from halfbyte.engine.isa import InstructionSet
from halfbyte.engine.kernels._ending import (
    LISTED_ROWS,
    MOST_ROWS,
    SOURCES,
    SUMS,
    finish,
    list_output,
)
from halfbyte.engine.kernels._layers import Layer, LayerKernel, following, pad_sources, share_out
from halfbyte.engine.kernels._multiplier import multiply
from halfbyte.engine.kernels._panels import Weights, as_panels
from halfbyte.engine.linking import helper, routine
from halfbyte.engine.lowering import Division, Step
from halfbyte.engine.steps import Task, fields, place
from halfbyte.engine.tensors import padded
from halfbyte.engine.vectors import load, splat, store
from halfbyte.format.winograd import suits_winograd

_LEAST_INPUTS = 16  # With fewer, the transforms cost more than they save.
_TRANSFORMED_BYTES = 256 << 10  # Half of a small L2 cache.
_MOST_TILES = MOST_ROWS // 4
_PLANE_ROWS = _MOST_TILES + 1  # An odd number, so that the 16 planes miss each other in cache.
# Aᵀ, with the halves of the usual G moved into it and the result times 4.
_FOLD = np.array([[2, 1, 1, 0], [0, 1, -1, -2]])


@helper
def _spread_line(isa: Any, address: int, pixel: int) -> Any:
    """Return d·B for one line of a tile, with Bᵀ = [1 0 −1 0; 0 1 1 0; 0 −1 1 0; 0 1 0 −1]."""
    a, b = load(isa, address, np.uint8), load(isa, address + pixel, np.uint8)
    c, d = load(isa, address + 2 * pixel, np.uint8), load(isa, address + 3 * pixel, np.uint8)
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
    """Return m·A."""
    return a + a + b + c, b - c - d - d


@helper
def _fold_line(isa: Any, at: int) -> Any:
    plane = _PLANE_ROWS * 4 * isa.block
    a, b = load(isa, at, np.int32), load(isa, at + plane, np.int32)
    return _fold(a, b, load(isa, at + 2 * plane, np.int32), load(isa, at + 3 * plane, np.int32))


@routine
def _loop(isa: Any, step: Any, task: Task) -> None:
    source, height, width = step.source, (step.target.height + 1) // 2, (step.target.width + 1) // 2
    image, y, x = task.first // width // height, task.first // width % height, task.first % width
    pixel, pitch, scratch, count = source.pixel, source.row, task.scratch, task.stop - task.first
    size = 4 * isa.block
    products, product_plane = scratch + SUMS + LISTED_ROWS * size, _PLANE_ROWS * size
    plane = count * pixel | 64  # An odd number of cache lines, so that planes miss each other.
    # Bytes wrap around. Differences lie within ±2·top, and the one plain sum needs no offset.
    offset = splat(isa, np.uint8(2 * (source.coding.most + source.coding.zero)))
    for tile in range(count):
        corner = place(source, image, 2 * y - step.top, 2 * x - step.left)
        out = products + 16 * product_plane + tile * pixel
        store(scratch + SOURCES + 8 * tile, out)
        for channel in range(0, pixel, isa.block):
            at, to = corner + channel, out + channel
            a, b = _spread_line(isa, at, pixel), _spread_line(isa, at + pitch, pixel)
            c = _spread_line(isa, at + 2 * pitch, pixel)
            d = _spread_line(isa, at + 3 * pitch, pixel)
            _spread_column(to, plane, (a[0], b[0], c[0], d[0]), offset, offset)
            _spread_column(to + plane, plane, (a[1], b[1], c[1], d[1]), offset, offset - offset)
            _spread_column(to + 2 * plane, plane, (a[2], b[2], c[2], d[2]), offset, offset)
            _spread_column(to + 3 * plane, plane, (a[3], b[3], c[3], d[3]), offset, offset)
        for k in range(4):
            # Past an odd edge the place is that of a later output, which is written over it.
            inner_y = min(2 * y + 1 - k // 2, step.target.height - 1)
            inner_x = min(2 * x + 1 - k % 2, step.target.width - 1)
            list_output(step, scratch, 4 * tile + k, image, inner_y, inner_x)
        image, y, x = following(image, y, x, height, width)
    pad_sources(scratch, count)
    two, line = splat(isa, np.int32(2)), 4 * product_plane
    for block in range(task.first_block, task.stop_block):
        for k in range(16):
            sums = products + k * product_plane
            multiply(isa, step, 16 * block + k, scratch + SOURCES, count, k * plane, sums)
        fix = step.corrections + 4 * block * size
        for tile in range(count):
            at, out = products + tile * size, scratch + SUMS + 4 * tile * size
            e, f = _fold_line(isa, at), _fold_line(isa, at + line)
            g, h = _fold_line(isa, at + 2 * line), _fold_line(isa, at + 3 * line)
            left, right = _fold(e[0], f[0], g[0], h[0]), _fold(e[1], f[1], g[1], h[1])
            store(out, right[1] - load(isa, fix, np.int32) >> two)
            store(out + size, left[1] - load(isa, fix + size, np.int32) >> two)
            store(out + 2 * size, right[0] - load(isa, fix + 2 * size, np.int32) >> two)
            store(out + 3 * size, left[0] - load(isa, fix + 3 * size, np.int32) >> two)
        finish(isa, step, scratch, 4 * count, block)


class Winograd(LayerKernel):
    name, loop, tile, product_share = "Winograd", staticmethod(_loop), 2, 16 / 36
    fields = LayerKernel.fields + fields("i8", "corrections")

    def suits(self, layer: Layer) -> bool:
        (_, inputs, *window), bits = layer.codes.shape, layer.top_code.bit_length()
        pays = inputs >= _LEAST_INPUTS and min(layer.sides) > 1
        return pays and suits_winograd(layer.node, window, bits)

    def lay_out(self, layer: Layer) -> Weights | None:
        """G = [1 0 0; 1 1 1; 1 −1 1; 0 0 1]. Decline unless U fits int8, and 4·y int32."""
        (outputs, inputs), top, block = layer.codes.shape[:2], layer.top_code, layer.isa.block
        u = np.zeros((3, 3, padded(outputs, block), padded(inputs, 4)), np.int16)
        u[..., :outputs, :inputs] = layer.codes.transpose(2, 3, 0, 1)
        for _ in range(2):
            u = np.stack([u[0], u[0] + u[1] + u[2], u[0] - u[1] + u[2], u[2]], 1)
        if u.min() < -128 or u.max() > 127 or 4 * 9 * 128 * top * inputs >= 2**31:
            return None
        words = u.astype(np.int8, order="C").view(np.int32).reshape(16, -1, block, u.shape[3] // 4)
        steps = words.transpose(1, 0, 3, 2).reshape(-1, words.shape[3], block)
        places = np.arange(words.shape[3])[:, None] * [0, 4]
        arrays, excess = as_panels(layer.isa, steps, places, 4 * top, False)
        offsets = np.full((4, 4, 1), 2 * top)
        offsets[1, 1] = 0
        added = offsets * u.sum(3, dtype=np.int32)
        added += excess.reshape(-1, 16, block).transpose(1, 0, 2).reshape(added.shape)
        shifts = np.einsum("ai,ijo,bj->abo", _FOLD, added, _FOLD)
        # The loop writes a tile's outputs from the last to the first.
        corrections = shifts.reshape(4, -1, block)[::-1].transpose(1, 0, 2)
        return Weights(arrays | {"corrections": corrections.astype(np.int32, order="C")}, 0)

    def divide(self, step: Step, isa: InstructionSet, threads: int) -> Division:
        images, height, width, _ = step.tensors["target"].buffer.size
        tiles = images * math.ceil(height / 2) * math.ceil(width / 2)
        pixel = step.tensors["source"].buffer.pixel
        most = min(_MOST_TILES, _TRANSFORMED_BYTES // 16 // pixel)
        division = share_out(step, isa, threads, tiles, most, threads)
        planes = 16 * (_PLANE_ROWS * 4 * isa.block + division.chunk * pixel + 64)
        return division._replace(scratch_bytes=division.scratch_bytes + planes)

    def example(self, example: Example) -> None:
        """Panels of one run and of several, and odd edges."""
        count, shape = example.count, (example.channels, _LEAST_INPUTS + example.channels, 3, 3)
        tiled = example.input(1, shape[1], 4, 2 * count, bits=6)
        example.layer(tiled, example.weights(*shape, reach=1))
        example.layer(tiled, example.weights(*shape, reach=14, gaps=True))
        uneven = example.input(2, shape[1], 5, count + 1, bits=6)
        example.layer(uneven, example.weights(*shape, reach=8))
