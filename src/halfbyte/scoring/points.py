"""A model's points in one measure, and how far they would move on other samples."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from halfbyte.scoring.user_metric import BoundMetric, Outputs
from halfbyte.tasks.task import Columns, Task

_FOLDS = 10


class Points(ABC):
    """`merit` is higher for a better model. `score` is the same, as users know it."""

    measure: str
    has_truth: bool
    samples: int

    @abstractmethod
    def merit_of(self, rows: np.ndarray) -> float:
        """Return the merit on these samples alone."""

    @cached_property
    def merit(self) -> float:
        return self.merit_of(np.arange(self.samples))

    @cached_property
    def score(self) -> float:
        return self.merit

    @cached_property
    def _folds(self) -> np.ndarray:
        rows, count = np.arange(self.samples), min(_FOLDS, self.samples)
        kept = (rows[rows % count != fold] if count > 1 else rows for fold in range(count))
        return np.array([self.merit_of(own) for own in kept])

    def standard_error(self, other: "Points") -> float:
        """Return that of the difference in merit, by leaving out one fold at a time (jackknife)."""
        return float(np.std(self._folds - other._folds) * math.sqrt(len(self._folds) - 1))


class MetricPoints(Points):
    """The user's own metric."""

    measure, has_truth = "metric", True

    def __init__(self, metric: BoundMetric, outputs: Outputs) -> None:
        self._metric, self._outputs, self.samples = metric, outputs, len(outputs)

    def merit_of(self, rows: np.ndarray) -> float:
        return self._metric.score(self._outputs, rows.tolist())


class TaskPoints(Points):
    """A task's metric: with the labels from `source`, or else against the float model."""

    def __init__(self, task: Task, columns: Columns, source: str | None) -> None:
        self.task, self.columns, self.source = task, columns, source
        self.has_truth, self.samples = source is not None, len(columns[task.distance])
        self.measure = (self.has_truth and task.labelled_metric) or task.metric
        if not task.measured and task.distance == "loss":
            self.measure = task.distance

    def read_as(self, task: Task) -> "TaskPoints":
        return TaskPoints(task, self.columns, None)

    def merit_of(self, rows: np.ndarray) -> float:
        return self.task.merit({name: column[rows] for name, column in self.columns.items()})

    @cached_property
    def score(self) -> float:
        return self.task.score(self.columns)

    def standard_error(self, other: Points) -> float:
        assert isinstance(other, TaskPoints)
        ours, theirs = (self.task.points(x.columns) for x in (self, other))
        pooled = ours is None or theirs is None
        error = super().standard_error(other) if pooled else error_of_mean(ours - theirs)  # type: ignore[operator]
        return math.hypot(error, self.task.least_error(self.columns, other.merit - self.merit))


def error_of_mean(values: np.ndarray) -> float:
    return float(values.std() / math.sqrt(max(len(values) - 1, 1)))
