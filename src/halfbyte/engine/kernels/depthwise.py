"""A convolution in which each channel reads only its own input.

Each block's taps form runs whose sums span at most 65535, so that they add up in uint16. Every
cell below is a block of uint16, and `runs` has (input row, byte offset, taps left) for each tap.

    start │ tap 0 │ tap 1 │ tap 2 ║ start │ tap 3 │ …
"""

from typing import Any

import numpy as np

from halfbyte.engine.examples import Example
from halfbyte.engine.kernels._ending import SOURCES, SUMS, finish
from halfbyte.engine.kernels._layers import Layer, LayerKernel, list_windows
from halfbyte.engine.kernels._panels import RUN_BYTES, Weights, find_panel
from halfbyte.engine.linking import helper, routine
from halfbyte.engine.steps import Task
from halfbyte.engine.tensors import aligned, by_block
from halfbyte.engine.vectors import load, peek, splat, store, widen


@helper
def _tap(isa: Any, address: int, weights: Any) -> Any:
    return widen(load(isa, address, np.uint8), np.uint16) * weights


@routine
def _multiply(isa: Any, step: Any, block: int, table: int, count: int, sums: int) -> None:
    (panel, first, last, _), pitch, size = find_panel(step, block), step.source.row, 4 * isa.block
    for row in range(0, count, 4):
        p, q = peek(table + 8 * row, np.int64), peek(table + 8 * row + 8, np.int64)
        r, s = peek(table + 8 * row + 16, np.int64), peek(table + 8 * row + 24, np.int64)
        e = f = g = h = splat(isa, np.int32(0))
        tap, address = first, panel
        while tap < last:
            a = b = c = d = load(isa, address, np.uint16)
            stop, address = tap + RUN_BYTES * peek(tap + 8, np.int32), address + 2 * isa.block
            while True:
                at = block * isa.block + peek(tap, np.int32) * pitch + peek(tap + 4, np.int32)
                weights = load(isa, address, np.uint16)
                a, b = a + _tap(isa, p + at, weights), b + _tap(isa, q + at, weights)
                c, d = c + _tap(isa, r + at, weights), d + _tap(isa, s + at, weights)
                tap, address = tap + RUN_BYTES, address + 2 * isa.block
                if tap >= stop:
                    break
            e, f = e + widen(a, np.int32), f + widen(b, np.int32)
            g, h = g + widen(c, np.int32), h + widen(d, np.int32)
        out = sums + row * size
        store(out, e)
        store(out + size, f)
        store(out + 2 * size, g)
        store(out + 3 * size, h)


@routine
def _loop(isa: Any, step: Any, task: Task) -> None:
    count, scratch = list_windows(step, task), task.scratch
    for block in range(task.first_block, task.stop_block):
        _multiply(isa, step, block, scratch + SOURCES, count, scratch + SUMS)
        finish(isa, step, scratch, count, block)


class Depthwise(LayerKernel):
    name, loop = "depthwise", staticmethod(_loop)

    def suits(self, layer: Layer) -> bool:
        return len(layer.codes) == layer.groups > 1 and layer.codes.shape[1] == 1

    def lay_out(self, layer: Layer) -> Weights:
        codes, top, width, places = layer.codes, layer.top_code, layer.isa.block, layer.tap_places()
        taps = by_block(codes.reshape(len(codes), -1).astype(np.int16), width)
        vectors: list[np.ndarray] = []
        left: list[int] = []
        panels = []
        for block in taps.reshape(-1, width, len(places)):
            panels.append([2 * width * len(vectors), len(left), len(left) + len(places), 0])
            while block.size:
                length = int((top * np.abs(block).cumsum(1, np.int64).max(0) <= 65535).sum())
                run, block = block[:, :length], block[:, length:]
                vectors += [-top * run.clip(max=0).sum(1, np.int64), *run.T]
                left += range(length, 0, -1)
        data = aligned(2 * width * len(vectors))
        data.view(np.uint16)[:] = np.ravel(vectors).astype(np.uint16)
        runs = np.stack([*np.tile(places.T, len(panels)), left], 1).astype(np.int32)
        arrays = {"weights": data, "panels": np.array(panels, np.int64), "runs": runs}
        return Weights(arrays, -top * taps.clip(max=0).sum(1, np.int64)[: len(codes)])

    def example(self, example: Example) -> None:
        for reach in (8, 128):  # One run, and several.
            example.layer(example.image(), example.weights(example.channels, 1, 3, 3, reach=reach))
