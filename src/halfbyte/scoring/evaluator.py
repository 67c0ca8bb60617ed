"""The one evaluator: outputs and a task in, a score with its uncertainty out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from statistics import NormalDist
from typing import NamedTuple, TypedDict

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.scoring.noise import Sums, decibels, sample_errors
from halfbyte.scoring.user_metric import BoundMetric, by_sample
from halfbyte.tasks import recognise
from halfbyte.tasks.signal import Signal
from halfbyte.tasks.task import Columns, Task

_CHANCE = 1 / 20
_INTERVAL = 1.96
_FARTHEST = 1e9

# A batch's outputs, the reference's if there is one, and the number of its samples.
Compared = tuple[Sequence[np.ndarray], Sequence[np.ndarray] | None, int]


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


class Drop(TypedDict):
    """Points lost from float, with the half-width of their 95% interval."""

    points: float
    uncertainty: float
    measure: str
    samples: int


@dataclass(frozen=True)
class LayerSensitivity:
    """`drop` is in points, ± `uncertainty` at 95%. Class scores have a `kl`, others an `snr_db`."""

    name: str
    weights: int
    drop: float
    uncertainty: float
    kl: float | None
    snr_db: float | None


class BatchResult(NamedTuple):
    """`errors` is the mean squared error by output and sample. `outputs` is by sample."""

    columns: Columns
    errors: np.ndarray
    sums: list[Sums]
    outputs: list[list[np.ndarray]]


@dataclass(frozen=True)
class Evaluator:
    """Reduces a batch to a few numbers for each sample, unless a metric needs all the outputs.

    `selected` says which outputs follow a selection.
    """

    task: Task
    selected: Sequence[bool] = ()
    keeps_outputs: bool = False

    @classmethod
    def of(
        cls,
        outputs: Sequence[np.ndarray],
        samples: int,
        selected: Sequence[bool] = (),
        keeps_outputs: bool = False,
    ) -> "Evaluator":
        """Return the evaluator for a model whose first batch gave these outputs."""
        task = Signal() if any(selected) else recognise(outputs, samples)
        return cls(task, selected, keeps_outputs)

    def compare(
        self, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray] | None, samples: int
    ) -> BatchResult:
        if wanted is not None and len(got) != len(wanted):
            raise HalfbyteError("the two models have different outputs; check the reference")
        errors, sums = np.zeros((len(wanted or ()), samples)), []
        for index, theirs in enumerate(wanted or ()):
            squares = sample_errors(got[index], theirs, samples, any(self.selected[index:][:1]))
            sums.append(Sums.of(got[index], theirs, squares))
            errors[index] = squares * samples / max(sums[-1].size, 1)
        kept = by_sample(got, samples) if self.keeps_outputs else []
        return BatchResult(self.task.compare(got, wanted, samples), errors, sums, kept)


class Evaluation:
    """One model's results on some samples. Points are those of the user's `metric`, if there is
    one, and otherwise the task's own."""

    def __init__(
        self,
        task: Task,
        batches: Sequence[BatchResult],
        labels: np.ndarray | None = None,
        metric: BoundMetric | None = None,
    ) -> None:
        self.task, self.batches, self._metric = task, batches, metric
        self._labels = labels if task.labelled_metric else None
        self._outputs = [sample for batch in batches for sample in batch.outputs]
        self.sums = [sum(own, Sums()) for own in zip(*(x.sums for x in batches), strict=True)]
        self.columns = {
            name: np.concatenate([batch.columns[name] for batch in batches])
            for name in batches[0].columns
        }
        errors = np.concatenate([batch.errors for batch in batches], 1)
        self.samples = errors.shape[1]
        shares = [row / own.power for row, own in zip(errors, self.sums, strict=True) if own.power]
        self.columns["noise"] = sum(shares, np.zeros(self.samples)) / max(len(shares), 1)

    @classmethod
    def of(cls, batches: Iterable[Compared], labels: np.ndarray | None = None) -> "Evaluation":
        """Evaluate a stream of outputs, none of which follow a selection."""
        got, wanted, samples = next(batches := iter(batches))
        evaluator = Evaluator.of(wanted or got, samples)
        results = [evaluator.compare(got, wanted, samples), *starmap(evaluator.compare, batches)]
        return cls(evaluator.task, results, labels)

    def extended(self, batches: Iterable[Compared]) -> "Evaluation":
        return Evaluation(
            self.task, [*self.batches, *starmap(Evaluator(self.task).compare, batches)]
        )

    @property
    def measure(self) -> str:
        """What points are."""
        labelled = self._labels is not None and self.task.labelled_metric
        return "metric" if self._metric else labelled or self.task.metric

    @property
    def criterion(self) -> str:
        """What models are ranked by."""
        return self.measure if self.has_truth else self.task.distance

    @cached_property
    def score(self) -> float:
        return self._metric.score(self._outputs) if self._metric else float(self._points[0].mean())

    @property
    def reference_score(self) -> float:
        return self._metric.reference_score if self._metric else float(self._points[1].mean())

    @property
    def rank(self) -> tuple[float, float]:
        """A key that sorts the best model first."""
        return -self.score if self.has_truth else 0.0, float(self._distances.mean())

    def figure(self, rank: Sequence[float] | None = None) -> float:
        """Return the `criterion`'s value, in this rank or in another on the same samples."""
        points, distance = rank or self.rank
        return -points if self.has_truth else distance

    def check_labels(self) -> None:
        if self._labels is not None:
            self.task.check_labels(self.columns, self._labels)

    def scores(self) -> Scores:
        found = self.task.figures(self.columns, self._labels)
        if shares := [own.noise_share for own in self.sums if own.size]:
            found["snr_db"] = decibels(max(shares))
        if self._metric:
            found["metric"] = self.score
            found |= {"reference_metric": self.reference_score} if self.sums else {}
        return Scores(self.samples, **{name: float(value) for name, value in found.items()})

    def closeness(self) -> tuple[float | None, float | None]:
        """Return the distance from float as KL where the task has one, or else in decibels."""
        scores = self.scores()
        return (scores.kl, None) if scores.kl is not None else (None, scores.snr_db)

    def drop(self) -> Drop:
        ours, theirs = self._points
        error = (
            self._metric.standard_error(self._metric.answers, self._outputs)
            if self._metric
            else self._standard_error(theirs - ours)
        )
        points, spread = self.reference_score - self.score, _INTERVAL * error
        return Drop(points=points, uncertainty=spread, measure=self.measure, samples=self.samples)

    def improves(self, old: "Evaluation", looks: int = 1) -> bool:
        """Say whether this is better by more than chance: in points, or else in distance.

        The more `looks` these samples are asked for, the clearer each gain must be (Bonferroni).
        """
        clear, usual = (NormalDist().inv_cdf(1 - _CHANCE / count) for count in (looks, 1))
        # Square roots keep a few far samples from deciding.
        gains = np.sqrt(old._distances.clip(0)) - np.sqrt(self._distances.clip(0))
        closer = self.rank[1] < old.rank[1] and gains.mean() > clear * _error_of_mean(gains)
        if not self.has_truth:
            return bool(closer)
        error = (
            self._metric.standard_error(self._outputs, old._outputs)
            if self._metric
            else self._standard_error(self._points[0] - old._points[0])
        )
        gain = self.score - old.score
        return bool(gain > clear * error or (closer and gain >= -usual * error))

    @property
    def has_truth(self) -> bool:
        """Whether points say more than the distance from float does."""
        return self.measure != self.task.metric

    @cached_property
    def _points(self) -> tuple[np.ndarray, np.ndarray]:
        return self.task.points(self.columns, self._labels)

    @property
    def _distances(self) -> np.ndarray:
        return np.nan_to_num(self.columns[self.task.distance], nan=_FARTHEST).clip(max=_FARTHEST)

    def _standard_error(self, differences: np.ndarray) -> float:
        return math.hypot(_error_of_mean(differences), self.task.least_error(self.samples))


def _error_of_mean(values: np.ndarray) -> float:
    return float(values.std() / math.sqrt(max(len(values) - 1, 1)))


def unmet(most: float, circumstance: str, nearest: Drop) -> HalfbyteError:
    """Return the error for a `--max-drop` that even the `nearest` drop found exceeds."""
    return HalfbyteError(
        f"--max-drop {most:g} cannot be met {circumstance}; the nearest that can is "
        f"{math.ceil(nearest['points'] * 100) / 100:g} (± {nearest['uncertainty']:.2f} on "
        f"{nearest['samples']} samples)"
    )
