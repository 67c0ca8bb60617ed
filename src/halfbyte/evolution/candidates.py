"""Score candidates here or on a worker."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol

import numpy as np

from halfbyte._support.spill import FeedBuffer
from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.scoring.evaluator import BatchResult, Evaluation
from halfbyte.scoring.sample_set import Answers, SampleSet
from halfbyte.simulate.rerun import ENGINE, Rerunner, Trial, fastest_device


@dataclass(frozen=True)
class Change:
    """How a candidate differs from a layer's record: in what some weights store, and its bias."""

    layer: str
    places: np.ndarray
    stored: np.ndarray
    bias: np.ndarray

    @classmethod
    def between(cls, layer: str, old: QuantizedLayer, new: QuantizedLayer) -> "Change":
        places = np.flatnonzero(old.stored != new.stored).astype(np.uint32)
        return cls(layer, places, new.stored.ravel()[places], new.bias)

    def applied(self, record: QuantizedLayer) -> QuantizedLayer:
        stored = record.stored.copy()
        stored.put(self.places, self.stored)
        return replace(record.with_stored(stored), bias=self.bias)


@dataclass(frozen=True)
class Rescaling:
    """New scales and biases for a whole network, whose codes stay: each layer's two, and then each
    distinct grid's scale. Grids go by their contents, since writing renames their values."""

    arrays: Sequence[np.ndarray]

    @classmethod
    def between(cls, old: Quantization, new: Quantization) -> "Rescaling":
        layers = (new.layers[name] for name in sorted(old.layers))
        scales = {_key(grid): new.activations[name].scale for name, grid in old.activations.items()}
        arrays = [array for layer in layers for array in (layer.scale, layer.bias)]
        return cls([*arrays, *(scales[key] for key in sorted(scales))])

    def applied(self, network: Quantization) -> Quantization:
        arrays, layers = iter(self.arrays), dict(network.layers)
        for name in sorted(layers):
            layers[name] = replace(layers[name], scale=next(arrays), bias=next(arrays))
        old = network.activations
        scales = dict(zip(sorted(set(map(_key, old.values()))), arrays, strict=True))
        grids = {name: replace(grid, scale=scales[_key(grid)]) for name, grid in old.items()}
        return replace(network, layers=layers, activations=grids)


def _key(grid: ActivationGrid) -> tuple[bytes, ...]:
    return tuple(field.tobytes() for field in astuple(grid))


Candidate = Change | Rescaling


class Scorer(Protocol):
    def results(self, candidates: Sequence[Candidate]) -> list[list[BatchResult]]:
        """Return the results of each batch for each candidate. They are all rescalings, or all
        change the same layer."""

    def accept(self, change: Change) -> None:
        """Make a change to the layer last scored part of the model."""


@dataclass(frozen=True)
class Judge:
    """Some samples, and a scorer that runs candidates on them."""

    samples: SampleSet
    scorer: Scorer

    def evaluate(self, candidates: Sequence[Candidate]) -> list[Evaluation]:
        return [self.samples.evaluation(batches) for batches in self.scorer.results(candidates)]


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
        self._batches, self._threads, self._device = batches, threads, device
        self._layer = ""

    def results(self, candidates: Sequence[Candidate]) -> list[list[BatchResult]]:
        changes = [x for x in candidates if isinstance(x, Change)]
        if not changes:
            return [self._rescaled(x) for x in candidates if isinstance(x, Rescaling)]
        self._turn_to(changes[0].layer)
        record = self._rerunner.network.layers[self._layer]
        trials = (Trial(change.applied(record)) for change in changes)
        return self._rerunner.run(self._layer, trials, self._answers.compare)

    def _rescaled(self, rescaling: Rescaling) -> list[BatchResult]:
        network = rescaling.applied(self._rerunner.network)
        # What the engine has kernels for depends on the scales.
        device = fastest_device(network, None) if self._device == ENGINE else self._device
        return Rerunner(network, self._batches, self._threads, device).whole(self._answers.compare)

    def accept(self, change: Change) -> None:
        self._turn_to(change.layer)
        record = self._rerunner.network.layers[change.layer]
        self._rerunner.accept(change.layer, change.applied(record))

    def _turn_to(self, layer: str) -> None:
        # Float results can depend on where earlier cuts fell, and a resumed run had none.
        if layer != self._layer:
            self._layer = layer
            self._rerunner.rewind()
