"""The one float pass over the samples. It keeps summaries and sampled rows, never whole tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from halfbyte.errors import HalfbyteError
from halfbyte.format.nodes import name_of
from halfbyte.graph.executor import Executor
from halfbyte.graph.layers import Layer, as_rows
from halfbyte.methods.ranges import Summary, lifted
from halfbyte.methods.sensitivity import coherent_energy, probe_loss
from halfbyte.runtime import batch_length
from halfbyte.storage import Shelf
from halfbyte.workflows.job import Job

_SUMMARY_ELEMENTS = 1 << 18
_SUMMARY_POSITIONS = 1024
_PROBED_SAMPLES = 32
_IDLE_SHARE = 0.1


@dataclass(frozen=True)
class Watch:
    """An activation to summarise: its channel axis, and the range outside which it is clamped."""

    axis: int | None
    bounds: tuple[float, float] = (-math.inf, math.inf)


@dataclass(frozen=True)
class Targets:
    """For each batch, some positions of a layer's output and the float rows there."""

    positions: Shelf
    rows: Shelf


@dataclass
class Observations:
    """`summaries` is keyed by value name, the others by layer name.

    `coherence` is how much more a smooth error in the output costs than white noise. The
    `sensitivities` of output channels include it.
    """

    summaries: dict[str, Summary]
    targets: dict[str, Targets]
    sensitivities: dict[str, Tensor]
    coherence: dict[str, float]


def observe(
    job: Job, watched: Mapping[str, Watch], target_rows: Mapping[Layer, int] | None = None
) -> Observations:
    """Run the float model once. With `target_rows`, also keep that many output rows of each layer
    and measure sensitivities on the first samples."""
    observer = _Observer(job, watched, target_rows or {})
    executor, seen = Executor(job.network.model, job.network.device), 0
    for feeds in job.progress(job.batches(), "Running the float model", job.batch_count):
        probing = bool(target_rows) and seen < _PROBED_SAMPLES
        observer.start_batch(batch_length(feeds), probing)
        with torch.set_grad_enabled(probing):
            outputs = executor.run(job.network.tensors(feeds), job.network.outputs, observer.see)
            if probing:
                observer.probe(outputs.values())
        seen += batch_length(feeds)
    return observer.result()


class _Observer:
    def __init__(self, job: Job, watched: Mapping[str, Watch], rows: Mapping[Layer, int]) -> None:
        self._watched, self._rows = watched, rows
        self._layers = {name_of(layer.output): layer for layer in rows}
        self._total = len(job.calibration.fitted)
        self._generator = torch.Generator().manual_seed(job.settings.seed)
        budget = job.calibration.budget
        self._targets = {layer.name: Targets(Shelf(budget), Shelf(budget)) for layer in rows}
        self._samples: dict[str, list[Tensor]] = defaultdict(list)
        self._extremes: dict[str, tuple[Tensor, Tensor]] = {}
        self._counts: dict[str, int] = defaultdict(int)
        self._smoothness: dict[str, float] = {}
        self._noise_costs: dict[str, Tensor] = {}
        self._coherent: dict[str, Tensor] = {}
        self._spreads: dict[str, Tensor] = {}
        self._weight_costs: dict[str, Tensor] = {}

    def start_batch(self, length: int, probing: bool) -> None:
        self._share, self._probing = length / self._total, probing

    def see(self, name: str, tensor: Tensor) -> Tensor:
        if name in self._watched:
            self._summarise(name, tensor.detach())
        if layer := self._layers.get(name):
            rows = as_rows(tensor.detach(), layer.axis)
            positions = self._pick(rows, self._rows[layer])
            self._targets[layer.name].positions.append(positions.numpy(force=True))
            self._targets[layer.name].rows.append(rows.index_select(0, positions).numpy(force=True))
        if self._probing and (layer or name in self._watched):
            tensor.requires_grad_().register_hook(
                partial(self._add_gradient, name, tensor.detach())
            )
        return tensor

    def _pick(self, rows: Tensor, wanted: int) -> Tensor:
        """Choose this batch's share of `wanted` positions, one from each equal stretch."""
        count = min(math.ceil(wanted * self._share), len(rows))
        edges = torch.arange(count + 1) * len(rows) // max(count, 1)
        jitter = torch.randint(1 << 40, (count,), generator=self._generator) % edges.diff()
        return (edges[:-1] + jitter).to(rows.device)

    def _summarise(self, name: str, tensor: Tensor) -> None:
        rows = as_rows(tensor, self._watched[name].axis)
        if not len(rows):
            return
        wanted = max(_SUMMARY_ELEMENTS // rows.shape[1], _SUMMARY_POSITIONS)
        self._samples[name].append(rows.index_select(0, self._pick(rows, wanted)))
        least, most = rows.amin(0), rows.amax(0)
        if name in self._extremes:
            least, most = (
                least.minimum(self._extremes[name][0]),
                most.maximum(self._extremes[name][1]),
            )
        elif len(head := rows[: 1 << 14]) > 1:
            steps, spread = head.diff(dim=0).square().mean(), head.var(0).mean()
            self._smoothness[name] = float((1 - steps / (2 * spread)).nan_to_num(0).clamp(0, 0.98))
        self._extremes[name] = least, most
        self._counts[name] += len(rows)

    def probe(self, outputs: Iterable[Tensor]) -> None:
        losses = [probe_loss(y, self._generator) for y in outputs if y.requires_grad and y.numel()]
        if losses:
            torch.stack(losses).sum().backward()

    def _add_gradient(self, name: str, value: Tensor, gradient: Tensor) -> None:
        if watch := self._watched.get(name):
            energy = as_rows(gradient, watch.axis).square().sum(0)
            self._noise_costs[name] = energy + self._noise_costs.get(name, 0)
        if layer := self._layers.get(name):
            rows, outputs = (
                x.movedim(layer.axis, -1).reshape(len(x), -1, layer.channels)
                for x in (gradient, value)
            )
            energy = rows.square().sum((0, 1))
            self._weight_costs[layer.name] = energy + self._weight_costs.get(layer.name, 0)
            self._spreads[layer.name] = outputs.var((0, 1), correction=0) + self._spreads.get(
                layer.name, 0
            )
            both = coherent_energy(rows, outputs)
            self._coherent[layer.name] = both + self._coherent.get(layer.name, 0)

    def result(self) -> Observations:
        summaries = {}
        for name, (least, most) in self._extremes.items():
            if not (least.isfinite().all() and most.isfinite().all()):
                raise HalfbyteError(
                    f"the float model gives NaN or infinity at {name}; check the samples' range"
                )
            bounds = self._watched[name].bounds
            summaries[name] = Summary(
                torch.cat(self._samples.pop(name)).T.contiguous().clamp_(*bounds),
                least.clamp(*bounds),
                most.clamp(*bounds),
                self._counts[name],
                _steadied(
                    self._noise_costs.get(name),
                    (most.clamp(*bounds) - least.clamp(*bounds)).square(),
                ),
                self._smoothness.get(name, 0.0),
            )
        coherence = {
            name: float((smooth / white).nan_to_num(1).clamp(1, 100))
            for name, (smooth, white) in self._coherent.items()
        }
        sensitivities = {
            name: _steadied(costs, self._spreads[name]) * coherence[name]
            for name, costs in self._weight_costs.items()
            if 0 < costs.sum() < math.inf
        }
        return Observations(summaries, self._targets, sensitivities, coherence)


def _steadied(costs: Tensor | None, spread: Tensor) -> Tensor:
    """Return the costs with idle channels lifted, or equal ones if no gradient came."""
    if costs is None or not 0 < costs.sum() < math.inf:
        return torch.ones_like(spread)
    return lifted(costs, spread, _IDLE_SHARE)
