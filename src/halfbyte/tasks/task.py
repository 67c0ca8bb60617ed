"""What a task provides. Scoring needs no torch, so `probe` uses only its tensors' methods."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

# Figures by name, with one entry for each sample. Beside a reference, "noise" is always there: the
# squared error as a share of the output's variance, in the mean over outputs.
Columns = Mapping[str, np.ndarray]


class Task(ABC):
    """`distance` names the column that says how far a sample's result is from the reference's.

    `metric` names the task's points without labels, and `labelled_metric` those with them.
    `unit` says what the former count, if "points of `metric`" would not.
    """

    distance: ClassVar[str]
    metric: ClassVar[str]
    labelled_metric: ClassVar[str | None] = None
    unit: ClassVar[str | None] = None
    classes: int | None = None

    @classmethod
    @abstractmethod
    def recognise(cls, outputs: Sequence[np.ndarray], samples: int) -> Self | None:
        """Return the task, if these outputs for this many samples are of its kind."""

    @abstractmethod
    def probe(self, output: Tensor, noise: Tensor) -> Tensor:
        """Return v·output, where v is white `noise` shaped so that its covariance is the curvature
        of the task's loss. The gradient g of that has E[(g·δ)²] = 2·loss for a small change δ."""

    @abstractmethod
    def points(self, columns: Columns, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's points, and the reference's. Higher is better."""

    def compare(
        self, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray] | None, samples: int
    ) -> Columns:
        """Return what to keep of each sample, given the reference's outputs if there is one."""
        return {}

    def figures(self, columns: Columns, labels: np.ndarray | None) -> dict[str, float]:
        """Return the task's fields of `Scores`."""
        return {}

    def check_labels(self, columns: Columns, labels: np.ndarray) -> None:  # noqa: B027
        """Raise if the model's answers show that the labels do not suit it."""

    def least_error(self, samples: int) -> float:
        """Return the standard error in points that remains when no sample's points differ."""
        return 0.0

    def harmful_share(self, columns: Columns, labelled: bool | None) -> float:
        """Return the error's share of the variance, less any that the task is sure to ignore.

        `labelled` is True if the data has class labels, and False if it has float targets.
        """
        return math.inf
