"""What a task provides, and the evidence by which it is recognised."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from halfbyte.data.targets import Boxes, Target

if TYPE_CHECKING:
    from torch import Tensor

# Figures by name, with one entry for each sample. Beside a reference, the `distance` is there.
Columns = Mapping[str, np.ndarray]
Outputs = Sequence[np.ndarray]
# A target for each sample. A class number is an array of no axes.
Truth = Sequence[Target]
Array = Any  # From NumPy or from torch.


def library(array: Array) -> Any:
    """Return NumPy or torch. Scoring needs no torch, so it is never imported here."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def array_of(target: Target) -> np.ndarray:
    """Return a target's numbers. Boxes give none."""
    return target.value if isinstance(target.value, np.ndarray) else np.zeros(0)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + library(x).exp(-x.clip(-60, 60)))


@dataclass(frozen=True)
class Evidence:
    """The float model's `outputs` for a few `samples`, with their `truth` if there is any.

    `pictures` is the input as [samples, channels, height, width], if it has that form. By output,
    `sigmoids` says whether it comes from one, and `selected` whether it follows a selection such as
    NMS. If the user has `named` the task, only the shapes need suit it.
    """

    outputs: Outputs
    samples: int
    pictures: np.ndarray | None = None
    truth: Truth | None = None
    sigmoids: Sequence[bool] = ()
    selected: Sequence[bool] = ()
    named: bool = False

    def only(self, indices: Sequence[int]) -> Evidence:
        flags = ([x[k] for k in indices if k < len(x)] for x in (self.sigmoids, self.selected))
        outputs = [self.outputs[k] for k in indices]
        return replace(self, outputs=outputs, sigmoids=next(flags), selected=next(flags))

    @property
    def output(self) -> np.ndarray | None:
        """The one output, if it has a row of numbers for each sample."""
        first, *others = self.outputs
        usable = first.dtype.kind == "f" and len(first) == self.samples and first.size
        return first if usable and not others and not any(self.selected) else None

    @property
    def vectors(self) -> np.ndarray | None:
        """The one output as [samples, values], if it has no other axis longer than one."""
        if (y := self.output) is None or max(y.shape[1:], default=1) != y[0].size:
            return None
        return y.reshape(len(y), -1).astype(np.float64)

    @property
    def targets(self) -> np.ndarray | None:
        """The truth as [samples, values], if it is arrays of one size."""
        values = [x.value for x in self.truth or () if isinstance(x.value, np.ndarray)]
        return np.stack([x.ravel() for x in values]) if len({x.size for x in values}) == 1 else None

    @property
    def labels(self) -> np.ndarray | None:
        """The truth, if it is a whole number for each sample."""
        x = self.targets
        return x[:, 0] if x is not None and x.dtype.kind in "iub" and x.shape[1] == 1 else None

    @property
    def expects_boxes(self) -> bool:
        """Whether the user has named the task, or the labels are boxes."""
        return self.named or any(isinstance(x.value, Boxes) for x in self.truth or ())


class Task(ABC):
    """What some of a model's outputs mean.

    `metric` names its score against the float model's answers, and `labelled_metric` that with
    labels. `units` says what a drop in either counts, where "points of …" would not. A task that is
    not `sure` was the best guess, and one that is not `measured` has no metric of its own.
    The loss of a `local` one lies on a few positions, which the fit then favours.
    A `thresholded` one has rare scores that users hold against a fixed level.
    """

    name: ClassVar[str]
    distance: ClassVar[str] = "loss"
    local: ClassVar[bool] = False
    thresholded: ClassVar[bool] = False
    noticeable: ClassVar[float] = 0.002  # A smaller loss is not worth an integer kernel.
    units: ClassVar[Mapping[str, str]] = {}
    metric: str
    labelled_metric: str | None = None
    classes: int | None = None
    sure: bool = True
    measured: bool = True
    otherwise: Task | None = None  # Another reading of a guess, whose drop must hold too.

    @classmethod
    @abstractmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        """Return the task, if all of these outputs together are of its kind."""

    def errors(self, got: Sequence[Array], wanted: Sequence[Array]) -> list[Array]:
        """Return the differences, weighted so that the loss is half their sum of squares.

        `divergence`, `probe` and `losses` follow from these, so a task gives this or all of those.
        """
        raise NotImplementedError

    def divergence(self, got: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
        """Return the loss summed over the samples, for gradients to lower."""
        return sum((x.square().sum() / 2 for x in self.errors(got, wanted)), got[0].new_zeros(()))

    def probe(self, outputs: Sequence[Tensor], noise: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a number whose gradient g has E[(g·δ)²] = 2·loss, for any small change δ.

        `noise` draws white noise in the shape of a tensor.
        """
        errors = self.errors(outputs, [y.detach() for y in outputs])
        return sum(((noise(x) * x).sum() for x in errors), outputs[0].new_zeros(()))

    def losses(self, got: Outputs, wanted: Outputs, samples: int) -> np.ndarray:
        """Return each sample's loss."""
        parts = self.errors(*([y.astype(np.float32, copy=False) for y in x] for x in (got, wanted)))
        return sum((np.square(x).reshape(samples, -1).sum(1) / 2 for x in parts), np.zeros(samples))

    def takes(self, target: Target) -> bool:
        """Say whether this is the kind of label that the task is scored on."""
        return False

    def compare(
        self, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        """Return what to keep of each sample, given the reference's outputs, the truth or both."""
        return {}

    def points(self, columns: Columns) -> np.ndarray | None:
        """Return each sample's share of `merit`, or None if that is no mean over samples."""
        return columns.get("points")

    def merit(self, columns: Columns) -> float:
        """Return the figure whose fall is the drop. Higher is better."""
        points = self.points(columns)
        assert points is not None
        return float(points.mean())

    def score(self, columns: Columns) -> float:
        """Return the metric as users know it."""
        return self.merit(columns)

    def figures(self, columns: Columns) -> dict[str, float]:
        """Return any further fields of `Scores`."""
        return {}

    def check_labels(self, columns: Columns, source: str) -> None:  # noqa: B027
        """Raise if the model's answers show that the labels in `source` do not suit it."""

    def least_error(self, columns: Columns, drop: float) -> float:
        """Return the standard error of a drop that the spread between samples does not show."""
        return 0.0

    def has_collapsed(self, columns: Columns) -> bool | None:
        """Say whether the answers are lost. None leaves that to the signal-to-noise ratio."""
        return None

    def answers(self, outputs: Outputs, samples: int) -> Sequence[Any] | None:
        """Return each sample's answer as people would look at it, if it has such a form."""
        return None


class LossOnly(Task):
    """Another task's loss, of which 0.01 is a point."""

    name, metric, measured = "loss", "loss", False
    units: ClassVar = {"loss": "hundredths of the task's loss"}

    def __init__(self, task: Task) -> None:
        self._task = task

    @classmethod
    def recognise(cls, seen: Evidence) -> None:
        return None

    def losses(self, got: Outputs, wanted: Outputs, samples: int) -> np.ndarray:
        return self._task.losses(got, wanted, samples)

    def points(self, columns: Columns) -> np.ndarray:
        return -100 * columns["loss"]


def objects(items: Sequence[Any]) -> np.ndarray:
    """Return a column of anything."""
    return np.fromiter(items, object, len(items))
