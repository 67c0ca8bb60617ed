"""Time the steps of a segment one by one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from halfbyte.engine import steps
from halfbyte.engine.runners import KernelRunner, RuntimeRunner
from halfbyte.runtime import Feeds


@dataclass(frozen=True)
class StepTime:
    """`products` counts the multiplications really needed: Winograd saves five in nine."""

    name: str
    kernel: str
    milliseconds: float
    products: int


def median_milliseconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """Make the calls in turns, so that each meets the same machine."""
    times = np.empty((rounds, len(calls)))
    for round_, index in np.ndindex(times.shape):
        started = time.perf_counter()
        calls[index]()
        times[round_, index] = time.perf_counter() - started
    return (1e3 * np.median(times, 0)).tolist()


def time_steps(runner: KernelRunner | RuntimeRunner, values: Feeds, rounds: int) -> list[StepTime]:
    if isinstance(runner, KernelRunner):
        feeds = runner.feeds(values)
        with runner.borrowed(feeds) as plan:
            if plan:
                plan.run(feeds, runner.pool)  # Points the plan at these arrays.
                each = (slice(index, index + 1) for index in range(len(plan.steps)))
                times = median_milliseconds(
                    [partial(plan.run_steps, x, runner.pool) for x in each], rounds
                )
                return [
                    StepTime(
                        x.name,
                        steps.NAMES[x.kind],
                        ms,
                        x.products * (4 if x.kind == steps.WINOGRAD else 9) // 9,
                    )
                    for x, ms in zip(plan.steps, times, strict=True)
                ]
    (milliseconds,) = median_milliseconds([partial(runner.run, values)], rounds)
    return [StepTime(f"{len(runner.segment.operations)} nodes", "ONNX Runtime", milliseconds, 0)]
