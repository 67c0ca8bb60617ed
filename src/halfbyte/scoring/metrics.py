"""Accuracy, and distance between two models' outputs, gathered batch by batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from halfbyte._support.errors import HalfbyteError

_EXACT_DB = 200.0
_MOST_PAIRS = 1 << 22
_MASK = -1e9  # Models rule a score out with −inf, or with a number such as this.
_FAR = 1e30  # Stands for an error that is NaN or infinite.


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
    logits = np.nan_to_num(scores.reshape(len(scores), -1).astype(np.float64)).clip(_MASK, _FAR)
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


def _unmasked(output: np.ndarray) -> np.ndarray:
    return np.isfinite(output) & (output > _MASK)


@dataclass(frozen=True)
class Signal:
    """Sums over the values of one of the reference's outputs, and another model's squared error."""

    size: float = 0
    total: float = 0
    energy: float = 0
    noise: float = 0

    @classmethod
    def of(cls, output: np.ndarray, noise: float = 0) -> "Signal":
        exact = output.astype(np.float64) if output.dtype.kind in "biuf" else np.zeros(0)
        exact = exact[_unmasked(exact)]
        return cls(exact.size, float(exact.sum()), float(np.square(exact).sum()), noise)

    def __add__(self, other: "Signal") -> "Signal":
        return Signal(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def power(self) -> float:
        """The variance, or the mean square of an output that is constant."""
        variance = self.energy - self.total**2 / max(self.size, 1)
        return (variance if variance > 1e-9 * self.energy else self.energy) / max(self.size, 1)

    @property
    def noise_share(self) -> float:
        return min(self.noise / (self.size * self.power + 1e-30), _FAR)


def sample_errors(
    got: np.ndarray, wanted: np.ndarray, samples: int, selected: bool = False
) -> np.ndarray:
    """Return each sample's squared error. Values that both outputs mask have none.

    A `selected` output with no row per sample is a list, as of detections, in any order and of any
    length. Each of its rows is compared with the nearest row of the other list.
    """
    if wanted.dtype.kind not in "biuf":
        return np.zeros(samples)
    got, wanted = (x.astype(np.float64) for x in (got, wanted))
    if got.shape == wanted.shape and (len(got) == samples or not selected):
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.nan_to_num(np.square(got - wanted), nan=_FAR, posinf=_FAR)
        errors[~(_unmasked(got) | _unmasked(wanted))] = 0
        by_sample = errors.reshape(samples, -1).sum(1) if len(got) == samples else None
        return np.full(samples, errors.sum() / samples) if by_sample is None else by_sample
    # The list runs along the axis whose length differs.
    pairs = enumerate(zip(got.shape, wanted.shape, strict=False))
    axis, *others = [k for k, (a, b) in pairs if a != b] or [0]
    if others or got.ndim != wanted.ndim or (axis and not selected):
        raise HalfbyteError("the two models' outputs differ in shape; check the reference")
    width = math.prod(wanted.shape[:axis] + wanted.shape[axis + 1 :])
    ours, theirs = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], width) for x in (got, wanted))
    ours, theirs = (np.where(_unmasked(x), x, 0) for x in (ours, theirs))
    ours = ours if len(ours) else np.zeros((1, width))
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
    """Adds up `Scores`, keeping no more of a sample than its label and the class chosen.

    `selected` says which outputs follow a selection. `signals` has the sums of each output.
    """

    def __init__(self, selected: Sequence[bool] = ()) -> None:
        self._selected = dict(enumerate(selected))
        self._samples = self._classes = 0
        self._labelled: list[np.ndarray] = []
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self.signals: dict[int, Signal] = defaultdict(Signal)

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
            noise = sample_errors(got, wanted, count, self._selected.get(index, False)).sum()
            self.signals[index] += Signal.of(wanted, float(noise))

    def _mean(self, name: str, values: np.ndarray) -> None:
        self._totals[name] += float(values.sum())
        self._counts[name] += len(values)

    def noise_shares(self) -> list[float]:
        """Return each output's squared error as a share of the reference's variance."""
        return [signal.noise_share for signal in self.signals.values() if signal.size]

    def scores(self) -> Scores:
        if self._labelled:
            guesses, labels = np.concatenate(self._labelled, 1)
            check_labels(guesses, labels, self._classes)
        means = {name: total / self._counts[name] for name, total in self._totals.items()}
        if shares := self.noise_shares():
            means["snr_db"] = decibels(max(shares))
        return Scores(self._samples, **means)
