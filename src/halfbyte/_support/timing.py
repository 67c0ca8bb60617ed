"""Time calls against each other."""

import time
from collections.abc import Callable, Sequence

import numpy as np


def median_milliseconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Make the calls in turns, so that each meets the same machine."""
    times = np.empty((rounds, len(calls)))
    for round_, index in np.ndindex(times.shape):
        started = time.perf_counter()
        calls[index]()
        times[round_, index] = time.perf_counter() - started
    return (1e3 * np.median(times, 0)).tolist()
