"""Try changes to one layer over many batches, running only what comes after it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from halfbyte._support.spill import FeedBuffer
from halfbyte.engine.pieces import KernelLoader, kernels_are_ready, kernels_cover
from halfbyte.format.pieces import Piece, Runnable, in_runtime
from halfbyte.format.records import LAYER_OPERATORS, ActivationGrid, Quantization, QuantizedLayer
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import SEQUENCE_MAKERS, constant, is_op, name_of, reads
from halfbyte.onnxkit.variation import seeded

ENGINE = "engine"

# A stage ends before the layer that would take it past this many weights.
_STAGE_WEIGHTS = 1 << 21

Result = TypeVar("Result")
Stage = Callable[[Feeds], Feeds]


@dataclass(frozen=True)
class Trial:
    """A record to try in a layer, and a grid for its input if it is to get a new one."""

    record: QuantizedLayer
    input_grid: ActivationGrid | None = None


def fastest_device(network: Quantization, accelerator: Any) -> Any:
    """Choose by a fixed rule, so that runs repeat: the engine, if it covers every node."""
    if accelerator is not None:
        return accelerator
    return ENGINE if kernels_cover(network) else None


class Rerunner:
    """Keeps, for every batch, the values that cross one cut through the graph.

    What follows the cut runs in stages, and a trial loads only the first of them anew.
    `device` is where they run: ENGINE, a torch device that simulates them, or None for ONNX
    Runtime. Each batch runs on one thread, so results do not depend on `threads`.
    """

    def __init__(
        self,
        network: Quantization,
        batches: FeedBuffer,
        threads: int,
        device: Any,
    ) -> None:
        if device == ENGINE and not kernels_are_ready():  # Another machine may have chosen it.
            device = None
        self._is_random = bool(fixed := seeded(network.model))
        self.network = network = replace(
            network, model=fixed or network.model, layers=dict(network.layers)
        )
        self._batches, self._threads, self._device = batches, threads, device
        self._nodes = list(network.model.graph)
        self._places = {name_of(node): place for place, node in enumerate(self._nodes)}
        self._outputs = [name_of(value) for value in network.model.graph.outputs]
        scalar = (name for name, grid in network.activations.items() if grid.per_tensor)
        self._coded = set(scalar) - set(self._outputs)
        self._sequences = [
            (place, max(self._places.get(name_of(x), len(self._nodes)) for x in readers))
            for place, node in enumerate(self._nodes)
            if is_op(node, *SEQUENCE_MAKERS) and (readers := node.outputs[0].consumers())
        ]
        self._kernels = KernelLoader()
        self._edges = self._stage_edges()
        self._stages: dict[tuple[int, int], Stage] = {}
        self.rewind()

    def rewind(self) -> None:
        self._place, self._live = 0, self._batches

    def accept(self, layer: str, record: QuantizedLayer) -> None:
        """Make a record part of the network. The cut must not be past its layer."""
        self.network.layers[layer], place = record, self._places[layer]
        self._stages = {s: x for s, x in self._stages.items() if not s[0] <= place < s[1]}

    def run(
        self, layer: str, trials: Iterable[Trial], finish: Callable[[int, list[np.ndarray]], Result]
    ) -> list[list[Result]]:
        """Return `finish(batch number, outputs)` for each trial and batch."""
        place = self._places[layer]
        self._advance(self._cuttable(place))
        spans = self._spans(self._place, len(self._nodes))
        source = name_of(self._nodes[place].inputs[0])
        later = [self._stage(span) for span in spans[1:]]

        def attempt(first: Stage, index: int) -> Result:
            return finish(index, self._finished([first, *later], self._live[index]))

        pool = ThreadPoolExecutor(self._threads)
        try:
            done: list[list[Result]] = []
            running: list[Iterator[Result]] = []
            for trial in trials:  # One trial loads while the one before it runs.
                grid = {source: trial.input_grid} if trial.input_grid else {}
                tried = Quantization(
                    self.network.model,
                    self.network.layers | {layer: trial.record},
                    self.network.activations | grid,
                )
                first, count = self._open(tried, spans[0], self._live[0]), len(self._live)
                started = pool.map(attempt, [first] * count, range(count))
                done, running = done + [list(results) for results in running], [started]
            return done + [list(results) for results in running]
        finally:
            pool.shutdown(cancel_futures=True)

    def whole(self, finish: Callable[[int, list[np.ndarray]], Result]) -> list[Result]:
        """Return `finish(batch number, outputs)` for each batch, of the network as it stands."""
        stage = self._open(self.network, (0, len(self._nodes)))

        def attempt(index: int) -> Result:
            return finish(index, self._finished([stage], self._batches[index]))

        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(attempt, range(len(self._batches))))

    def _finished(self, stages: Iterable[Stage], values: Feeds) -> list[np.ndarray]:
        values = _through(stages, values)
        return [np.atleast_1d(values[name]) for name in self._outputs]

    def _cuttable(self, place: int) -> int:
        """A piece's inputs are tensors, so a cut moves to before any sequence that crosses it."""
        while starts := [first for first, last in self._sequences if first < place <= last]:
            place = min(starts)
        return place

    def _stage_edges(self) -> list[int]:
        edges, held = {0, len(self._nodes)}, 0
        for place, node in enumerate(self._nodes if self._device != ENGINE else ()):
            if is_op(node, *LAYER_OPERATORS):
                record = self.network.layers.get(name_of(node))
                weight = record.codes if record else constant(node.inputs[1])
                size = 0 if weight is None else weight.size
                if held + size > _STAGE_WEIGHTS:
                    edges.add(self._cuttable(place))
                    held = 0
                held += size
        return sorted(edges)

    def _spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        return list(pairwise([start, *(x for x in self._edges if start < x < stop), stop]))

    def _needed(self, place: int) -> set[str]:
        """Return the values that are read from `place` on."""
        return {*self._outputs, *(name_of(x) for node in self._nodes[place:] for x in reads(node))}

    def _advance(self, place: int) -> None:
        if place < self._place:
            self.rewind()
        if place > self._place:
            stages = [self._stage(span) for span in self._spans(self._place, place)]
            old, new = self._live, FeedBuffer(self._batches.budget)
            with ThreadPoolExecutor(self._threads) as pool:
                for start in range(0, len(old), self._threads):  # Results never pile up.
                    indices = range(len(old))[start : start + self._threads]
                    new.extend(pool.map(lambda index: _through(stages, old[index]), indices))
            self._place, self._live = place, new

    def _stage(self, span: tuple[int, int]) -> Stage:
        """Return the nodes of a span as they stand. Those between two edges stay loaded."""
        if not set(span) <= set(self._edges):
            return self._open(self.network, span)
        if span not in self._stages:
            self._stages[span] = self._open(self.network, span)
        return self._stages[span]

    def _open(
        self, network: Quantization, span: tuple[int, int], example: Feeds | None = None
    ) -> Stage:
        """Return a function from the values that cross a span's start to those at its end."""
        nodes, needed = self._nodes[slice(*span)], self._needed(span[1])
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        wanted = [value for value in made if value.name in needed]
        if not wanted:
            return lambda values: values
        read = dict.fromkeys(value for node in nodes for value in reads(node))
        inputs = [value for value in read if value not in made and not value.is_initializer()]
        coded = () if self._device == ENGINE else self._coded
        piece = Piece(network, [*map(name_of, inputs)], [*map(name_of, wanted)], coded, self._load)
        if example is not None:
            piece.prepare(example)
        return lambda values: {k: x for k, x in (values | piece.run(values)).items() if k in needed}

    def _load(self, piece: Quantization) -> Runnable:
        if self._is_random:  # Only loading a piece again restarts its generators.
            return lambda feeds: in_runtime(piece)(feeds)
        if self._device is None:
            return in_runtime(piece)
        if self._device != ENGINE:
            from halfbyte.simulate.simulation import Simulation

            return Simulation(piece, self._device).run
        return self._kernels.load(piece)


def _through(stages: Iterable[Stage], values: Feeds) -> Feeds:
    for stage in stages:
        values = stage(values)
    return values
