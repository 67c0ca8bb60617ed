"""Classes that are each present or not: one logit, or one for each label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from halfbyte.data.targets import Target
from halfbyte.tasks.classify import check_numbering, class_figures, class_numbers, is_class_number
from halfbyte.tasks.regress import stacked
from halfbyte.tasks.task import (
    Array,
    Columns,
    Evidence,
    Outputs,
    Task,
    Truth,
    array_of,
    library,
    sigmoid,
)
from halfbyte.tasks.vectors import are_coordinates, are_shares


@dataclass(frozen=True)
class MultiLabel(Task):
    """The loss is the Bernoulli KL. A label is present from a chance of 0.5, and a sample's points
    are the F1 score of its labels. With class numbers as the truth, they are top-1."""

    name, distance, metric = "classify", "KL", "agreement"
    count: int
    probabilities: bool
    labelled_metric: str = "top-1"

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", max(self.count, 2))

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        if (y := seen.vectors) is None:
            return None
        count, targets = y.shape[1], seen.targets
        within = 0 <= y.min() <= y.max() <= 1
        probabilities = any(seen.sigmoids) or bool(within and count == 1 and seen.named)
        if count > 1 and are_shares(y) and not probabilities:
            return None
        if targets is not None and targets.shape[1] == count:
            one_hot = count > 1 and (targets.sum(1) == 1).all() and not probabilities
            found = np.isin(targets, (0, 1)).all() and not one_hot
            found = found or (seen.named and count == 1)
            probabilities |= bool(within and (y > 0.5).any() and (y < 0.5).any())
        elif seen.named or seen.labels is not None:
            found = probabilities or count == 1
        else:  # A sigmoid also keeps coordinates within a picture.
            found = probabilities and not (are_coordinates(y) and (y * (1 - y)).mean() > 0.15)
        numbered = count == 1 or seen.labels is not None
        return cls(count, probabilities, "top-1" if numbered else "F1") if found else None

    def _chances(self, y: Array) -> Array:
        rows = y.reshape(len(y), -1)
        return rows.clip(0, 1) if self.probabilities else sigmoid(rows)

    def errors(self, got: Sequence[Array], wanted: Sequence[Array]) -> list[Array]:
        """KL is half the squared change of 2·√p and 2·√(1 − p), to second order."""
        p, q = self._chances(wanted[0]), self._chances(got[0])
        root = library(p).sqrt
        return [2 * (root(a + 1e-6) - root(b + 1e-6)) for a, b in ((q, p), (1 - q, 1 - p))]

    def takes(self, target: Target) -> bool:
        numbered = self.labelled_metric == "top-1" and is_class_number(target)
        return numbered or array_of(target).size == self.count

    def compare(
        self, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        q, columns = self._chances(got[0].astype(np.float64)), {}
        if wanted is not None:
            p = self._chances(wanted[0].astype(np.float64))
            terms = [a * np.log((a + 1e-12) / (b + 1e-12)) for a, b in ((p, q), (1 - p, 1 - q))]
            columns = {"KL": np.sum(terms, (0, 2)), "same": self._points(q, p > 0.5)}
        if truth and self.labelled_metric == "top-1":
            choice, label = self._choices(q), class_numbers(truth)
            return columns | {"choice": choice, "label": label, "points": 100.0 * (choice == label)}
        right = self._points(q, stacked(truth, q) > 0.5) if truth else columns["same"]
        return {**columns, "points": right}

    def _choices(self, chances: np.ndarray) -> np.ndarray:
        return chances.argmax(1) if self.count > 1 else (chances[:, 0] > 0.5).astype(np.int64)

    def _points(self, chances: np.ndarray, right: np.ndarray) -> np.ndarray:
        found = chances > 0.5
        named = found.sum(1) + right.sum(1)
        return 100 * np.where(named, 2 * (found & right).sum(1) / named.clip(1), 1)

    def figures(self, columns: Columns) -> dict[str, float]:
        return class_figures(self, columns)

    def check_labels(self, columns: Columns, source: str) -> None:
        if "label" in columns:
            check_numbering(columns["choice"], columns["label"], max(self.count, 2), source)

    def least_error(self, columns: Columns, drop: float) -> float:
        return 100 / len(columns["points"])

    def answers(self, outputs: Outputs, samples: int) -> Sequence[Any]:
        """Return each class's chance. One logit stands for classes 0 and 1."""
        chances = self._chances(outputs[0].astype(np.float64))
        return list(chances if self.count > 1 else np.hstack([1 - chances, chances]))
