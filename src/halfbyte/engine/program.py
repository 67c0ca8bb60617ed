"""Run a table of steps on any number of threads, with no Python in between."""

import ctypes
import sys
from typing import Any

import numpy as np
from llvmlite import binding
from numba.core import types

from halfbyte._support.jit import kernel
from halfbyte.engine.convolution import convolve, winograd
from halfbyte.engine.linking import helper
from halfbyte.engine.pointwise import arithmetic, look_up, pool, quantize
from halfbyte.engine.steps import ARITHMETIC, AVERAGE, TABLE, WINOGRAD
from halfbyte.engine.vectors import count_up, counted

LINE_WORDS = 16  # Each counter has cache lines of its own.
_SPINS = 100_000

if sys.platform == "win32":
    _system_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _system_yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("halfbyte_yield", ctypes.cast(_system_yield, ctypes.c_void_p).value)
_yield = types.ExternalFunction("halfbyte_yield", types.int32())


@helper
def _do(step: Any, task: int, scratch: int) -> None:
    chunks = step.tasks // step.parts
    first, part = task % chunks * step.chunk, task // chunks
    count = min(step.chunk, step.items - first)
    start, stop = step.blocks * part // step.parts, step.blocks * (part + 1) // step.parts
    if step.kind < WINOGRAD:
        convolve(step, first, count, start, stop, scratch)
    elif step.kind == WINOGRAD:
        winograd(step, first, count, start, stop, scratch)
    else:
        for line in range(first, first + count):
            image, y = line // step.target.height, line % step.target.height
            if step.kind <= AVERAGE:
                pool(step, image, y)
            elif step.kind == ARITHMETIC:
                arithmetic(step, image, y)
            elif step.kind == TABLE:
                look_up(step, image, y)
            else:
                quantize(step, image, y, scratch)


@kernel
def work(steps: np.ndarray, counters: np.ndarray, thread: int, scratch: int) -> None:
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
                    _do(step, first + task, scratch)
                    finished += 1
        count_up(done, finished)
        spins = 0
        while counted(done) < tasks:
            spins += 1
            if spins > _SPINS:
                _yield()
