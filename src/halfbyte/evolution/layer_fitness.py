"""Layer fitness for a model that is already quantized: what each layer should have written."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from torch import Tensor

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.evolution.pairing import adopt, pair_layers
from halfbyte.format.constants import contents
from halfbyte.format.integrity import notes_of
from halfbyte.format.reader import read
from halfbyte.format.records import Quantization, QuantizedLayer
from halfbyte.format.winograd import LARGEST_CODE, suits_winograd
from halfbyte.format.writer import write
from halfbyte.graph.channels import conversion, in_units
from halfbyte.graph.flow import steep_paths
from halfbyte.graph.layers import Layer
from halfbyte.graph.twins import alike, twin_layers
from halfbyte.methods.equalization import LEVELS
from halfbyte.methods.grid import code_limits
from halfbyte.onnxkit.nodes import ancestors, name_of, operand
from halfbyte.recipes.float_model import FloatModel
from halfbyte.recipes.layer_problem import LayerProblem, rows_wanted, trellis_rule
from halfbyte.recipes.observation import Observations, Observer
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.settings import FLOAT, Settings
from halfbyte.recipes.stages.rounding import nearest_layer
from halfbyte.recipes.stages.unexplored import unexplored_values
from halfbyte.simulate.frontier import Frontier
from halfbyte.simulate.simulation import Simulation


class Evolved(NamedTuple):
    """`share` is the layer's error as a share of what it was, where that is known."""

    name: str
    record: QuantizedLayer
    share: float | None


class LayerEvolution:
    """`plan` holds the float model and `start` the quantized one. Names are those of `start`."""

    def __init__(
        self,
        quantized: onnx.ModelProto,
        model: FloatModel,
        calibration: Calibration,
        seed: int,
        progress: Tracker,
    ) -> None:
        self._calibration, self._observer = (
            calibration,
            Observer(calibration, model.loss, seed, progress),
        )
        if notes_of(quantized):
            start = self.start = read(quantized)
        else:
            make = partial(
                Plan.made, calibration=calibration, observer=self._observer, progress=progress
            )
            start = self.start = read(write(adopt(quantized, model.network, make)))
            start.notes |= {"float_bytes": model.session.bytes, "real_samples": calibration.real}
        scales = start.notes.get("settings", {}).get("scales", "channel")
        self.plan = Plan.start(model.network, Settings(seed=seed, scales=scales))
        self._float = model.network
        self._nodes = {name_of(n): n for n in start.model.graph if n.name in start.layers}
        self._units = _added_conversions(self._nodes, self._float.layers)
        weights = {k: _without_factors(start.layers[k], self._units.get(k)) for k in self._nodes}
        self.pairs = pair_layers(weights, self._float.layers)
        self.float_names = {name: layer.name for name, layer in self.pairs.items()}

    @cached_property
    def _seen(self) -> Observations:
        rows = {layer: rows_wanted(layer) for layer in self.pairs.values()}
        return self._observer.observe(self._float, {}, rows)

    @cached_property
    def _unexplored(self) -> set[ir.Value]:
        return set().union(*unexplored_values(self._float, self._calibration).values())

    @cached_property
    def _leaders(self) -> dict[str, str]:
        """For a layer that shares its record with a twin that runs earlier, the name of that."""
        names = {layer: name for name, layer in self.pairs.items()}

        def record(layer: Layer) -> tuple[bytes, ...]:
            own = self.start.layers[names[layer]]
            return tuple(x.tobytes() for x in (own.codes, own.scale, own.bias))

        sets = twin_layers(self._float.graph, list(names), record)
        return {names[layer]: names[twins[0]] for twins in sets for layer in twins[1:]}

    @cached_property
    def _amplified(self) -> set[str]:
        """The layers that keep their trained zeros and bias, ahead of a logarithm or the like."""
        paths = steep_paths(self._float.graph, self._float.layers)
        before = ancestors(paths)
        return {
            name
            for name, layer in self.pairs.items()
            if layer.node in before
            and self.start.layers[name].bits.min() == 8
            and _is_rounded(self.plan, layer, self.start, name)
        }

    @cached_property
    def _held(self) -> set[str]:
        """The amplified layers, and those whose codes the file stores once for several places."""
        names = {layer: name for name, layer in self.pairs.items() if name not in self._leaders}
        sets = alike(names, lambda x: contents(self.start.layers[names[x]].codes))
        return self._amplified | {names[x] for same in sets if same[1:] for x in same}

    @cached_property
    def mutable(self) -> set[str]:
        """The layers that may change by themselves: no twins, and none that is held."""
        return set(self.pairs) - {*self._leaders, *self._leaders.values(), *self._held}

    def network(self, changed: Mapping[str, QuantizedLayer]) -> Quantization:
        return replace(self.start, layers={**self.start.layers, **changed})

    def limits(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the code limits by channel: no layer loses a kernel that it qualified for."""
        record, grid = self.start.layers[name], self.start.activations.get(self._input(name))
        codes = record.trellis.levels if record.trellis else record.codes
        reach = max(-int(codes.min()), int(codes.max()))
        bits = np.full_like(record.bits, 8) if record.trellis else record.bits
        low, high = code_limits(self._float.tensor(bits), reach > 64)
        low = low.minimum(self._float.tensor(record.codes).flatten(1).amin(1))  # `aciq` uses −128.
        layer, read = self.pairs[name], FLOAT if grid is None else int(grid.bits.max())
        if reach <= LARGEST_CODE and suits_winograd(layer.node, layer.kernel, read):
            return low.clamp(min=-LARGEST_CODE), high.clamp(max=LARGEST_CODE)
        return low, high

    def problem(self, name: str) -> LayerProblem:
        network, layer, record = self._float, self.pairs[name], self.start.layers[name]
        before, after = (
            None if side is None else side.astype(np.float32) / LEVELS
            for side in (record.input_factors, record.output_factors)
        )
        factors = None if after is None else network.tensor(after)
        sensitivity = self._seen.sensitivities.get(layer.name)
        if sensitivity is not None and factors is not None:
            sensitivity = sensitivity * factors.square()
        grid = self.start.activations.get(self._input(name))
        parameters = layer.rescaled(before, after)
        if name in self._units:
            parameters = in_units(layer, self._units[name][0], self._units[name][1], parameters)
        bits, limits, trellis = network.tensor(record.bits), self.limits(name), None
        if record.trellis:
            trellis = trellis_rule(layer, bits, record.trellis.levels, int(limits[1].max()))
        return LayerProblem(
            network,
            layer,
            *parameters,
            bits,
            limits,
            self.plan.settings.scales,
            grid if record.integer else None,
            self._seen.targets[layer.name],
            factors,
            self._seen.coherence.get(layer.name, 1.0),
            sensitivity,
            None if record.offset is None else network.tensor(record.offset),
            layer.input in self._unexplored,
            trellis=trellis,
        )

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
            old, problem = self.start.layers[name], self.problem(name)
            inputs = self._inputs(frontier, name)
            if name in self._leaders or name in self._held:
                deque(inputs, 0)
                new, share = network.layers[self._leaders.get(name, name)], None
            elif fitness := problem.fitness(inputs):
                fit = fitness.fit(self.plan.settings.seed, problem.unpack(old), effort)
                new, share = problem.record(fit), fit.share_left
            else:
                new, share = problem.fit(inputs, self.plan.settings.seed), None
            network.layers[name] = replace(
                old, codes=new.codes, scale=new.scale, bias=new.bias, trellis=new.trellis
            )
            frontier.simulation.set_layer(name, network.layers[name])
            yield Evolved(name, network.layers[name], share)

    def _input(self, name: str) -> str:
        return name_of(self._nodes[name].inputs[0])

    def _frontier(self, network: Quantization) -> Frontier:
        simulation = Simulation(network, self._float.device)
        return Frontier(
            simulation, self._float.batches(self._calibration), self._calibration.budget
        )

    def _inputs(self, frontier: Frontier, name: str) -> Iterator[Tensor]:
        return frontier.advance(operand(self._nodes[name], 0), self.start.layers[name].integer)


def _is_rounded(plan: Plan, layer: Layer, network: Quantization, name: str) -> bool:
    """Say whether `auto` gave the layer its nearest codes, since a fit would do harm."""
    record, method = network.layers[name], network.notes.get("settings", {}).get("method")
    return method == "auto" and np.array_equal(record.codes, nearest_layer(plan, layer, 8).codes)


def _added_conversions(nodes: Mapping[str, ir.Node], layers: list[Layer]) -> dict[str, np.ndarray]:
    """Return the [shift, unit] of each layer's input that the float model does not have too."""
    added = {}
    for layer in layers:
        found = conversion(nodes[layer.name].inputs[0]) if layer.name in nodes else None
        if found is not None and found.shape[1] == layer.groups * layer.weight.shape[1]:
            own = conversion(layer.input)
            if own is None or not np.array_equal(own, found):
                added[layer.name] = found
    return added


def _without_factors(record: QuantizedLayer, units: np.ndarray | None) -> np.ndarray:
    """Return rows that point the same way as the float layer's."""
    rows = record.codes if record.offset is None else record.weight()
    for factors in (record.input_factors, None if units is None else units[1]):
        if factors is not None and len(factors) == rows.shape[1]:
            rows = rows / factors.reshape(-1, *[1] * (rows.ndim - 2)).astype(np.float32)
    return rows
