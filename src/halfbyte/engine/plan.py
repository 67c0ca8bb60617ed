"""Give lowered steps their memory and their tasks. A plan serves one call at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from halfbyte.engine import steps
from halfbyte.engine.lowering import Lowering, Step
from halfbyte.engine.program import LINE_WORDS, work
from halfbyte.engine.target import BLOCK, TARGET
from halfbyte.engine.tensors import Buffer
from halfbyte.engine.weights import aligned

_DIRECT_ROWS = 96
_TRANSFORMED_BYTES = 256 << 10  # Half of a small L2 cache.
_LEAST_TASK_BYTES = 16 << 10
_PRODUCTS_PER_THREAD = 1 << 22  # Less is done before another thread has woken.


class Plan:
    def __init__(
        self, lowered: Lowering, inputs: Sequence[str], outputs: Sequence[str], threads: int
    ) -> None:
        self.steps = lowered.steps
        self._inputs = {name: lowered.tensors[name] for name in inputs if name in lowered.tensors}
        self._outputs = {name: lowered.tensors[name] for name in outputs}
        self._allocate()
        products = sum(step.products for step in self.steps)
        threads = max(1, min(threads, products // _PRODUCTS_PER_THREAD))
        self._table = np.zeros(len(self.steps), steps.STEP)
        for record, step in zip(self._table, self.steps, strict=True):
            _fill(record, step, threads)
        tiles = self._table[self._table["kind"] == steps.WINOGRAD]
        planes = tiles["chunk"] * tiles["source"]["pixel"] + 64
        size = steps.TRANSFORMED + 16 * int(planes.max(initial=0))
        self._scratch = [aligned(size) for _ in range(threads)]
        self._addresses = [scratch.ctypes.data for scratch in self._scratch]
        self._fed = [(k, step.feed) for k, step in enumerate(self.steps) if step.feed]
        self._sources = self._table["source"]["address"]

    def _allocate(self) -> None:
        """A dead buffer's memory goes to the next one with the same size and border."""
        last = {x.buffer: k for k, step in enumerate(self.steps) for x in step.tensors.values()}
        last |= {tensor.buffer: len(self.steps) for tensor in self._outputs.values()}
        free: dict[object, list[np.ndarray]] = defaultdict(list)

        def form(buffer: Buffer) -> object:
            zero = buffer.coding.zero if buffer.coding and buffer.border.any() else 0
            return buffer.extent, tuple(buffer.border), zero

        def provide(buffer: Buffer) -> None:
            if buffer.memory is None and free[form(buffer)]:
                buffer.memory = free[form(buffer)].pop()
            elif buffer.memory is None:
                buffer.memory = aligned(math.prod(buffer.extent)).reshape(buffer.extent)
                buffer.memory.fill(buffer.coding.zero if buffer.coding else 0)

        for tensor in self._inputs.values():
            provide(tensor.buffer)
        constants = {x for x in last if x.memory is not None}
        for index, step in enumerate(self.steps):
            buffers = dict.fromkeys(tensor.buffer for tensor in step.tensors.values())
            for buffer in buffers:
                provide(buffer)
            for buffer in buffers:
                if last[buffer] == index and buffer not in constants and buffer.memory is not None:
                    free[form(buffer)].append(buffer.memory)

    def run(self, values: Mapping[str, np.ndarray], pool: Executor | None) -> dict[str, np.ndarray]:
        """`values` must be contiguous, and have the shapes and types that were lowered."""
        for name, tensor in self._inputs.items():
            inside = tensor.buffer.inside.transpose(0, 3, 1, 2)
            inside[...] = values[name].reshape(inside.shape)
        for index, name in self._fed:
            self._sources[index] = values[name].ctypes.data
        self.run_steps(slice(None), pool)
        return {
            name: tensor.buffer.inside.transpose(0, 3, 1, 2).copy().reshape(tensor.shape)
            for name, tensor in self._outputs.items()
        }

    def run_steps(self, chosen: slice, pool: Executor | None) -> None:
        table = self._table[chosen]
        counters = np.zeros((len(table), len(self._addresses) + 1, LINE_WORDS), np.int64)
        try:
            for thread, scratch in enumerate(self._addresses):
                if thread and pool:
                    pool.submit(work, table, counters, thread, scratch)
        finally:  # Even after Ctrl-C, no thread may be left writing into this plan's memory.
            work(table, counters, 0, self._addresses[0])


def _fill(record: Any, step: Step, threads: int) -> None:
    record["kind"] = step.kind
    for name, number in step.numbers.items():
        record[name] = number
    for name, array in step.arrays.items():
        record[name] = array.ctypes.data
    for name, tensor in step.tensors.items():
        record[name] = tensor.record()
    images, height, width, channels = step.tensors["target"].buffer.size
    if other := step.tensors.get("other"):
        for axis, size in zip(("image", "row", "pixel"), other.buffer.size, strict=False):
            record["other"][axis] *= size > 1
    if step.feed:
        plane = 4 * height * width
        record["source"] = 0, channels * plane, 4 * width, plane, height, width, (0, 0, 0)
    record["blocks"] = blocks = -(-step.numbers["channels"] // BLOCK)
    parts, pixel = 1, step.tensors["source"].buffer.pixel
    if step.kind > steps.WINOGRAD:
        items = images * height
        chunk = -(-_LEAST_TASK_BYTES // (width * pixel))
    else:
        items, most = images * height * width, _DIRECT_ROWS
        if step.kind == steps.WINOGRAD:
            items = images * -(-height // 2) * -(-width // 2)
            most = min(steps.MOST_ROWS // 4, max(_TRANSFORMED_BYTES // 16 // pixel, 1))
        # Threads share whichever is larger: the weights, by blocks, or the positions.
        heavy = step.arrays["weights"].nbytes > images * height * width * (pixel + 2 * channels)
        if threads > 1 and heavy:
            parts = min(blocks, threads * (1 if step.kind == steps.WINOGRAD else 2))
        groups, most = -(-items // TARGET.rows), max(most // TARGET.rows, 1)
        shares = -(-threads // parts)
        chunks = -(-groups // (most * shares)) * shares
        chunk = TARGET.rows * -(-groups // chunks)
    record["items"], record["chunk"], record["parts"] = items, chunk, parts
    record["tasks"] = -(-items // chunk) * parts
