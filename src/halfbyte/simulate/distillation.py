"""Move a quantized model's scales, biases and activation ranges down the gradient of its loss."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfbyte.format.records import Quantization
from halfbyte.graph.executor import Executor, Tensors
from halfbyte.graph.layers import Layer, as_rows
from halfbyte.graph.network import Network
from halfbyte.onnxkit.nodes import name_of
from halfbyte.simulate.simulation import SimulatedLayer, Simulation
from halfbyte.tasks import Part, Tasks

# A step of Adam's: in a channel's own error, and in the logarithm of a range.
_RATE, _RANGE_RATE = 0.003, 0.002
_LARGEST_ERROR = 0.3  # Of a channel's spread.


class Teacher:
    """The float network, and the loss on those of its values whose rows pair up with a student's.

    `loss` is that of `Network.steady_outputs`, with the selected ones.
    """

    def __init__(self, network: Network, loss: Tasks) -> None:
        self.network, self.executor = network, Executor(network.model, network.device)
        names = network.steady_outputs(also_selected=True)
        steady = [x for x in names if network.value(x).producer() not in network.after_selection]
        parts = [part for part in loss.parts if set(part.of(names)) <= set(steady)]
        self._names = steady
        self.tasks = Tasks([Part(x.task, tuple(map(steady.index, x.of(names)))) for x in parts])

    def loss(self, student: Simulation, feeds: Tensors) -> Tensor:
        with torch.no_grad():
            wanted = self.executor.run(feeds, self._names)
        return self.tasks.divergence([*student(feeds, self._names).values()], [*wanted.values()])


class _Channels(NamedTuple):
    """A layer's start, and its `move`: a stretch about each channel's mean, and a shift.

    Both are in units of the channel's `error` as a share of its `spread`, so that one rate suits
    every width of code.
    """

    layer: SimulatedLayer
    scale: Tensor
    bias: Tensor
    mean: Tensor
    spread: Tensor
    error: Tensor
    move: Tensor

    def moved(self, stretches: bool) -> tuple[Tensor, Tensor]:
        stretch, shift = self.move * self.error
        gain = (stretches * (stretch if self.scale.ndim else stretch.mean())).exp()
        return self.scale * gain, (self.bias - self.mean) * gain + self.mean + shift * self.spread


class Distillation:
    """Tunes these `layers`, and the grids of these `values`. Codes stay as they are, and so do all
    scales unless it `stretches`. `examples` show each channel's size."""

    def __init__(
        self,
        teacher: Teacher,
        start: Quantization,
        layers: Sequence[Layer],
        values: Collection[str],
        stretches: bool,
        examples: Iterable[Tensors],
    ) -> None:
        self._teacher, self._stretches = teacher, stretches
        student = self._student = Simulation(start, teacher.network.device)
        # Twins share their parameters, and equal grids theirs.
        distinct = {student.layers[layer.name].scale: layer for layer in layers}
        self._channels = self._measured([*distinct.values()], examples)
        fixed = {grid for name, grid in student.grids.items() if not (name in values and stretches)}
        free = [grid.scale for grid in dict.fromkeys(student.grids.values()) if grid not in fixed]
        self._ranges = {x: (x.detach().clone(), torch.zeros_like(x)) for x in free}
        kinds = [x.move for x in self._channels], [move for _, move in self._ranges.values()]
        self._moves = [move.requires_grad_() for kind in kinds for move in kind]
        groups = [{"params": x, "lr": r} for x, r in zip(kinds, (_RATE, _RANGE_RATE), strict=True)]
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-20, foreach=True)

    @torch.no_grad()
    def descend(self, batches: Iterable[Tensors]) -> Quantization:
        """Take a step on each batch, and go to the mean of the places passed, which is far less
        noisy than the last. Return the records there."""
        means = [move.clone() for move in self._moves]
        for count, feeds in enumerate(batches, 1):
            self._step(feeds)
            for mean, move in zip(means, self._moves, strict=True):
                mean.lerp_(move, 2 / (count + 1))
        for mean, move in zip(means, self._moves, strict=True):
            move.copy_(mean)
        self._place()
        return self._student.quantization()

    @torch.enable_grad()
    def _step(self, feeds: Tensors) -> None:
        placed = self._place()
        if not (loss := self._teacher.loss(self._student, feeds)).requires_grad:
            return
        slopes = torch.autograd.grad(loss, list(placed), materialize_grads=True)
        if all(slope.isfinite().all() for slope in slopes):
            self._adam.zero_grad()
            torch.autograd.backward(list(placed.values()), slopes)
            self._adam.step()

    def _place(self) -> dict[Tensor, Tensor]:
        """Give the student's parameters the values that the moves stand for, and return those."""
        placed: dict[Tensor, Tensor] = {x: y * move.exp() for x, (y, move) in self._ranges.items()}
        for own in self._channels:
            placed[own.layer.scale], placed[own.layer.bias] = own.moved(self._stretches)
        for parameter, value in placed.items():
            parameter.detach().copy_(value.detach())
        return placed

    @torch.no_grad()
    def _measured(self, layers: Sequence[Layer], examples: Iterable[Tensors]) -> list[_Channels]:
        names = [name_of(layer.output) for layer in layers]
        seen: list[list[Tensor]] = [[] for _ in layers]
        for feeds in examples:
            got, wanted = self._student(feeds, names), self._teacher.executor.run(feeds, names)
            for layer, name, parts in zip(layers, names, seen, strict=True):
                ours, theirs = (as_rows(x[name], layer.axis) for x in (got, wanted))
                moments = (
                    theirs.mean(0),
                    theirs.var(0, correction=0),
                    (ours - theirs).square().mean(0),
                )
                parts.append(torch.stack(moments).nan_to_num(0, 0, 0))
        found = []
        for layer, parts in zip(layers, seen, strict=True):
            means, variances, errors = torch.stack(parts, 1)
            spread = (variances.mean(0) + means.var(0, correction=0)).sqrt()
            error = (errors.mean(0).sqrt() / spread).nan_to_num(0, 0).clamp(max=_LARGEST_ERROR)
            own, move = self._student.layers[layer.name], spread.new_zeros(2, len(spread))
            start = own.scale.detach().clone(), own.bias.detach().clone()
            found.append(_Channels(own, *start, means.mean(0), spread, error, move))
        return found
