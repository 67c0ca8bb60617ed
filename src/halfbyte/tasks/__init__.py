"""What a model's outputs mean. Each task is one file, and one entry in `TASKS`."""

from collections.abc import Sequence

import numpy as np

from halfbyte.tasks.class_scores import ClassScores
from halfbyte.tasks.signal import Signal
from halfbyte.tasks.task import Task

# The first that recognises the outputs is their task. Any outputs are a signal.
TASKS: tuple[type[Task], ...] = (ClassScores, Signal)


def recognise(outputs: Sequence[np.ndarray], samples: int) -> Task:
    """Return the task of a model that gives these outputs for this many samples."""
    return next(task for kind in TASKS if (task := kind.recognise(outputs, samples)))


def unit(measure: str) -> str:
    """Return the words that follow a number of points in this measure."""
    units = {"metric": "points of your metric"} | {kind.metric: kind.unit for kind in TASKS}
    return units.get(measure) or f"points of {measure}"
