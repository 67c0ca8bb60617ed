"""The user's own metric: find it, and call it with what it needs."""

import inspect
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte._support.spill import FeedBuffer
from halfbyte.data.targets import Boxes, Target

Column = np.ndarray | list[np.ndarray]
Outputs = Sequence[list[np.ndarray]]  # By sample.


class Truth:
    """What a metric may compare outputs with. Everything has one entry per sample.

    `names` are image paths, or positions in the data. `labels` are class numbers, and None if the
    data has none.
    """

    def __init__(self, source: "BoundMetric", rows: Sequence[int]) -> None:
        self._source, self._rows = source, rows
        self.names = [source.names[row] for row in rows]
        self.labels = None if source.labels is None else source.labels[list(rows)]

    @cached_property
    def targets(self) -> Column | list[Boxes] | None:
        """Any other labels: an array, or a list of `Boxes` in the input's pixels."""
        if (targets := self._source.targets) is None:
            return None
        values: list[Any] = [targets[row].value for row in self._rows]
        return values if isinstance(values[0], Boxes) else columns([[x] for x in values])[0]

    @cached_property
    def inputs(self) -> list[Column]:
        """The model's inputs, in the form of the outputs."""
        feeds = (self._source.samples[self._source.indices[row]] for row in self._rows)
        return columns([by_sample(list(sample.values()), 1)[0] for sample in feeds])

    @cached_property
    def reference(self) -> list[Column] | None:
        """The float model's outputs, if it was given."""
        answers = self._source.answers
        return columns([answers[row] for row in self._rows]) if answers else None


Metric = Callable[[list[Column], Truth], float]


@dataclass(frozen=True)
class BoundMetric:
    """A metric with its samples, which `indices` places in `samples`. `answers` are the float
    model's outputs for each, if it was given."""

    function: Metric
    samples: FeedBuffer
    indices: Sequence[int]
    names: Sequence[str | int]
    labels: np.ndarray | None
    answers: Outputs
    targets: Sequence[Target] | None = None

    def score(self, outputs: Outputs, rows: Sequence[int] | None = None) -> float:
        rows = range(len(outputs)) if rows is None else rows
        try:
            score = float(self.function(columns([outputs[row] for row in rows]), Truth(self, rows)))
        except Exception as error:  # The user's code runs here.
            raise HalfbyteError(
                f"the metric failed with {type(error).__name__}: {brief(error)}; it must take "
                "(outputs, truth) and return one number"
            ) from error
        if not math.isfinite(score):
            raise HalfbyteError(f"the metric returned {score}; it must return a finite number")
        return score


def by_sample(outputs: Sequence[np.ndarray], count: int) -> list[list[np.ndarray]]:
    """Split a batch's outputs. A single sample gets the whole of an output with no batch axis."""
    return [[y[row] if y.shape[:1] == (count,) else y for y in outputs] for row in range(count)]


def columns(samples: Sequence[list[np.ndarray]]) -> list[Column]:
    """Return each output as one array, or as a list by sample if its shape varies."""
    return [
        np.stack(column) if len({x.shape for x in column}) == 1 else [x.copy() for x in column]
        for column in zip(*samples, strict=True)
    ]


def metric_files(metric: Any) -> list[Path]:
    """Return the file that holds a metric, which is a function or the name of one."""
    files = []
    if isinstance(metric, str):
        source = metric.rpartition(":")[0]
        files = [source, f"{source.replace('.', '/')}.py"]
        metric = sys.modules.get(source)
    with suppress(OSError, TypeError):
        files.append(inspect.getfile(metric))
    return [Path(file).absolute() for file in files if Path(file).is_file()]


def metric_identity(metric: Metric | None) -> str:
    """Return the metric's name, and the text of its file if it has one."""
    code: Any = metric if inspect.isroutine(metric) else type(metric)
    return code.__qualname__ + "".join(x.read_text(errors="replace") for x in metric_files(code))


def load_metric(metric: Any) -> Metric | None:
    """Return a callable as it is, and find one named as `module:function` or `file.py:function`."""
    if isinstance(metric, str):
        source, _, function = metric.rpartition(":")
        if not source:
            raise HalfbyteError(f"--metric is '{metric}'; give MODULE:FUNCTION or FILE.py:FUNCTION")
        is_file = source.endswith(".py")
        sys.path.insert(0, folder := str(Path(source).parent if is_file else Path.cwd()))
        try:
            metric = runpy.run_path(source)[function] if is_file else resolve_name(metric)
        except Exception as error:  # The user's code runs here.
            raise HalfbyteError(
                f"cannot load --metric {metric}: {type(error).__name__}: {brief(error)}; check "
                "the name"
            ) from error
        finally:
            sys.path.remove(folder)
    if metric is not None and not callable(metric):
        raise HalfbyteError("--metric is not a function; give one that takes (outputs, truth)")
    return metric
