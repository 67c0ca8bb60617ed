"""A vector for each sample, of which only the direction counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.targets import Target
from halfbyte.tasks.classify import class_numbers, is_class_number
from halfbyte.tasks.task import Array, Columns, Evidence, Outputs, Task, Truth
from halfbyte.tasks.vectors import are_coordinates, are_shares, drift, favour_some

_USUAL_LENGTH = 64  # Embeddings come in multiples of it, and classes seldom do.
_LEAST_DRIFT = 0.01
_FALSE_ACCEPTS = 0.01
_MOST_PAIRS = 1 << 22


@dataclass(frozen=True)
class Embed(Task):
    """The loss is 1 − cosine. With identities, the metric is the percentage of one identity's pairs
    that pass the threshold which 1% of the other pairs pass."""

    name, metric, labelled_metric = "embed", "cosine to float", "verification rate"
    units: ClassVar = {"cosine to float": "% of the cosine to float (no identities were given)"}

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        if (y := seen.vectors) is None or y.shape[1] < 2:
            return None
        if seen.named:
            return cls()
        if are_shares(y):  # One sure class has length 1.
            return None
        if np.allclose(np.linalg.norm(y, axis=1), 1, atol=5e-3):
            return cls()
        labels = seen.labels
        if y.shape[1] % _USUAL_LENGTH or any(seen.sigmoids) or are_coordinates(y):
            return None
        if seen.truth and (labels is None or (y.argmax(1) == labels).mean() > 0.2):
            return None
        logits = favour_some(y) or drift(y) < _LEAST_DRIFT
        return cls() if y.min() >= 0 or not logits else None  # A ReLU also leaves a tail.

    def errors(self, got: Sequence[Array], wanted: Sequence[Array]) -> list[Array]:
        return [_directions(got[0]) - _directions(wanted[0])]

    def takes(self, target: Target) -> bool:
        return is_class_number(target)

    def compare(
        self, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        ours = _directions(got[0].astype(np.float64))
        if truth:
            return {"direction": ours.astype(np.float32), "identity": class_numbers(truth)}
        return {"points": 100 * (ours * _directions((wanted or got)[0].astype(np.float64))).sum(1)}

    def merit(self, columns: Columns) -> float:
        if "points" in columns:
            return super().merit(columns)
        directions, who = columns["direction"], columns["identity"]
        groups = [directions[who == name] for name in np.unique(who)]
        same = np.concatenate([(x @ x.T)[np.triu_indices(len(x), 1)] for x in groups])
        some = slice(None, None, -(-(len(who) ** 2) // _MOST_PAIRS))
        others = (directions[some] @ directions.T)[who[some, None] != who]
        if not (same.size and others.size):
            return 0.0
        return 100 * float((same > np.quantile(others, 1 - _FALSE_ACCEPTS)).mean())

    def check_labels(self, columns: Columns, source: str) -> None:
        if not 1 < len(np.unique(who := columns["identity"])) < len(who):
            raise HalfbyteError(
                f"the identities in {source} give no pairs to verify; give more samples, with "
                "several of each of several identities"
            )


def _directions(y: Array) -> Array:
    rows = y.reshape(len(y), -1)
    return rows / ((rows * rows).sum(1)[:, None] + 1e-30) ** 0.5
