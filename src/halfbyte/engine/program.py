"""Run a table of steps on any number of threads, with no Python in between."""

import ctypes
import sys
from typing import Any

import numpy as np
from llvmlite import binding
from numba.core import types
from numba.extending import intrinsic

from halfbyte.engine.kernels import KERNELS
from halfbyte.engine.linking import helper
from halfbyte.engine.steps import Task
from halfbyte.engine.vectors import I64, count_up, counted

LINE_WORDS = 16  # Each counter has cache lines of its own.
_SPINS = 100_000

if sys.platform == "win32":
    _system_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _system_yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("halfbyte_yield", ctypes.cast(_system_yield, ctypes.c_void_p).value)
_yield = types.ExternalFunction("halfbyte_yield", types.int32())


@intrinsic
def _dispatch(_: Any, kind: Any, isa: Any, step: Any, task: Any) -> Any:
    """Call the loop of `KERNELS[kind]`."""
    loops = {index: kernel.loop for index, kernel in enumerate(KERNELS) if kernel.loop}
    signature = types.void(isa, step, task)
    compiled = {index: loop.get_compile_result(signature) for index, loop in loops.items()}

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        for index, loop in compiled.items():
            context.add_linking_libs([loop.library])
            with builder.if_then(builder.icmp_signed("==", values[0], I64(index))):
                context.call_internal(builder, loop.fndesc, loop.signature, values[1:])
        return context.get_dummy_value()

    return types.void(kind, isa, step, task), generate


@helper
def _task(step: Any, number: int, scratch: int) -> Task:
    chunks = step.tasks // step.parts
    first, part = number % chunks * step.chunk, number // chunks
    start, stop = step.blocks * part // step.parts, step.blocks * (part + 1) // step.parts
    return Task(first, min(first + step.chunk, step.items), start, stop, scratch)


def work(isa: Any, steps: np.ndarray, counters: np.ndarray, thread: int, scratch: int) -> None:
    """Claim and do tasks until the last step is done.

    `counters` starts as zeros of [steps, threads + 1, LINE_WORDS]. Each thread has a share of every
    step, so that its data stay in its cache, and then helps with the others' shares. So any one
    can finish alone. One that comes late finds nothing to claim, and touches no tensor.
    """
    threads, line = counters.shape[1] - 1, 8 * LINE_WORDS
    for index in range(len(steps)):
        step, tasks, finished = steps[index], steps[index].tasks, 0
        done = np.int64(counters.ctypes.data) + index * (threads + 1) * line
        for turn in range(threads):
            share = (thread + turn) % threads
            first, claimed = tasks * share // threads, done + (share + 1) * line
            size = tasks * (share + 1) // threads - first
            while counted(claimed) < size:
                task = count_up(claimed, 1)
                if task < size:
                    _dispatch(step.kind, isa, step, _task(step, first + task, scratch))
                    finished += 1
        count_up(done, finished)
        spins = 0
        while counted(done) < tasks:
            spins += 1
            if spins > _SPINS:
                _yield()
