"""Accuracy, and distance between two models' outputs, gathered batch by batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfbyte.errors import HalfbyteError

_EXACT_DB = 200.0
_MOST_PAIRS = 1 << 22


@dataclass(frozen=True)
class Scores:
    """A figure is None where it does not apply. Percentages run to 100.

    `kl` is the mean KL(reference ‖ model) of class scores in nats. `snr_db` is the lowest of the
    outputs' signal-to-noise ratios, where the signal is the reference's variance.
    """

    samples: int
    top1: float | None = None
    reference_top1: float | None = None
    agreement: float | None = None
    kl: float | None = None
    snr_db: float | None = None
    metric: float | None = None
    reference_metric: float | None = None


def class_count(outputs: Sequence[np.ndarray], samples: int = 1) -> int | None:
    """Return the number of classes, if the model's one output is a row of scores per sample."""
    scores = outputs[0]
    if (
        len(outputs) == 1
        and scores.ndim > 1
        and len(scores) == samples
        and scores.dtype.kind == "f"
        and scores.size
    ):
        width = max(scores.shape[1:])
        return width if 1 < width == scores[0].size and scores.shape[1] == width else None
    return None


def are_probabilities(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-2))


def log_chances(scores: np.ndarray, probabilities: bool) -> np.ndarray:
    """Return log-probabilities as [samples, classes]."""
    logits = scores.reshape(len(scores), -1).astype(np.float64)
    if probabilities:
        logits = np.log(logits.clip(1e-12))
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def divergences(reference: np.ndarray, scores: np.ndarray, probabilities: bool) -> np.ndarray:
    """Return each sample's KL(reference ‖ scores)."""
    p, q = log_chances(reference, probabilities), log_chances(scores, probabilities)
    return (np.exp(p) * (p - q)).sum(1)


def choices(outputs: Sequence[np.ndarray]) -> np.ndarray:
    return outputs[0].reshape(len(outputs[0]), -1).argmax(1)


def output_sums(output: np.ndarray) -> tuple[float, float, float]:
    """Return the size, sum and sum of squares of a float output, and zeros for any other."""
    exact = output.astype(np.float64) if output.dtype.kind == "f" else np.zeros(0)
    return exact.size, exact.sum(), np.square(exact).sum()


def signal_power(size: float, total: float, energy: float) -> float:
    """Return an output's variance from its sums, or its mean square if it is constant."""
    variance = energy - total**2 / max(size, 1)
    return float(variance if variance > 1e-9 * energy else energy) / max(size, 1)


def sample_errors(got: np.ndarray, wanted: np.ndarray, samples: int) -> np.ndarray:
    """Return each sample's squared error.

    An output with no row per sample is a list, as of detections, in any order and of any length.
    Each of its rows is compared with the nearest row of the other list.
    """
    if got.shape[1:] != wanted.shape[1:]:
        raise HalfbyteError("the two models' outputs differ in shape; check the reference")
    ours, theirs = (
        x.reshape(len(x), math.prod(x.shape[1:])).astype(np.float64) for x in (got, wanted)
    )
    if len(got) == len(wanted) == samples:
        return np.square(ours - theirs).sum(1)
    if len(got) == len(wanted) and samples > 1:
        return np.full(samples, np.square(ours - theirs).sum() / samples)
    ours = ours if len(ours) else np.zeros((1, ours.shape[1]))
    total, squares = 0.0, np.square(ours).sum(1)
    for rows in np.array_split(theirs, 1 + len(ours) * len(theirs) // _MOST_PAIRS):
        total += np.square(rows - ours[(squares - 2 * rows @ ours.T).argmin(1)]).sum()
    return np.full(samples, total / samples)


def decibels(noise_share: float) -> float:
    return min(-10 * math.log10(noise_share + 1e-300), _EXACT_DB)


def check_labels(guesses: np.ndarray, labels: np.ndarray, classes: int) -> None:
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


class Tally:
    """Adds up `Scores`, keeping no more of a sample than its label and the class chosen."""

    def __init__(self) -> None:
        self._samples = self._classes = 0
        self._labelled: list[np.ndarray] = []
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._outputs: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(4))

    def add(
        self,
        count: int,
        outputs: Sequence[np.ndarray],
        reference: Sequence[np.ndarray] | None = None,
        labels: np.ndarray | None = None,
    ) -> None:
        self._samples += count
        listed = reference is not None and len(reference[0]) != count
        classes = None if listed else class_count(outputs, count)
        if classes and labels is not None:
            self._classes = classes
            self._labelled.append(np.stack([choices(reference or outputs), labels]))
            self._mean("top1", 100.0 * (choices(outputs) == labels))
            if reference:
                self._mean("reference_top1", 100.0 * (choices(reference) == labels))
        if reference is None:
            return
        if len(outputs) != len(reference) or (classes and classes != class_count(reference, count)):
            raise HalfbyteError("the two models have different outputs; check the reference")
        if classes:
            probabilities = are_probabilities(reference[0])
            self._mean("kl", divergences(reference[0], outputs[0], probabilities))
            self._mean("agreement", 100.0 * (choices(outputs) == choices(reference)))
        for index, (got, wanted) in enumerate(zip(outputs, reference, strict=True)):
            if wanted.dtype.kind == "f" and wanted.size:
                noise = sample_errors(got, wanted, count).sum()
                self._outputs[index] += (*output_sums(wanted), noise)

    def _mean(self, name: str, values: np.ndarray) -> None:
        self._totals[name] += float(values.sum())
        self._counts[name] += len(values)

    def noise_shares(self) -> list[float]:
        """Return each float output's squared error as a share of the reference's variance."""
        shares = []
        for size, total, energy, noise in self._outputs.values():
            signal = size * signal_power(size, total, energy)
            shares.append(float(noise / (signal + 1e-30)) if math.isfinite(noise) else 1e30)
        return shares

    def scores(self) -> Scores:
        if self._labelled:
            guesses, labels = np.concatenate(self._labelled, 1)
            check_labels(guesses, labels, self._classes)
        means = {name: total / self._counts[name] for name, total in self._totals.items()}
        if shares := self.noise_shares():
            means["snr_db"] = decibels(max(shares))
        return Scores(self._samples, **means)
