"""Layer fitness for a model that is already quantized: what each layer should have written."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from halfbyte.format.nodes import name_of, operand
from halfbyte.format.reader import read
from halfbyte.format.records import Quantization, QuantizedLayer
from halfbyte.format.writer import write
from halfbyte.graph.network import Network
from halfbyte.graph.simulation import Frontier, Simulation
from halfbyte.grid import code_limits
from halfbyte.methods.equalization import LEVELS
from halfbyte.methods.fitting import LayerFitness
from halfbyte.model import notes_of
from halfbyte.progress import Tracker
from halfbyte.workflows.calibration import Calibration
from halfbyte.workflows.evolving.pairing import adopt, pair_layers
from halfbyte.workflows.job import Job
from halfbyte.workflows.observation import Observations, observe
from halfbyte.workflows.settings import Settings
from halfbyte.workflows.walk import LayerTask, rows_wanted
from halfbyte.workflows.widths import WINOGRAD_ACTIVATION_BITS, WINOGRAD_CODE


class Evolved(NamedTuple):
    """`share` is the layer's error as a share of what it was, where that is known."""

    name: str
    record: QuantizedLayer
    share: float | None


class Coach:
    """`job` holds the float model and `start` the quantized one. Names are those of `start`."""

    def __init__(self, job: Job, start: Quantization) -> None:
        self.job, self.start = job, start
        self._nodes = {name_of(n): n for n in start.model.graph if n.name in start.layers}
        weights = {name: _without_factors(start.layers[name]) for name in self._nodes}
        self.pairs = pair_layers(weights, job.network.layers)

    @classmethod
    def of(
        cls,
        quantized: onnx.ModelProto,
        original: onnx.ModelProto,
        calibration: Calibration,
        device: torch.device,
        seed: int,
        progress: Tracker,
    ) -> "Coach":
        def new_job(scales: str) -> Job:
            network = Network(original, calibration.samples[0], device)
            return Job(network, calibration, Settings(seed=seed, scales=scales), progress)

        if notes_of(quantized):
            start = read(quantized)
        else:
            start = read(write(adopt(quantized, new_job("channel"))))
            start.notes |= {"float_bytes": original.ByteSize(), "real_samples": calibration.real}
        return cls(new_job(start.notes.get("settings", {}).get("scales", "channel")), start)

    @cached_property
    def _seen(self) -> Observations:
        return observe(self.job, {}, {layer: rows_wanted(layer) for layer in self.pairs.values()})

    def network(self, changed: Mapping[str, QuantizedLayer]) -> Quantization:
        return replace(self.start, layers={**self.start.layers, **changed})

    def limits(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the code limits by channel: no layer loses a kernel that it qualified for."""
        record, grid = self.start.layers[name], self.start.activations.get(self._input(name))
        reach = max(-int(record.codes.min()), int(record.codes.max()))
        low, high = code_limits(self.job.tensor(record.bits), reach > 64)
        low = low.minimum(self.job.tensor(record.codes).flatten(1).amin(1))  # `aciq` uses −128.
        narrow = grid is not None and grid.bits.max() <= WINOGRAD_ACTIVATION_BITS
        if narrow and reach <= WINOGRAD_CODE and self.pairs[name].suits_winograd:
            return low.clamp(min=-WINOGRAD_CODE), high.clamp(max=WINOGRAD_CODE)
        return low, high

    def task(self, name: str) -> LayerTask:
        job, layer, record = self.job, self.pairs[name], self.start.layers[name]
        before, after = (
            None if side is None else side.astype(np.float32) / LEVELS
            for side in (record.input_factors, record.output_factors)
        )
        factors = None if after is None else job.tensor(after)
        sensitivity = self._seen.sensitivities.get(layer.name)
        if sensitivity is not None and factors is not None:
            sensitivity = sensitivity * factors.square()
        grid = self.start.activations.get(self._input(name))
        return LayerTask(
            job,
            layer,
            *layer.rescaled(before, after),
            job.tensor(record.bits),
            self.limits(name),
            job.settings.scales,
            grid if record.integer else None,
            self._seen.targets[layer.name],
            factors,
            self._seen.coherence.get(layer.name, 1.0),
            sensitivity,
            None if record.offset is None else job.tensor(record.offset),
        )

    def fitness(self, name: str, changed: Mapping[str, QuantizedLayer]) -> LayerFitness | None:
        """Return one layer's fitness on the inputs that the model gives it as it now stands."""
        return self.task(name).fitness(self._inputs(self._frontier(self.network(changed)), name))

    def sweep(
        self, done: int, changed: Mapping[str, QuantizedLayer], effort: int | None
    ) -> Iterator[Evolved]:
        """Evolve each layer in the order they run, after the first `done`."""
        if done >= len(self._nodes):
            return
        network = self.network(changed)
        frontier = self._frontier(network)
        for step, name in enumerate(self._nodes):
            if step < done:
                deque(self._inputs(frontier, name), 0)
                continue
            old, task = self.start.layers[name], self.task(name)
            inputs = self._inputs(frontier, name)
            if fitness := task.fitness(inputs):
                fit = fitness.fit(self.job.settings.seed, task.unpack(old), effort)
                new, share = task.record(fit), fit.share_left
            else:
                new, share = task.fit(inputs), None
            network.layers[name] = replace(old, codes=new.codes, scale=new.scale, bias=new.bias)
            yield Evolved(name, network.layers[name], share)

    def _input(self, name: str) -> str:
        return name_of(self._nodes[name].inputs[0])

    def _frontier(self, network: Quantization) -> Frontier:
        simulation = Simulation(network, self.job.network.device)
        return Frontier(simulation, self.job.batches(), self.job.calibration.budget)

    def _inputs(self, frontier: Frontier, name: str) -> Iterator[Tensor]:
        return frontier.advance(operand(self._nodes[name], 0), self.start.layers[name].integer)


def _without_factors(record: QuantizedLayer) -> np.ndarray:
    """Return rows that point the same way as the float layer's."""
    rows = record.codes if record.offset is None else record.weight()
    if record.input_factors is None or len(record.input_factors) != rows.shape[1]:
        return rows
    return rows / record.input_factors.reshape(-1, *[1] * (rows.ndim - 2)).astype(np.float32)
