"""Give lowered steps their memory and their tasks. A plan serves one call at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from halfbyte._support.jit import kernel
from halfbyte.engine.isa import InstructionSet
from halfbyte.engine.kernels import KINDS, STEP
from halfbyte.engine.lowering import Lowering, Step
from halfbyte.engine.program import LINE_WORDS, work
from halfbyte.engine.tensors import Buffer, aligned

_PRODUCTS_PER_THREAD = 1 << 22  # Less is done before another thread has woken.


class Plan:
    def __init__(self, lowered: Lowering, threads: int) -> None:
        inputs, outputs = lowered.segment.inputs, lowered.segment.outputs
        self.steps, self._isa = lowered.steps, lowered.isa
        self._inputs = {name: lowered.tensors[name] for name in inputs if name in lowered.tensors}
        self._outputs = {name: lowered.tensors[name] for name in outputs}
        self._allocate()
        products = sum(step.products for step in self.steps)
        threads = max(1, min(threads, products // _PRODUCTS_PER_THREAD))
        self._table = np.zeros(len(self.steps), STEP)
        pairs = zip(self._table, self.steps, strict=True)
        size = max((_fill(record, step, self._isa, threads) for record, step in pairs), default=0)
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
        table, compiled = self._table[chosen], kernel(work, self._isa.name)
        counters = np.zeros((len(table), len(self._addresses) + 1, LINE_WORDS), np.int64)
        try:
            for thread, scratch in enumerate(self._addresses):
                if thread and pool:
                    pool.submit(compiled, self._isa, table, counters, thread, scratch)
        finally:  # Even after Ctrl-C, no thread may be left writing into this plan's memory.
            compiled(self._isa, table, counters, 0, self._addresses[0])


def _fill(record: Any, step: Step, isa: InstructionSet, threads: int) -> int:
    """Write a step's record, and return the bytes of scratch memory that a task of it needs."""
    record["kind"] = KINDS[step.kernel.name]
    for name, tensor in step.tensors.items():
        record[name] = tensor.record()
    for name, number in step.numbers.items():
        record[name] = number
    for name, array in step.arrays.items():
        record[name] = array.ctypes.data
    if other := step.tensors.get("other"):  # It is broadcast along its axes of size 1.
        for axis, size in zip(("image", "row", "pixel"), other.buffer.size, strict=False):
            record["other"][axis] *= size > 1
    items, chunk, parts, scratch_bytes = step.kernel.divide(step, isa, threads)
    record["items"], record["chunk"], record["parts"] = items, chunk, parts
    record["tasks"] = math.ceil(items / chunk) * parts
    record["blocks"] = math.ceil(step.numbers["channels"] / isa.block)
    return scratch_bytes
