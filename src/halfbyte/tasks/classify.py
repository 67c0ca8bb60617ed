"""One output with a row of logits or probabilities for each sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.targets import Target
from halfbyte.tasks.signal import Signal, channel_spreads
from halfbyte.tasks.task import Columns, Evidence, Outputs, Task, Truth, array_of
from halfbyte.tasks.vectors import are_shares, drift, favour_some

if TYPE_CHECKING:
    from torch import Tensor

# Calibration images are often ones that the model has memorised. Softening its confidence brings
# their Fisher information closer to that of unseen ones.
_TEMPERATURE = 1.5
_ISOTROPIC_SHARE = 0.05
_LARGEST_LOGIT = 1e9  # Masked classes are at −inf.
# With no labels to say so, a vector is surely of classes if it is long and favours some, if it is
# very long, or if its mean stays put, as training through a softmax leaves it.
_LEAST_CLASSES, _MANY_CLASSES = 10, 500
_STEADY_MEAN, _LEAST_CONFIDENCE = 0.1, 0.2
_COLLAPSED_SHARE = 0.5


@dataclass(frozen=True)
class Classify(Task):
    """The loss is KL from the reference. A point is 1% of samples that get the right class.

    A vector that may as well be a regression's has `otherwise` added to its loss. If it is long and
    `confident`, a shift of all its values is still taken to do no harm.
    """

    name, distance, metric, labelled_metric = "classify", "KL", "agreement", "top-1"
    units: ClassVar = {"agreement": "% of samples to another class (no labels were given)"}
    noticeable = 0.01  # It costs about a fifth of a point.
    classes: int = 0
    probabilities: bool = False
    otherwise: Signal | None = None
    measured: bool = True
    sure: bool = True
    confident: bool = True

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        if (y := seen.vectors) is None or y.shape[1] < 2:
            return None
        task = cls(y.shape[1], are_shares(y))
        told = seen.named or (seen.truth and task.takes(seen.truth[0]))
        if told or task.probabilities or _are_logits(y):
            return task
        guard = Signal(channel_spreads(seen.outputs[0]))
        long, best = task.classes >= _LEAST_CLASSES, np.exp(task.log_chances(y).max(1))
        confident = bool(long and np.ptp(y.argmax(1)) and best.mean() > _LEAST_CONFIDENCE)
        return cls(task.classes, False, guard, measured=long, sure=False, confident=confident)

    def log_chances(self, scores: np.ndarray) -> np.ndarray:
        """Return log-probabilities as [samples, classes]."""
        logits = np.nan_to_num(_rows(scores)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        if self.probabilities:
            logits = np.log(logits.clip(1e-12))
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def _softened(self, output: Tensor) -> Tensor:
        rows = output.reshape(-1, self.classes)
        logits = (rows + 1e-30).log() if self.probabilities else rows.clamp(min=-_LARGEST_LOGIT)
        return (logits / _TEMPERATURE).log_softmax(1)

    def divergence(self, got: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
        """KL at the probe's temperature, scaled so that its curvature is the probe's."""
        p, q = self._softened(wanted[0]), self._softened(got[0])
        loss = _TEMPERATURE**2 * (p.exp() * (p - q)).sum()
        return loss + self.otherwise.divergence(got, wanted) if self.otherwise else loss

    def probe(self, outputs: Sequence[Tensor], noise: Callable[[Tensor], Tensor]) -> Tensor:
        """The curvature of KL is the Fisher information of the softmax, diag(p) − p·pᵀ."""
        output = outputs[0].reshape(-1, self.classes)
        logits = (output + 1e-30).log() if self.probabilities else output
        chances = (logits.detach() / _TEMPERATURE).softmax(1)
        chances = chances.lerp(chances.new_full(chances.shape, 1 / self.classes), _ISOTROPIC_SHARE)
        direction = chances.sqrt() * noise(output)
        probe = ((direction - chances * direction.sum(1, keepdim=True)) * logits).sum()
        return probe + self.otherwise.probe(outputs, noise) if self.otherwise else probe

    def takes(self, target: Target) -> bool:
        row = array_of(target)
        return is_class_number(target) or (row.size == self.classes == 1 + (row == 0).sum())

    def compare(
        self, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        rows = {"choice": _rows(got[0]).argmax(1)}
        if wanted is not None:
            p, q = self.log_chances(wanted[0]), self.log_chances(got[0])
            ours, theirs = (_centred(x[0]) for x in (got, wanted))
            rows |= {
                "same": 100.0 * (p.argmax(1) == rows["choice"]),
                "KL": (np.exp(p) * (p - q)).sum(1),
                "centred_error": np.square(ours - theirs).sum(1),
                "centred_energy": np.square(theirs).sum(1),
            }
            rows |= {"noise": self.otherwise.losses(got, wanted, len(p))} if self.otherwise else {}
        # A sample that turns out to have several rows, as frames do, is judged by its first.
        rows = {name: column.reshape(samples, -1)[:, 0] for name, column in rows.items()}
        return rows | ({"label": class_numbers(truth)} if truth else {})

    def points(self, columns: Columns) -> np.ndarray:
        if "label" in columns:
            return 100.0 * (columns["choice"] == columns["label"])
        return columns["same"]

    def figures(self, columns: Columns) -> dict[str, float]:
        return class_figures(self, columns)

    def check_labels(self, columns: Columns, source: str) -> None:
        check_numbering(columns["choice"], columns["label"], self.classes, source)

    def least_error(self, columns: Columns, drop: float) -> float:
        """Seeing no sample change its class does not show that none would."""
        return 100 / len(columns["choice"])

    def has_collapsed(self, columns: Columns) -> bool | None:
        """A shift of all logits changes no class."""
        share = columns["centred_error"].sum() / (columns["centred_energy"].sum() + 1e-30)
        return False if self.confident and share <= _COLLAPSED_SHARE else None

    def answers(self, outputs: Outputs, samples: int) -> Sequence[Any]:
        """Return each class's chance."""
        return list(np.exp(self.log_chances(outputs[0])))


def _are_logits(y: np.ndarray) -> bool:
    classes = y.shape[1]
    if y.max() <= 0 and are_shares(np.exp(y)):
        return True
    varied = np.ptp(y.argmax(1)) > 0 or classes >= 10 * _LEAST_CLASSES
    y = np.nan_to_num(y, posinf=0, neginf=0)
    tailed = classes >= _LEAST_CLASSES and y.min() < 0 and favour_some(y)
    return classes >= _MANY_CLASSES or bool(varied and (tailed or drift(y) < _STEADY_MEAN))


def class_figures(task: Task, columns: Columns) -> dict[str, float]:
    found = {"top1": task.merit(columns)} if "label" in columns else {}
    if "same" in columns:
        found |= {"agreement": columns["same"].mean(), "kl": columns["KL"].mean()}
    return found


def is_class_number(target: Target) -> bool:
    return array_of(target).size == 1 and array_of(target).dtype.kind in "iub"


def class_numbers(truth: Truth) -> np.ndarray:
    """Return labels that are numbers or one-hot rows as numbers."""
    rows = np.stack([array_of(target).ravel() for target in truth])
    return rows.argmax(1) if rows.shape[1] > 1 else np.rint(rows[:, 0]).astype(np.int64)


def _rows(scores: np.ndarray) -> np.ndarray:
    return scores.reshape(len(scores), -1).astype(np.float64)


def _centred(scores: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(_rows(scores), posinf=0, neginf=0)
    return rows - rows.mean(1, keepdims=True)


def check_numbering(guesses: np.ndarray, labels: np.ndarray, classes: int, source: str) -> None:
    """Raise if the model's choices show that the labels number the classes in another way."""
    remedy = "number them as the model does, from 0, in a labels.txt of 'FILE CLASS_NUMBER' lines"
    if labels.min() < 0 or labels.max() >= classes:
        raise HalfbyteError(
            f"a label in {source} is outside 0..{classes - 1}, the model's classes; {remedy}"
        )
    right = int((guesses == labels).sum())
    for shift in (1, -1):
        hits = guesses[guesses + shift == labels]
        if len(hits) >= max(4 * right, len(labels) / 3, 8) and len(np.unique(hits)) > 1:
            raise HalfbyteError(
                f"the labels are one {'above' if shift > 0 else 'below'} the model's classes in "
                f"{source} ({len(hits)} match that way, {right} as they are); {remedy}"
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
                f"labels in {source} do; {remedy}"
            )
