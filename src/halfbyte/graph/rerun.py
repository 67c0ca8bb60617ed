"""Try changes to one layer over many batches, running only what comes after it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from halfbyte.engine.lowering import WeightCache
from halfbyte.engine.operations import divide
from halfbyte.engine.runners import KernelRunner
from halfbyte.engine.target import TARGET
from halfbyte.format.nodes import SEQUENCE_MAKERS, is_op, name_of, reads
from halfbyte.format.pieces import Layout, cut, is_sizes
from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.format.writer import write
from halfbyte.runtime import Feeds, open_session
from halfbyte.storage import Budget, FeedShelf

ENGINE = "engine"

Result = TypeVar("Result")
Piece = Callable[[Feeds], Feeds]


@dataclass(frozen=True)
class Trial:
    """A record to try in a layer, and a grid for its input if it is to get a new one."""

    record: QuantizedLayer
    input_grid: ActivationGrid | None = None


def fastest_device(network: Quantization, accelerator: Any) -> Any:
    """Choose by a fixed rule, so that runs repeat: the engine, if it covers every node."""
    if accelerator is not None:
        return accelerator
    native = [segment.native for segment in divide(network, everywhere=True)] == [True]
    coded = any(name_of(value) in network.activations for value in network.model.graph.outputs)
    return ENGINE if TARGET.x86 and native and not coded else None


class Rerunner:
    """Keeps, for every batch, the values that cross one cut through the graph.

    `device` is where pieces run: ENGINE, a torch device that simulates them, or None for ONNX
    Runtime. Each batch runs on one thread, so results do not depend on `threads`.
    """

    def __init__(
        self, network: Quantization, batches: FeedShelf, budget: Budget, threads: int, device: Any
    ) -> None:
        self.network = replace(network, layers=dict(network.layers))
        self._batches, self._budget, self._threads, self._device = batches, budget, threads, device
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
        self._weights: WeightCache = {}
        self.rewind()

    def rewind(self) -> None:
        self._place, self._live = 0, self._batches

    def run(
        self, layer: str, trials: Iterable[Trial], finish: Callable[[int, list[np.ndarray]], Result]
    ) -> list[list[Result]]:
        """Return `finish(batch number, outputs)` for each trial and batch."""
        self._advance(self._places[layer])
        late = [name for name in self._outputs if name not in self._live.names]
        tail = self._cut(late)
        source = name_of(next(n for n in tail.model.graph if n.name == layer).inputs[0])

        def attempt(piece: Piece, index: int) -> Result:
            values = self._live[index]
            values |= piece(values)
            return finish(index, [np.atleast_1d(values[name]) for name in self._outputs])

        pool = ThreadPoolExecutor(self._threads)
        try:
            done: list[list[Result]] = []
            running: list[Iterator[Result]] = []
            for trial in trials:  # One trial loads while the one before it runs.
                grids = {source: trial.input_grid} if trial.input_grid else {}
                layers = tail.layers | {layer: trial.record}
                piece = self._open(Quantization(tail.model, layers, tail.activations | grids))
                count = len(self._live)
                started = pool.map(attempt, [piece] * count, range(count))
                done, running = done + [list(results) for results in running], [started]
            return done + [list(results) for results in running]
        finally:
            pool.shutdown(cancel_futures=True)

    def _advance(self, place: int) -> None:
        # A piece's inputs are tensors, so the cut moves to before any sequence that crosses it.
        while place and (
            starts := [first for first, last in self._sequences if first < place <= last]
        ):
            place = min(starts)
        if place < self._place:
            self.rewind()
        later = {name_of(value) for node in self._nodes[place:] for value in reads(node)}
        later.update(self._outputs)
        passed = (value for node in self._nodes[self._place : place] for value in node.outputs)
        if made := [name_of(value) for value in passed if value.name in later]:
            piece, old, new = self._open(self._cut(made)), self._live, FeedShelf(self._budget)

            def step(index: int) -> Feeds:
                values = old[index]
                return {name: x for name, x in (values | piece(values)).items() if name in later}

            with ThreadPoolExecutor(self._threads) as pool:
                for start in range(0, len(old), self._threads):  # Results never pile up.
                    new.extend(pool.map(step, range(len(old))[start : start + self._threads]))
            self._live = new
        self._place = place

    def _cut(self, outputs: Sequence[str]) -> Quantization:
        inputs: dict[str, Layout] = {name: self._live.layout(name) for name in self._live.names}
        for name, array in self._live[0].items():
            if is_sizes(array) and self._live.is_uniform(name):
                inputs[name] = array.dtype, array.shape
        return cut(self.network, inputs, outputs, () if self._device == ENGINE else self._coded)

    def _open(self, piece: Quantization) -> Piece:
        graph = piece.model.graph
        inputs, outputs = ([name_of(v) for v in side] for side in (graph.inputs, graph.outputs))
        if self._device == ENGINE:  # It takes and gives codes wherever there is a grid.
            (segment,) = divide(piece, everywhere=True)
            return KernelRunner(piece, segment, 1, None, self._weights).run
        if self._device is None:
            session = open_session(write(piece, packed=False).SerializeToString(), 1)

            def run(feeds: Feeds) -> list[np.ndarray]:
                return session.run(None, feeds)
        else:
            from halfbyte.graph.simulation import Simulation

            run = Simulation(piece, self._device).run
        return lambda values: dict(
            zip(outputs, run({name: values[name] for name in inputs}), strict=True)
        )
