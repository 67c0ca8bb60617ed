"""Numbers that are the answer as they stand: landmarks, angles, depths or a sensor's forecast."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.targets import Target
from halfbyte.tasks.signal import Signal, channel_spreads
from halfbyte.tasks.task import Columns, Evidence, Outputs, Truth, array_of
from halfbyte.tasks.vectors import are_coordinates


@dataclass(frozen=True, eq=False)
class Regress(Signal):
    """The metric is the mean absolute error, in the output's own units."""

    name, distance, measured = "regress", "loss", True
    metric, labelled_metric = "mean error from float", "mean error"
    units: ClassVar = {
        "mean error": "in mean error, in the output's units",
        "mean error from float": "in mean error from float, in the output's units",
    }

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        if (y := seen.output) is None:
            return None
        targets, vectors = seen.targets, seen.vectors
        if targets is not None and targets.shape[1] == y[0].size:
            found = targets.dtype.kind == "f"
        else:
            found = seen.labels is None and vectors is not None and are_coordinates(vectors)
        return cls(channel_spreads(y)) if found or seen.named else None

    def takes(self, target: Target) -> bool:
        """A whole number may be a count, or a class that came with the samples."""
        size, floats = array_of(target).size, array_of(target).dtype.kind == "f"
        return size == self.spreads.size or (size > 0 and floats)

    def compare(
        self, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        right = stacked(truth, got[0]) if truth else (wanted or got)[0]
        errors = np.abs(got[0].astype(np.float64) - right)
        return {"points": -errors.reshape(samples, -1).mean(1)}

    def points(self, columns: Columns) -> np.ndarray:
        return columns["points"]

    def score(self, columns: Columns) -> float:
        return abs(self.merit(columns))


def stacked(truth: Truth, output: np.ndarray) -> np.ndarray:
    """Return targets in the shape of the output that they are for."""
    for target in truth:
        if array_of(target).size != output[0].size:
            raise HalfbyteError(
                f"{target.source} has shape {list(array_of(target).shape)}, and the model gives "
                f"{list(output.shape[1:])}; give targets in the shape of the output"
            )
    return np.stack([array_of(x).reshape(output.shape[1:]) for x in truth])
