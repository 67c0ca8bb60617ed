"""The one float pass over the samples. It keeps summaries and sampled rows, never whole tensors."""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

import torch
from torch import Tensor

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.frozen import ReadOnly
from halfbyte._support.heap import trimming
from halfbyte._support.progress import Tracker
from halfbyte._support.spill import MemoryBudget, SpillBuffer
from halfbyte.data.calibration import Calibration
from halfbyte.graph.executor import Executor
from halfbyte.graph.layers import Layer, as_rows
from halfbyte.graph.network import Network
from halfbyte.methods.ranges import Summary, lifted
from halfbyte.methods.sensitivity import coherent_energy, noise_like
from halfbyte.onnxkit.batching import sample_count
from halfbyte.onnxkit.nodes import known_name, name_of
from halfbyte.recipes.effort import Effort
from halfbyte.tasks import Tasks

_SUMMARY_ELEMENTS = 1 << 18
_SUMMARY_POSITIONS = 1024
_IDLE_SHARE = 0.1
# A position is drawn by this power of its squared gradient, plus this share of the mean. Drawn
# unevenly, more rows are needed to teach as much.
_FAVOUR, _EVEN_SHARE, _MORE_ROWS = 0.75, 0.3, 3
_MOST_OF_SHARE = 4  # Times its own share of the rows that one batch may get.


@dataclass(frozen=True)
class Watch:
    """An activation to summarise: its channel axis, the range outside which it is clamped, and the
    `slope` that its negative values meet."""

    axis: int | None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    slope: float = 1.0


@dataclass(frozen=True)
class Targets:
    """For each batch, some positions of a layer's output and the float rows there.

    `whole` has the size of each output that was taken whole, and None if any was not.
    """

    positions: SpillBuffer
    rows: SpillBuffer
    whole: set[tuple[int, ...] | None] = field(default_factory=set)


def joined_targets(parts: Sequence[Targets], budget: MemoryBudget) -> Targets:
    """Return the targets of several layers, one layer's batches after another's."""
    if len(parts) == 1:
        return parts[0]
    joined = Targets(
        SpillBuffer(budget), SpillBuffer(budget), {size for x in parts for size in x.whole}
    )
    for part in parts:
        for positions, rows in zip(part.positions, part.rows, strict=True):
            joined.positions.append(positions)
            joined.rows.append(rows)
    return joined


@dataclass(frozen=True)
class Observations(ReadOnly):
    """`summaries` is keyed by value name, the others by layer name.

    `coherence` is how much more a smooth error in the output costs than white noise. The
    `sensitivities` of output channels include it. All sensitivities are sums over `probed` samples.
    """

    summaries: Mapping[str, Summary] = field(default_factory=dict)
    targets: Mapping[str, Targets] = field(default_factory=dict)
    sensitivities: Mapping[str, Tensor] = field(default_factory=dict)
    coherence: Mapping[str, float] = field(default_factory=dict)
    probed: int = 0


class Observer:
    """Runs float models on the fitted samples. Asked the same twice in a row, it runs once."""

    def __init__(
        self,
        calibration: Calibration,
        loss: Tasks,
        seed: int,
        progress: Tracker,
        probed: int = Effort.probed,
    ) -> None:
        self._calibration, self.loss, self._seed = calibration, loss, seed
        self._progress, self._probed = progress, probed
        self._last: dict[object, Observations] = {}

    def on(self, calibration: Calibration) -> "Observer":
        """Return the same kind of observer for other samples."""
        other = copy.copy(self)
        other._calibration, other._last = calibration, {}
        return other

    def observe(
        self,
        network: Network,
        watched: Mapping[str, Watch],
        rows: Mapping[Layer, int] | None = None,
    ) -> Observations:
        """With `rows`, also keep that many output rows of each layer, and measure sensitivities on
        the first samples."""
        rows = rows or {}
        wiring = (tuple(map(name_of, (*node.inputs, *node.outputs))) for node in network.graph)
        key = *wiring, *watched.items(), *((layer.name, count) for layer, count in rows.items())
        if key not in self._last:
            self._last.clear()
            self._last[key] = self._run(network, watched, rows)
        return self._last[key]

    def _run(
        self, network: Network, watched: Mapping[str, Watch], rows: Mapping[Layer, int]
    ) -> Observations:
        calibration, executor = self._calibration, Executor(network.model, network.device)
        local = any(part.task.local for part in self.loss.parts)
        recorder, seen = _Recorder(calibration, self._seed, watched, rows, local), 0
        wanted = network.steady_outputs(also_selected=True)
        batches, total = network.batches(calibration), -(-len(calibration.fitted) // network.batch)
        for feeds in self._progress(trimming(batches), "Running the float model", total):
            measuring, count = seen < self._probed, sample_count(feeds, network.batch)
            recorder.start_batch(count, bool(rows) and measuring)
            probing = bool(rows) and (measuring or local)
            with torch.set_grad_enabled(probing):
                inputs = {name: recorder.see(name, x) for name, x in network.tensors(feeds).items()}
                outputs = executor.run(inputs, wanted, recorder.see)
                if probing:
                    recorder.probe(self.loss, list(outputs.values()))
            seen += count
        return recorder.result(network)


def _extremes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's least and greatest. Short rows are joined, to fill vectors."""
    joined = math.gcd(len(rows), 64) if rows.is_contiguous() else 1
    wide = rows.reshape(len(rows) // joined, -1)
    return wide.amin(0).view(joined, -1).amin(0), wide.amax(0).view(joined, -1).amax(0)


@dataclass
class _Statistics:
    """What has been gathered of one watched activation. `energy` is its squared gradient."""

    samples: list[Tensor] = field(default_factory=list)
    extremes: Tensor | None = None
    count: int = 0
    smoothness: float = 0.0
    energy: Tensor | None = None

    def summary(self, name: str, watch: Watch) -> Summary:
        if self.extremes is None:
            raise HalfbyteError(f"{name} is empty on every sample; give samples with more in them")
        if not self.extremes.isfinite().all():
            raise HalfbyteError(
                f"the float model gives NaN or infinity at {name}; check the samples' range"
            )
        least, most = self.extremes.clamp(*watch.bounds)
        values = torch.cat(self.samples).T.contiguous().clamp_(*watch.bounds)
        self.samples.clear()
        sensitivity = torch.ones_like(least)
        probed = self.energy is not None and bool(0 < self.energy.sum() < math.inf)
        if probed and self.energy is not None:
            sensitivity = lifted(self.energy, (most - least).square(), _IDLE_SHARE)
        return Summary(
            values, least, most, self.count, sensitivity, self.smoothness, probed, watch.slope
        )


class _Recorder:
    def __init__(
        self,
        calibration: Calibration,
        seed: int,
        watched: Mapping[str, Watch],
        rows: Mapping[Layer, int],
        local: bool,
    ) -> None:
        self._watched, self._rows, self._local = watched, rows, local
        self._mean_weights: dict[str, list[float]] = defaultdict(list)
        self._layers = {name_of(layer.output): layer for layer in rows}
        self._total, budget = len(calibration.fitted), calibration.budget
        self._generator = torch.Generator().manual_seed(seed)
        self._targets = {
            layer.name: Targets(SpillBuffer(budget), SpillBuffer(budget)) for layer in rows
        }
        self._probed = 0
        self._outputs: dict[str, Tensor] = {}
        self._seen: dict[str, _Statistics] = defaultdict(_Statistics)
        # By layer and batch: the output's squared gradient, its variance, and `coherent_energy`.
        self._probes: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)

    def start_batch(self, length: int, measuring: bool) -> None:
        self._share, self._measuring = length / self._total, measuring
        self._probed += length * measuring

    def see(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._watched and name not in self._layers:
            return tensor
        value, layer = tensor.detach(), self._layers.get(name)
        if name in self._watched:
            self._summarise(self._seen[name], as_rows(value, self._watched[name].axis))
        if layer and not (self._local and value.numel()):
            self._keep_rows(layer, value)
        if (self._measuring or (layer and self._local)) and value.numel():
            tensor.requires_grad_().register_hook(partial(self._add_gradient, name))
            if layer:  # Kept here, since a hook would hold it until the next batch has run.
                self._outputs[name] = value
        return tensor

    def _keep_rows(self, layer: Layer, value: Tensor, energy: Tensor | None = None) -> None:
        """With the gradient's `energy` by position, favour those on which the loss lies."""
        rows, targets = as_rows(value, layer.axis), self._targets[layer.name]
        favoured = energy is not None and 0 < energy.sum() < math.inf
        if favoured and energy is not None:
            positions = self._favoured(layer, energy.double().cpu() ** _FAVOUR).to(rows.device)
        else:
            positions = self._pick(rows, self._rows[layer])
        targets.positions.append(positions.numpy(force=True))
        targets.rows.append(rows.index_select(0, positions).numpy(force=True))
        whole = len(positions) == len(rows) and not favoured
        targets.whole.add(tuple(value.shape[2:]) if whole else None)

    def _favoured(self, layer: Layer, weights: Tensor) -> Tensor:
        """Choose positions by their weights, some more than once. A batch with more weight than
        those before it gets more of them."""
        (means := self._mean_weights[layer.name]).append(float(weights.mean()))
        ends = (weights / statistics.fmean(means) + _EVEN_SHARE).cumsum(0)
        share = min(float(ends[-1]) / len(ends) / (1 + _EVEN_SHARE), _MOST_OF_SHARE)
        even = min(_MORE_ROWS * self._rows[layer] * self._share, len(ends))
        count = math.ceil(even * share)
        places = torch.arange(count) + torch.rand(
            count, generator=self._generator, dtype=ends.dtype
        )
        return torch.searchsorted(ends, places / count * ends[-1]).clamp(max=len(ends) - 1)

    def _pick(self, rows: Tensor, wanted: int) -> Tensor:
        """Choose this batch's share of `wanted` positions, one from each equal stretch."""
        count = min(math.ceil(wanted * self._share), len(rows))
        edges = torch.arange(count + 1) * len(rows) // max(count, 1)
        jitter = torch.randint(1 << 40, (count,), generator=self._generator) % edges.diff()
        return (edges[:-1] + jitter).to(rows.device)

    def _summarise(self, seen: _Statistics, rows: Tensor) -> None:
        if not len(rows):
            return
        wanted = max(_SUMMARY_ELEMENTS // rows.shape[1], _SUMMARY_POSITIONS)
        seen.samples.append(rows.index_select(0, self._pick(rows, wanted)))
        least, most = _extremes(rows)
        if seen.extremes is not None:
            least, most = least.minimum(seen.extremes[0]), most.maximum(seen.extremes[1])
        elif len(head := rows[: 1 << 14]) > 1:
            steps, spread = head.diff(dim=0).square().mean(), head.var(0).mean()
            seen.smoothness = float((1 - steps / (2 * spread)).nan_to_num(0).clamp(0, 0.98))
        seen.extremes = torch.stack([least, most])
        seen.count += len(rows)

    def probe(self, loss: Tasks, outputs: Sequence[Tensor]) -> None:
        noise = partial(noise_like, self._generator)
        if probes := [x for x in loss.probe(outputs, noise) if x.requires_grad]:
            torch.stack(probes).sum().backward()
        for name, value in self._outputs.items() if self._local else ():  # No gradient came.
            self._keep_rows(self._layers[name], value)
        self._outputs.clear()

    def _add_gradient(self, name: str, gradient: Tensor) -> None:
        if self._measuring and (watch := self._watched.get(name)):
            seen, energy = self._seen[name], as_rows(gradient, watch.axis).square().sum(0)
            seen.energy = energy if seen.energy is None else energy + seen.energy
        if layer := self._layers.get(name):
            value, probes = self._outputs.pop(name), self._probes[layer.name]
            shape = len(value), -1, layer.channels
            g, y = (x.movedim(layer.axis, -1).reshape(shape) for x in (gradient, value))
            squares = g.square()
            if self._measuring or not probes:
                probes.append(
                    (squares.sum((0, 1)), y.var((0, 1), correction=0), coherent_energy(g, y))
                )
            if self._local:  # A channel's error goes with its variance.
                self._keep_rows(layer, value, (squares @ probes[-1][1]).ravel())

    def result(self, network: Network) -> Observations:
        summaries = {
            name: seen.summary(known_name(network.value(name)), self._watched[name])
            for name, seen in self._seen.items()
        }
        sensitivities, coherence = {}, {}
        for name, probes in self._probes.items():
            parts = (reduce(torch.add, part) for part in zip(*probes, strict=True))
            energy, variance, (smooth, white) = parts
            coherence[name] = float((smooth / white).nan_to_num(1).clamp(1, 100))
            if 0 < energy.sum() < math.inf:
                sensitivities[name] = lifted(energy, variance, _IDLE_SHARE) * coherence[name]
        return Observations(summaries, self._targets, sensitivities, coherence, self._probed)
