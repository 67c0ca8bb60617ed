"""Move a quantized model's gains, biases and activation ranges down the gradient of its loss."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte.data.calibration import Calibration
from halfbyte.format.records import Quantization
from halfbyte.graph.executor import Executor, Tensors
from halfbyte.graph.layers import Layer, as_rows
from halfbyte.graph.network import Network
from halfbyte.methods.scales import at_least
from halfbyte.methods.sensitivity import noise_like
from halfbyte.onnxkit.batching import fill_batch
from halfbyte.onnxkit.nodes import after_clamp, ancestors, is_op, name_of, operand, sole_consumer
from halfbyte.simulate.recording import least_scale
from halfbyte.simulate.simulation import Simulation
from halfbyte.tasks import Part, Tasks

_PROBES, _MEASURED_SAMPLES = 16, 16
# A step of Adam's, in a channel's units and in the logarithm of a range.
_RATE, _RANGE_RATE = 0.02, 0.01
_LARGEST_UNIT = 0.05  # Of a channel's gain, or of its spread.
_MOMENTUM, _MEMORY = 0.9, 0.99


class Teacher:
    """The float network, and the `tasks` of the values whose rows pair up with a student's.

    `loss` is that of `Network.steady_outputs`, with the selected ones.
    """

    def __init__(self, network: Network, loss: Tasks) -> None:
        self.network, self._executor = network, Executor(network.model, network.device)
        names = network.steady_outputs(also_selected=True)
        steady = [x for x in names if network.value(x).producer() not in network.after_selection]
        parts = [part for part in loss.parts if set(part.of(names)) <= set(steady)]
        self.names = steady
        self.tasks = Tasks([Part(x.task, tuple(map(steady.index, x.of(names)))) for x in parts])

    @torch.no_grad()
    def answers(self, feeds: Tensors) -> list[Tensor]:
        return list(self._executor.run(feeds, self.names).values())


@dataclass(frozen=True)
class Descent:
    """Adam's state after some `steps`. Each array has an entry for each of the simulation's
    parameters, and `direction` is the mean of the later positions.

    A channel's gain turns about its `centre`, so that its mean stays. `spread` is its deviation.
    """

    steps: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    rate: np.ndarray
    position: np.ndarray
    momentum: np.ndarray
    energy: np.ndarray
    direction: np.ndarray


class Distillation:
    """A *move* is a vector with the logarithm of a factor for each scale, and a shift for each
    bias. It applies to the `origin`, whose codes stay.

    `pairs` gives the teacher's layer for each of the origin's. Only the `mutable` ones move, and no
    scale does unless it `stretches`. Steps are taken on `batch` fitted samples at a time.
    """

    def __init__(
        self,
        teacher: Teacher,
        origin: Quantization,
        pairs: Mapping[str, Layer],
        mutable: Collection[str],
        stretches: bool,
        calibration: Calibration,
        batch: int,
        seed: int,
    ) -> None:
        self._teacher, self._float, self._origin = teacher, teacher.network, origin
        self._pairs, self._mutable, self._stretches = pairs, mutable, stretches
        self._calibration, self._batch, self._seed = calibration, batch, seed
        self._nodes = {name_of(node): node for node in origin.model.graph}
        self._outputs = [name_of(self._counterpart(name)) for name in teacher.names]

        # torch picks kernels by strides, even of axes of length 1. These are a resumed run's.
        layers = {
            name: replace(x, codes=x.codes.ravel().reshape(x.codes.shape))
            for name, x in origin.layers.items()
        }
        self._simulation = Simulation(replace(origin, layers=layers), self._float.device)
        self._parameters = list(self._simulation.parameters())
        self._start = torch.cat([x.detach().ravel() for x in self._parameters])
        self._sizes = [x.numel() for x in self._parameters]
        places = np.arange(len(self._start))
        parts = np.split(places, np.cumsum(self._sizes))
        self._places = dict(zip(self._parameters, parts, strict=False))
        self._gain_of = places.copy()  # The entry whose factor multiplies each one.
        for layer in self._simulation.layers.values():
            self._gain_of[self._places[layer.bias]] = self._places[layer.scale]
        self._is_bias = self._gain_of != places

    def begin(self) -> Descent:
        """Size each channel's steps by its curvature F, so that all together cost a fixed share of
        the loss L: with n parameters, its unit is √(L / (n·F))."""
        zeros = np.zeros(len(self._start), np.float32)
        noise = partial(noise_like, torch.Generator().manual_seed(self._seed))
        centre, spread = self._moments()
        losses: list[float] = []

        def probe(got: list[Tensor], wanted: list[Tensor]) -> Tensor:
            losses.append(self._teacher.tasks.divergence(got, wanted).item())
            return sum(self._teacher.tasks.probe(got, noise), self._start.new_zeros(()))

        probed = (self._gradient(zeros, centre, x, probe) for x in self._batches(0, _PROBES))
        curvature = sum(np.square(x, dtype=np.float64) for x in probed)
        largest = _LARGEST_UNIT * np.where(self._is_bias, spread, 1)
        channels, ranges = self._free_channels(), self._free_ranges()
        with np.errstate(all="ignore"):
            unit = (channels.sum() * curvature / sum(losses) + largest**-2.0) ** -0.5
        rate = (_RATE * np.nan_to_num(unit) * channels + _RANGE_RATE * ranges).astype(np.float32)
        return Descent(np.array(0), centre, spread, rate, zeros, zeros, zeros, zeros)

    def advance(self, descent: Descent, steps: int) -> Descent:
        divergence = self._teacher.tasks.divergence
        for feeds in self._batches(int(descent.steps), steps):
            slope = self._gradient(descent.position, descent.centre, feeds, divergence)
            descent = _stepped(descent, slope)
        return descent

    def moved(self, descent: Descent, move: np.ndarray) -> Quantization:
        self._place(self._float.tensor(move.astype(np.float32)), descent.centre)
        with torch.no_grad():  # A finer input grid must not take a bias beyond int32.
            for name in (name for name, x in self._origin.layers.items() if x.integer):
                layer, source = self._simulation.layers[name], self._nodes[name].inputs[0]
                least = least_scale(layer.bias, self._simulation.grids[name_of(source)].record())
                if self._stretches and layer.scale.ndim:
                    layer.scale.copy_(at_least(layer.scale, least))
        return self._simulation.quantization()

    def _place(self, move: Tensor, centre: np.ndarray) -> Tensor:
        """Give the simulation's parameters their values after a move, and return those."""
        tensor = self._float.tensor
        growth = move.index_select(0, tensor(self._gain_of)).expm1()
        shift = move * tensor(self._is_bias)
        values = self._start + (self._start - tensor(centre)) * growth + shift
        with torch.no_grad():
            for parameter, own in zip(self._parameters, values.split(self._sizes), strict=True):
                parameter.copy_(own.view_as(parameter))
        return values

    @torch.enable_grad()
    def _gradient(
        self,
        move: np.ndarray,
        centre: np.ndarray,
        feeds: Tensors,
        loss: Callable[[list[Tensor], list[Tensor]], Tensor],
    ) -> np.ndarray:
        values = self._place(moved := self._float.tensor(move).clone().requires_grad_(), centre)
        got, wanted = self._simulation(feeds, self._outputs), self._teacher.answers(feeds)
        total = loss([got[name] for name in self._outputs], wanted)
        if not total.requires_grad:  # As when the model gives only class numbers.
            return np.zeros_like(move)
        slopes = torch.autograd.grad(total, self._parameters, materialize_grads=True)
        (slope,) = torch.autograd.grad(values, moved, torch.cat([x.ravel() for x in slopes]))
        return slope.nan_to_num(0, 0, 0).numpy(force=True)

    def _batches(self, first: int, number: int) -> Iterator[Tensors]:
        """Yield some batches of an endless series, in which each round has an order of its own."""
        network, fitted, size = self._float, self._calibration.fitted, self._batch
        rounds, within = divmod(first * size, len(fitted))
        orders = (np.random.default_rng([self._seed, k]).permutation(fitted) for k in count(rounds))
        series = (int(index) for order in orders for index in order)
        indices = islice(series, within, within + number * size)
        for feeds in self._calibration.batches(indices, size):
            yield network.tensors(fill_batch(feeds, size) if network.fixed_batch else feeds)

    @torch.no_grad()
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each channel's mean and deviation, in the place of its bias."""
        pairs = self._pairs
        outputs = {name_of(self._nodes[name].outputs[0]): name for name in pairs}
        sums = np.zeros((3, len(self._start)))
        for feeds in self._batches(0, -(-_MEASURED_SAMPLES // self._batch)):
            for output, y in self._simulation(feeds, list(outputs)).items():
                rows, layer = as_rows(y, pairs[outputs[output]].axis), outputs[output]
                own = self._places[self._simulation.layers[layer].bias]
                sums[0, own] += len(rows)
                sums[1:, own] += torch.stack([rows.sum(0), rows.square().sum(0)]).numpy(force=True)
        mean, square = np.nan_to_num(sums[1:] / sums[0].clip(1)).astype(np.float32)
        return mean, np.sqrt((square - mean**2).clip(0))

    def _marked(self, parameters: list[torch.nn.Parameter]) -> np.ndarray:
        marks = np.zeros(len(self._start), bool)
        for parameter in parameters:
            marks[self._places[parameter]] = True
        return marks

    def _free_channels(self) -> np.ndarray:
        layers = [self._simulation.layers[name] for name in self._mutable]
        scales = [layer.scale for layer in layers if self._stretches]
        return self._marked([*scales, *(layer.bias for layer in layers)])

    def _free_ranges(self) -> np.ndarray:
        """Only grids between layers move: an input may lie exactly on its grid, and an output's
        extremes are often the answer. One after a Clip stays too, or the file would grow."""
        layers = [self._nodes[name] for name in self._origin.layers]
        between, after = ancestors(operand(node, 0) for node in layers), set(layers)
        for node in self._origin.model.graph:
            if any(value is not None and value.producer() in after for value in node.inputs):
                after.add(node)
        free = {name_of(y) for x in between & after if not is_op(x, "Clip") for y in x.outputs}
        grids = self._simulation.grids
        fixed = self._marked([grid.scale for name, grid in grids.items() if name not in free])
        return self._marked([x.scale for x in grids.values() if self._stretches]) & ~fixed

    def _counterpart(self, name: str) -> ir.Value:
        """Return the file's value for an output of the float model, or for a layer's."""
        network = self._float
        if name in network.outputs:
            return self._origin.model.graph.outputs[network.outputs.index(name)]
        layer = next(x for x in network.layers if after_clamp(x.output).name == name)
        names = {own.name: theirs for theirs, own in self._pairs.items()}
        value = self._nodes[names.get(layer.name, layer.name)].outputs[0]
        reader = sole_consumer(value)
        return reader.outputs[0] if reader and is_op(reader, "Identity") else after_clamp(value)


def _stepped(old: Descent, slope: np.ndarray) -> Descent:
    steps = int(old.steps) + 1
    momentum = old.momentum + (1 - _MOMENTUM) * (slope - old.momentum)
    energy = old.energy + (1 - _MEMORY) * (np.square(slope) - old.energy)
    size = np.sqrt(energy / (1 - _MEMORY**steps)) + np.finfo(np.float32).tiny
    position = old.position - old.rate * momentum / size
    direction = old.direction + 4 / (steps + 3) * (position - old.direction)  # Weights grow as t³.
    return replace(
        old,
        steps=np.array(steps),
        position=position,
        momentum=momentum,
        energy=energy,
        direction=direction,
    )
