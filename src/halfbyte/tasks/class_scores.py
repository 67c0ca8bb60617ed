"""One output with a row of logits or probabilities for each sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.tasks.task import Columns, Task

if TYPE_CHECKING:
    from torch import Tensor

# Calibration images are often ones that the model has memorised. Softening its confidence brings
# their Fisher information closer to that of unseen ones.
_TEMPERATURE = 1.5
_ISOTROPIC_SHARE = 0.05
_LARGEST_LOGIT = 1e9  # Masked classes are at −inf.
# With no labels to say so, a vector is surely of classes only if it is long, and favours some.
_LEAST_CLASSES = 10
_LEAST_CONFIDENCE = 0.2


@dataclass(frozen=True)
class ClassScores(Task):
    """The loss is KL from the reference. A point is 1% of samples that get the right class."""

    distance, metric, labelled_metric = "KL", "agreement", "top-1"
    unit = "% of samples to another class (no labels were given)"
    classes: int = 0
    probabilities: bool = False

    @classmethod
    def recognise(cls, outputs: Sequence[np.ndarray], samples: int) -> Self | None:
        scores, *others = outputs
        if others or scores.dtype.kind != "f" or scores.ndim < 2 or len(scores) != samples:
            return None
        if not 1 < scores.shape[1] == math.prod(scores.shape[1:]):
            return None
        sum_to_one = scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-2)
        return cls(scores.shape[1], bool(sum_to_one))

    def log_chances(self, scores: np.ndarray) -> np.ndarray:
        """Return log-probabilities as [samples, classes]."""
        logits = np.nan_to_num(_rows(scores)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        if self.probabilities:
            logits = np.log(logits.clip(1e-12))
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def probe(self, output: Tensor, noise: Tensor) -> Tensor:
        """The curvature of KL is the Fisher information of the softmax, diag(p) − p·pᵀ."""
        logits = (output + 1e-30).log() if self.probabilities else output
        chances = (logits.detach() / _TEMPERATURE).softmax(1)
        chances = chances.lerp(chances.new_full(chances.shape, 1 / self.classes), _ISOTROPIC_SHARE)
        direction = chances.sqrt() * noise
        return ((direction - chances * direction.sum(1, keepdim=True)) * logits).sum()

    def compare(
        self, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray] | None, samples: int
    ) -> Columns:
        rows = {"choice": _rows(got[0]).argmax(1)}
        if wanted is not None:
            p, q = self.log_chances(wanted[0]), self.log_chances(got[0])
            ours, theirs = (_centred(x[0]) for x in (got, wanted))
            rows |= {
                "reference_choice": p.argmax(1),
                "KL": (np.exp(p) * (p - q)).sum(1),
                "confidence": np.exp(p.max(1)),
                "centred_error": np.square(ours - theirs).sum(1),
                "centred_energy": np.square(theirs).sum(1),
            }
        # A sample that turns out to have several rows, as frames do, is judged by its first.
        return {name: column.reshape(samples, -1)[:, 0] for name, column in rows.items()}

    def points(self, columns: Columns, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        ours = columns["choice"]
        theirs = columns.get("reference_choice", ours)
        right = theirs if labels is None else labels
        return 100.0 * (ours == right), 100.0 * (theirs == right)

    def figures(self, columns: Columns, labels: np.ndarray | None) -> dict[str, float]:
        found = {}
        if labels is not None:
            found["top1"], reference = (x.mean() for x in self.points(columns, labels))
        if "KL" in columns:
            found |= {"agreement": self.points(columns, None)[0].mean(), "kl": columns["KL"].mean()}
            found |= {} if labels is None else {"reference_top1": reference}
        return found

    def check_labels(self, columns: Columns, labels: np.ndarray) -> None:
        check_numbering(columns.get("reference_choice", columns["choice"]), labels, self.classes)

    def least_error(self, samples: int) -> float:
        return 100 / samples  # Seeing no sample change its class does not show that none would.

    def harmful_share(self, columns: Columns, labelled: bool | None) -> float:
        """A shift of all logits changes no class. But a regression's vector may look like them."""
        varied = np.ptp(columns["reference_choice"]) and self.classes >= _LEAST_CLASSES
        likely = varied and columns["confidence"].mean() > _LEAST_CONFIDENCE
        if not (likely if labelled is None else labelled):
            return math.inf
        return columns["centred_error"].sum() / (columns["centred_energy"].sum() + 1e-30)


def _rows(scores: np.ndarray) -> np.ndarray:
    return scores.reshape(len(scores), -1).astype(np.float64)


def _centred(scores: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(_rows(scores), posinf=0, neginf=0)
    return rows - rows.mean(1, keepdims=True)


def check_numbering(guesses: np.ndarray, labels: np.ndarray, classes: int) -> None:
    """Raise if the model's choices show that the labels number the classes in another way."""
    remedy = "number them as the model does, from 0, in a labels.txt of 'FILE CLASS_NUMBER' lines"
    if labels.min() < 0 or labels.max() >= classes:
        raise HalfbyteError(f"a label is outside 0..{classes - 1}, the model's classes; {remedy}")
    right = int((guesses == labels).sum())
    for shift in (1, -1):
        hits = guesses[guesses + shift == labels]
        if len(hits) >= max(4 * right, len(labels) / 3, 8) and len(np.unique(hits)) > 1:
            raise HalfbyteError(
                f"the labels are one {'above' if shift > 0 else 'below'} the model's classes "
                f"({len(hits)} match that way, {right} as they are); {remedy}"
            )

    def pairs(values: np.ndarray) -> int:
        counts = np.unique(values, return_counts=True)[1]
        return int(counts @ (counts - 1))

    # How much more often two samples get one class if they share a label than if they do not.
    alike, both = pairs(labels), pairs(labels.astype(np.int64) * classes + guesses)
    unlike = len(labels) * (len(labels) - 1) - alike
    if min(alike, unlike) >= 40:
        grouping = both / alike - (pairs(guesses) - both) / unlike
        if grouping > 0.3 and right < 0.75 * grouping * len(labels):
            raise HalfbyteError(
                "the model tells these classes apart but numbers them in another order than the "
                f"labels do; {remedy}"
            )
