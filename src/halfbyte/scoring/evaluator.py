"""Score models on one set of samples, sample by sample, so that differences have an uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.spill import FeedBuffer, MemoryBudget
from halfbyte.data.calibration import Calibration
from halfbyte.onnxkit.batching import fill_batch, sample_count
from halfbyte.onnxkit.runtime import Runner
from halfbyte.scoring.metrics import (
    Signal,
    are_probabilities,
    check_labels,
    choices,
    class_count,
    decibels,
    divergences,
    sample_errors,
)
from halfbyte.scoring.user_metric import Metric, MetricInputs, by_sample

_FOLDS = 10
_CHANCE = 1 / 20
_INTERVAL = 1.96


class Marks(NamedTuple):
    """For each sample of a batch: its distance from float, its points, and perhaps its outputs."""

    distance: np.ndarray
    points: np.ndarray
    outputs: list[list[np.ndarray]]


@dataclass(frozen=True)
class Key:
    """What marking needs, by batch: the float `answers`, and the classes that count as right."""

    answers: FeedBuffer
    counts: list[int]
    size: int
    right: list[np.ndarray] | None
    probabilities: bool
    powers: list[float]
    selected: Sequence[bool]
    keeps_outputs: bool

    def for_batches(self, chosen: slice) -> "Key":
        """Return the key of some batches, without its answers, to send to a worker."""
        right = self.right and self.right[chosen]
        return replace(
            self, answers=FeedBuffer(MemoryBudget(0)), counts=self.counts[chosen], right=right
        )

    def mark(self, batch: int, outputs: Sequence[np.ndarray]) -> Marks:
        wanted, count = list(self.answers[batch].values()), self.counts[batch]
        # A model whose batch size is fixed has also run on fillers.
        got = [
            x[:count] if len(x) == self.size and len(y) == count else x
            for x, y in zip(outputs, wanted, strict=True)
        ]
        if self.right is not None:
            distance = divergences(wanted[0], got[0], self.probabilities)
            points = 100.0 * (choices(got) == self.right[batch])
        else:
            parts = zip(got, wanted, self.powers, self.selected, strict=True)
            scored = [part for part in parts if part[2]]
            distance = sum((_noise(*part, count) for part in scored), np.zeros(count))
            distance /= max(len(scored), 1)
            points = -100 * distance
        kept = by_sample(got, count) if self.keeps_outputs else []
        return Marks(np.nan_to_num(distance, nan=1e9, posinf=1e9), points, kept)


def _noise(
    got: np.ndarray, wanted: np.ndarray, power: float, selected: bool, count: int
) -> np.ndarray:
    """Return each sample's squared error as a share of the output's variance."""
    return sample_errors(got, wanted, count, selected) * count / (power * max(wanted.size, 1))


@dataclass(frozen=True)
class Grade:
    """One model's result. `score` is in points, and higher is better."""

    score: float
    marks: Marks

    @property
    def distance(self) -> float:
        return float(self.marks.distance.mean())


@dataclass(frozen=True)
class Drop:
    """Points lost from float, with the half-width of their 95% interval."""

    points: float
    uncertainty: float
    measure: str
    samples: int

    def refusal(self, most: float, circumstance: str) -> HalfbyteError:
        """Return the error for a `--max-drop` that this, the least drop found, exceeds."""
        return HalfbyteError(
            f"--max-drop {most:g} cannot be met {circumstance}; the nearest that can is "
            f"{math.ceil(self.points * 100) / 100:g} (± {self.uncertainty:.2f} on {self.samples} "
            "samples)"
        )


@dataclass(frozen=True)
class LayerSensitivity:
    """`drop` is in points, ± `uncertainty` at 95%. Class scores have a `kl`, others an `snr_db`."""

    name: str
    weights: int
    drop: float
    uncertainty: float
    kl: float | None
    snr_db: float | None


class Evaluator:
    """Points are the user's metric; else top-1 with labels; else agreement with the float model's
    class; else minus the squared error, in percent of the float output's variance."""

    def __init__(
        self,
        calibration: Calibration,
        indices: Sequence[int],
        reference: Runner,
        size: int,
        fixed: bool,
        metric: Metric | None = None,
        labelled: bool = True,
    ) -> None:
        self._metric, self.samples = metric, len(indices)
        self.batches, answers = FeedBuffer(calibration.budget), FeedBuffer(calibration.budget)
        counts, probabilities, guesses = [], True, []
        signals = [Signal()] * len(reference.selected)
        for feeds in calibration.batches(indices, size):
            outputs = reference.run(feeds)
            counts.append(sample_count(feeds, size))
            self.batches.extend([fill_batch(feeds, size) if fixed else feeds])
            answers.extend([{str(k): y for k, y in enumerate(outputs)}])
            signals = [x + Signal.of(y) for x, y in zip(signals, outputs, strict=True)]
            if classes := class_count(outputs, counts[-1]):
                probabilities &= are_probabilities(outputs[0])
                guesses.append(choices(outputs))
        classes = classes if len(guesses) == len(counts) else None
        labels = calibration.labels(indices, classes) if labelled else None
        right = guesses if classes else None
        if classes and labels is not None and not metric:
            check_labels(np.concatenate(guesses), labels, classes)
            right = np.split(labels, np.cumsum(counts)[:-1])
        self.measure = (
            "metric" if metric else "noise" if not classes else
            "agreement" if labels is None else "top-1"
        )  # fmt: skip
        powers, kept = [signal.power for signal in signals], metric is not None
        self.key = Key(
            answers, counts, size, right, probabilities, powers, reference.selected, kept
        )
        self._calibration, self._indices, self._labels = calibration, list(indices), labels

    @property
    def has_truth(self) -> bool:
        """Whether points say more than the distance from float does."""
        return self.measure in ("metric", "top-1")

    @property
    def criterion(self) -> str:
        """What models are ranked by."""
        return self.measure if self.has_truth else "KL" if self.key.right else "noise"

    @cached_property
    def _inputs(self) -> MetricInputs:
        calibration, key = self._calibration, self.key
        answers = [
            sample
            for batch, count in enumerate(key.counts)
            for sample in by_sample(list(key.answers[batch].values()), count)
        ]
        names = [calibration.origins[index].name for index in self._indices]
        return MetricInputs(calibration.samples, self._indices, names, self._labels, answers)

    @cached_property
    def reference(self) -> Grade:
        batches = range(len(self.batches))
        return self.grade([self.key.mark(b, list(self.key.answers[b].values())) for b in batches])

    def grade(self, batches: Sequence[Marks]) -> Grade:
        distance, points, outputs = zip(*batches, strict=True)
        flat = [sample for batch in outputs for sample in batch]
        marks = Marks(np.concatenate(distance), np.concatenate(points), flat)
        score = self._inputs.score(self._metric, flat) if self._metric else marks.points.mean()
        return Grade(float(score), marks)

    def sit(self, session: Runner) -> Grade:
        """Grade a whole model."""
        feeds = self.batches
        return self.grade([self.key.mark(b, session.run(feeds[b])) for b in range(len(feeds))])

    def rank(self, grade: Grade) -> tuple[float, float]:
        """Return a key that sorts the best model first."""
        return -grade.score if self.has_truth else 0.0, grade.distance

    def figure(self, rank: Sequence[float]) -> float:
        """Return the `criterion`'s value in a rank."""
        return -rank[0] if self.has_truth else rank[1]

    def closeness(self, grade: Grade) -> tuple[float | None, float | None]:
        """Return the distance from float as KL for class scores, or else as signal-to-noise."""
        return (grade.distance, None) if self.key.right else (None, decibels(grade.distance))

    def drop(self, grade: Grade) -> Drop:
        error = self._standard_error(self.reference, grade)
        points = self.reference.score - grade.score
        return Drop(points, _INTERVAL * error, self.measure, self.samples)

    def improves(self, new: Grade, old: Grade, looks: int = 1) -> bool:
        """Say whether `new` is better by more than chance: in points, or else in distance.

        The more `looks` these samples are asked for, the clearer each gain must be (Bonferroni).
        """
        clear, usual = (NormalDist().inv_cdf(1 - _CHANCE / count) for count in (looks, 1))
        # Square roots keep a few far samples from deciding.
        gains = np.sqrt(old.marks.distance.clip(0)) - np.sqrt(new.marks.distance.clip(0))
        closer = new.distance < old.distance and gains.mean() > clear * _error_of_mean(gains)
        if not self.has_truth:
            return bool(closer)
        gain, error = new.score - old.score, self._standard_error(new, old)
        return bool(gain > clear * error or (closer and gain >= -usual * error))

    def _standard_error(self, first: Grade, second: Grade) -> float:
        """Return the standard error of the difference in points."""
        if not self._metric:
            error = _error_of_mean(first.marks.points - second.marks.points)
            # Seeing no sample change its class does not show that none ever would.
            return error if self.measure == "noise" else math.hypot(error, 100 / self.samples)
        folds = min(_FOLDS, self.samples)
        gaps = []
        for fold in range(folds):  # The jackknife: leave out one fold at a time.
            kept = [index for index in range(self.samples) if index % folds != fold] or [0]
            a, b = (
                self._inputs.score(self._metric, x.marks.outputs, kept) for x in (first, second)
            )
            gaps.append(a - b)
        return float(np.std(gaps) * math.sqrt(folds - 1))


def _error_of_mean(values: np.ndarray) -> float:
    return float(values.std() / math.sqrt(max(len(values) - 1, 1)))
