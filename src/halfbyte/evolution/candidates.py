"""Score candidates for one layer, here or on a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from halfbyte._support.spill import FeedBuffer
from halfbyte.format.records import Quantization, QuantizedLayer
from halfbyte.scoring.evaluator import BatchResult
from halfbyte.scoring.sample_set import Answers
from halfbyte.simulate.rerun import Rerunner, Trial


@dataclass(frozen=True)
class Change:
    """How a candidate differs from a layer's record: new codes at some places, and its bias."""

    layer: str
    places: np.ndarray
    codes: np.ndarray
    bias: np.ndarray

    @classmethod
    def between(cls, layer: str, old: QuantizedLayer, new: QuantizedLayer) -> "Change":
        places = np.flatnonzero(old.codes != new.codes).astype(np.uint32)
        return cls(layer, places, new.codes.ravel()[places], new.bias)

    def applied(self, record: QuantizedLayer) -> QuantizedLayer:
        codes = record.codes.copy()
        codes.put(self.places, self.codes)
        return replace(record, codes=codes, bias=self.bias)


class Scorer(Protocol):
    def results(self, changes: Sequence[Change]) -> list[list[BatchResult]]:
        """Return the results of each batch for each change. All change the same layer."""

    def accept(self, change: Change) -> None:
        """Make a change to the layer last scored part of the model."""


class LocalScorer:
    def __init__(
        self,
        network: Quantization,
        batches: FeedBuffer,
        answers: Answers,
        threads: int,
        device: Any = None,
    ) -> None:
        self._rerunner, self._answers = Rerunner(network, batches, threads, device), answers
        self._layer = ""

    def results(self, changes: Sequence[Change]) -> list[list[BatchResult]]:
        self._turn_to(changes[0].layer)
        record = self._rerunner.network.layers[self._layer]
        trials = (Trial(change.applied(record)) for change in changes)
        return self._rerunner.run(self._layer, trials, self._answers.compare)

    def accept(self, change: Change) -> None:
        self._turn_to(change.layer)
        record = self._rerunner.network.layers[change.layer]
        self._rerunner.accept(change.layer, change.applied(record))

    def _turn_to(self, layer: str) -> None:
        # Float results can depend on where earlier cuts fell, and a resumed run had none.
        if layer != self._layer:
            self._layer = layer
            self._rerunner.rewind()
