"""The one evaluator: outputs and a task in, a score with its uncertainty out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple, TypedDict

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.text import decimals
from halfbyte.scoring.noise import Sums, decibels, sample_errors
from halfbyte.scoring.points import MetricPoints, Points, TaskPoints, error_of_mean
from halfbyte.scoring.user_metric import BoundMetric, by_sample
from halfbyte.tasks import Part, Tasks
from halfbyte.tasks.task import Columns, Outputs, Truth

_CHANCE = 1 / 20
_INTERVAL = 1.96
_FARTHEST = 1e9

# A batch's outputs, the reference's if there is one, the number of its samples, and their truth.
Compared = tuple[Outputs, Outputs | None, int, Truth | None]


@dataclass(frozen=True)
class Scores:
    """A figure is None where it does not apply. Percentages run to 100.

    `kl` is the mean KL(reference ‖ model) of class scores in nats. `snr_db` is the lowest of the
    outputs' signal-to-noise ratios, where the signal is the reference's variance.
    `measure` names the `metric`, which is the `task`'s own unless the user gave one.
    """

    samples: int
    top1: float | None = None
    reference_top1: float | None = None
    agreement: float | None = None
    kl: float | None = None
    snr_db: float | None = None
    metric: float | None = None
    reference_metric: float | None = None
    measure: str | None = None
    task: str | None = None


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
    """`columns` is by part of the tasks, and `errors` the mean squared error by output and sample.
    `outputs` is by sample. `sources` says for each part where any labels came from."""

    columns: list[Columns]
    errors: np.ndarray
    sums: list[Sums]
    outputs: list[list[np.ndarray]]
    sources: list[str | None]


@dataclass(frozen=True)
class Evaluator:
    """Reduces a batch to a few numbers for each sample, unless a metric needs all the outputs.

    `selected` says which outputs follow a selection.
    """

    tasks: Tasks
    selected: Sequence[bool] = ()
    keeps_outputs: bool = False

    def compare(
        self, got: Outputs, wanted: Outputs | None, samples: int, truth: Truth | None = None
    ) -> BatchResult:
        """A reference is evaluated by giving its outputs as both `got` and `wanted`."""
        if wanted is not None and len(got) != len(wanted):
            raise HalfbyteError("the two models have different outputs; check the reference")
        compared = () if wanted is None or wanted is got else wanted
        errors, sums = np.zeros((len(got), samples)), []
        for index, theirs in enumerate(compared):
            squares = sample_errors(got[index], theirs, samples, any(self.selected[index:][:1]))
            sums.append(Sums.of(got[index], theirs, squares))
            errors[index] = squares * samples / max(sums[-1].size, 1)
        # The truth is that of the first task which takes such labels.
        owner = next((x for x in self.tasks.parts if truth and x.task.takes(truth[0])), None)
        truths = [truth if part is owner else None for part in self.tasks.parts]
        columns = [
            self._columns(part, got, wanted, own, samples)
            for part, own in zip(self.tasks.parts, truths, strict=True)
        ]
        kept = by_sample(got, samples) if self.keeps_outputs else []
        return BatchResult(
            columns, errors, sums, kept, [x[0].source if x else None for x in truths]
        )

    def _columns(
        self, part: Part, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        if wanted is None and not truth:
            return {}
        task, ours = part.task, part.of(got)
        theirs = None if wanted is None else ours if wanted is got else part.of(wanted)
        with np.errstate(all="ignore"):  # A model that has collapsed may give anything.
            columns = dict(task.compare(ours, theirs, truth, samples))
            paired = not any(self.selected[k] for k in part.outputs if k < len(self.selected))
            plain = paired and all(y.dtype.kind == "f" and len(y) == samples for y in ours)
            if theirs is not None and theirs is not ours and plain and task.distance not in columns:
                columns[task.distance] = task.losses(ours, theirs, samples)
        return columns

    def evaluate(self, batches: Iterable[Compared]) -> "Evaluation":
        """Evaluate a stream of outputs, and with it the reference."""
        ours, theirs = [], []
        for got, wanted, samples, truth in batches:
            ours.append(self.compare(got, wanted, samples, truth))
            theirs += [] if wanted is None else [self.compare(wanted, wanted, samples, truth)]
        return Evaluation(self.tasks, ours, Evaluation(self.tasks, theirs) if theirs else None)


class Evaluation:
    """One model's results on some samples, beside the `reference`'s. Points are those of the user's
    `metric`, if there is one, and otherwise the leading task's own."""

    def __init__(
        self,
        tasks: Tasks,
        batches: Sequence[BatchResult],
        reference: "Evaluation | None" = None,
        metric: BoundMetric | None = None,
    ) -> None:
        self.tasks, self.batches, self.reference, self._metric = tasks, batches, reference, metric
        self.sums = [sum(own, Sums()) for own in zip(*(x.sums for x in batches), strict=True)]
        errors = np.concatenate([batch.errors for batch in batches], 1)
        self.samples = errors.shape[1]
        powers = [own.power for own in self.sums] or [0] * len(errors)
        shares = [row / (power or math.inf) for row, power in zip(errors, powers, strict=True)]
        self.parts = []
        for index, (task, outputs) in enumerate(tasks.parts):
            own = [batch.columns[index] for batch in batches]
            names = set.intersection(*map(set, own))
            columns = {name: np.concatenate([x[name] for x in own]) for name in names}
            columns.setdefault(task.distance, np.mean([shares[k] for k in outputs], 0))
            self.parts.append(TaskPoints(task, columns, batches[0].sources[index]))
        kept = [sample for batch in batches for sample in batch.outputs]
        self._points: Points = MetricPoints(metric, kept) if metric else self.parts[0]

    def with_metric(self, metric: BoundMetric | None) -> "Evaluation":
        reference = self.reference and self.reference.with_metric(metric)
        return Evaluation(self.tasks, self.batches, reference, metric)

    @property
    def measure(self) -> str:
        """What points are."""
        return self._points.measure

    @property
    def criterion(self) -> str:
        """What models are ranked by."""
        return self.measure if self.has_truth else self.tasks.lead.distance

    @property
    def has_truth(self) -> bool:
        """Whether points say more than the distance from float does."""
        return self._points.has_truth

    @property
    def score(self) -> float:
        return self._points.score

    @property
    def reference_score(self) -> float:
        return (self.reference or self).score

    @property
    def rank(self) -> tuple[float, float]:
        """A key that sorts the best model first."""
        return -self._points.merit if self.has_truth else 0.0, float(self.distances.mean())

    def figure(self, rank: Sequence[float] | None = None) -> float:
        """Return the `criterion`'s value, in this rank or in another on the same samples."""
        points, distance = rank or self.rank
        return (
            (-points if self._points.merit == self.score else points)
            if self.has_truth
            else distance
        )

    @cached_property
    def distances(self) -> np.ndarray:
        """Each sample's loss, over all outputs."""
        losses = sum(part.columns[part.task.distance] for part in self.parts)
        return np.nan_to_num(losses, nan=_FARTHEST).clip(max=_FARTHEST)

    def check_labels(self) -> None:
        for part in (self.reference or self).parts:
            if part.source is not None:
                part.task.check_labels(part.columns, part.source)

    def scores(self) -> Scores:
        lead = self.parts[0]
        found = lead.task.figures(lead.columns)
        if self.reference and "top1" in found:
            found["reference_top1"] = self.reference.parts[0].score
        if any(own.size for own in self.sums):
            found["snr_db"] = self._snr_db
        names: dict[str, Any] = {"task": self.tasks.names}
        if self._metric or (lead.task.measured and (self.sums or lead.has_truth)):
            found["metric"], names["measure"] = self.score, self.measure
            found |= {"reference_metric": self.reference_score} if self.reference else {}
        names |= {name: float(x) for name, x in found.items()}
        return Scores(self.samples, **names)

    def closeness(self) -> tuple[float | None, float | None]:
        """Return the distance from float as KL where the task has one, or else in decibels."""
        lead = self.parts[0]
        kl = lead.task.figures(lead.columns).get("kl")
        return (float(kl), None) if kl is not None else (None, self._snr_db)

    @property
    def _snr_db(self) -> float:
        return decibels(max((own.noise_share for own in self.sums if own.size), default=0))

    def drop(self) -> Drop:
        """Return the drop in the user's metric, or else the largest in any task's own."""
        reference = self.reference or self
        pairs: list[tuple[Points, Points]] = [(self._points, reference._points)]
        if not self._metric:
            others = zip(self.parts[1:], reference.parts[1:], strict=True)
            pairs += [x for x in others if x[0].task.measured or not self.tasks.lead.measured]
        ours, theirs = max(pairs, key=lambda pair: pair[1].merit - pair[0].merit)
        drop = self._drop(ours, theirs)
        # A guess stands unless its other reading loses more than the whole interval allows for.
        for own, exact in () if self._metric else zip(self.parts, reference.parts, strict=True):
            if (other := own.task.otherwise) and other.distance in own.columns:
                second = self._drop(own.read_as(other), exact.read_as(other))
                drop = second if second["points"] > drop["points"] + drop["uncertainty"] else drop
        return drop

    def _drop(self, ours: Points, theirs: Points) -> Drop:
        points, spread = theirs.merit - ours.merit, _INTERVAL * ours.standard_error(theirs)
        return Drop(points=points, uncertainty=spread, measure=ours.measure, samples=self.samples)

    def improves(self, old: "Evaluation", looks: int = 1) -> bool:
        """Say whether this is better by more than chance: in points, or else in distance.

        The more `looks` these samples are asked for, the clearer each gain must be (Bonferroni).
        """
        clear, usual = (NormalDist().inv_cdf(1 - _CHANCE / count) for count in (looks, 1))
        # Square roots keep a few far samples from deciding.
        gains = np.sqrt(old.distances.clip(0)) - np.sqrt(self.distances.clip(0))
        closer = self.rank[1] < old.rank[1] and gains.mean() > clear * error_of_mean(gains)
        if not self.has_truth:
            return bool(closer)
        gain, error = (
            self._points.merit - old._points.merit,
            self._points.standard_error(old._points),
        )
        return bool(gain > clear * error or (closer and gain >= -usual * error))


def unmet(most: float, circumstance: str, nearest: Drop) -> HalfbyteError:
    """Return the error for a `--max-drop` that even the `nearest` drop found exceeds."""
    digits = decimals(nearest["points"])
    return HalfbyteError(
        f"--max-drop {most:g} cannot be met {circumstance}; the nearest that can is "
        f"{math.ceil(nearest['points'] * 10**digits) / 10**digits:g} "
        f"(± {nearest['uncertainty']:.{digits}f} on {nearest['samples']} samples)"
    )
