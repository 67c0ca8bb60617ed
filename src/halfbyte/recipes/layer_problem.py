"""Fit one layer on the inputs that the quantized layers before it really give."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from halfbyte.format.records import ActivationGrid, QuantizedLayer
from halfbyte.format.trellis import Trellis
from halfbyte.graph.layers import Layer
from halfbyte.graph.network import Network
from halfbyte.methods.fitting import Fit, LayerFitness, fit_wide_layer
from halfbyte.methods.grid import Grid
from halfbyte.methods.moments import Moments, MomentSums, window_moments
from halfbyte.methods.rounding import tap_emphasis
from halfbyte.methods.scales import ScaleRule
from halfbyte.methods.trellis_coding import TrellisRule
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.observation import Targets
from halfbyte.simulate.recording import layer_record, least_scale

WIDEST = 6144  # Beyond this many inputs, H is not formed whole.
_ROWS = 16384
_ROWS_PER_INPUT = 12
_BLOCK_ELEMENTS = 6 << 20
_WIDE_ELEMENTS = 1 << 27


def rows_wanted(layer: Layer) -> int:
    """Return how many output positions to fit the layer on."""
    if layer.fan_in > WIDEST:
        return _WIDE_ELEMENTS // (layer.fan_in * layer.groups)
    return max(min(_ROWS, 512 * layer.fan_in), _ROWS_PER_INPUT * layer.fan_in)


def trellis_rule(layer: Layer, bits: Tensor, levels: np.ndarray, largest: int) -> TrellisRule:
    in_file = torch.arange(layer.fan_in).view(1, *layer.weight.shape[1:])
    places = layer.to_matrix(in_file.expand(layer.groups, *in_file.shape[1:]))[0, 0].numpy()
    return TrellisRule(bits.view(layer.groups, -1, 1), places, levels, largest)


@dataclass(frozen=True)
class LayerProblem:
    """One layer to fit. `weight` and `bias` are the float ones, with channel factors folded in.

    Its methods take `inputs`, which yields each batch of the layer's input: as codes if there is an
    `input_grid`. An `offset` by channel is added to every weight, and stays as it is. A `guarded`
    layer is held near its trained weights. One that gives `scores` keeps their spread. Its codes
    lie within `limits` on a uniform grid, unless they follow a `trellis`.
    """

    network: Network
    layer: Layer
    weight: np.ndarray
    bias: np.ndarray
    bits: Tensor
    limits: tuple[Tensor, Tensor]
    scales: str
    input_grid: ActivationGrid | None
    targets: Targets
    output_factors: Tensor | None
    coherence: float
    sensitivity: Tensor | None
    offset: Tensor | None = None
    guarded: bool = False
    scores: bool = False
    trellis: TrellisRule | None = None
    polished: bool = True
    unshrinking: float = 0.0

    def fit(self, inputs: Iterable[Tensor], seed: int) -> QuantizedLayer:
        if fitness := self.fitness(inputs):
            fit = fitness.fit(seed, effort=None if self.polished else 0)
            stretches = self.scales == "channel" and not self._unaligned
            if stretches and (self.scores or self.unshrinking):
                rows = self._scaled(torch.cat([*map(self.network.tensor, self.targets.rows)]))
                variance = self._by_row(rows.var(0, correction=0))
                fit = fitness.unshrunk(fit, variance, self.unshrinking, self.scores)
            return self.record(fit)
        x, y = (torch.cat(side, 1) for side in zip(*self._blocks(inputs), strict=True))
        fit = fit_wide_layer(self._matrix(), x, y, self._rule(), self.guarded, self.trellis)
        return self.record(fit)

    def fitness(self, inputs: Iterable[Tensor]) -> LayerFitness | None:
        """Return the layer's fitness. A layer too wide for one leaves `inputs` unread."""
        if self.layer.fan_in > WIDEST:
            return None
        emphasis = tap_emphasis(self.layer.kernel, self.coherence)
        problem = self._matrix(), self._moments(inputs), self._rule()
        return LayerFitness(*problem, emphasis, self.guarded, self.trellis)

    def unpack(self, record: QuantizedLayer) -> Fit:
        """Return a record's codes and scales in the shapes of a `Fit`, which has no bias yet."""
        scale = self._by_row(self.network.tensor(record.scale).expand(self.layer.channels))
        codes = self.layer.to_matrix(self.network.tensor(record.codes)).float()
        return Fit(codes, scale, trellis=_reshaped(record.trellis, self.layer.to_matrix))

    def record(self, fit: Fit) -> QuantizedLayer:
        scale = fit.scale if self.scales == "channel" else fit.scale.max()
        codes = self.layer.from_matrix(fit.codes)
        assert fit.bias is not None
        record = layer_record(codes, self.bits, scale, fit.bias, self.input_grid, self.offset)
        return replace(record, trellis=_reshaped(fit.trellis, self.layer.from_matrix))

    @property
    def _unaligned(self) -> bool:
        return self.layer.node in self.network.after_selection

    def _by_row(self, values: Tensor) -> Tensor:
        return values.reshape(self.layer.groups, -1, 1)

    def _matrix(self) -> Tensor:
        matrix = self.layer.to_matrix(self.network.tensor(self.weight))
        return matrix if self.offset is None else matrix - self._by_row(self.offset)

    def _rule(self) -> ScaleRule:
        floor = least_scale(self.network.tensor(self.bias), self.input_grid)
        finest = Grid(*map(self._by_row, (floor, *self.limits)))
        return ScaleRule(finest, self.scales, self.sensitivity)

    def _moments(self, inputs: Iterable[Tensor]) -> Moments:
        shape = self.network.shapes[name_of(self.layer.input)]
        whole = self.targets.whole == {shape[2:]} and self.layer.keeps_size(shape)
        if whole and min(shape[2:]) >= 3 and self.offset is None and not self._unaligned:
            maps = self._values(torch.cat([x.permute(2, 3, 0, 1) for x in inputs], 2))
            y = self._scaled(torch.cat([self.network.tensor(rows) for rows in self.targets.rows]))
            return window_moments(maps, y.view(-1, *shape[2:], y.shape[1]).movedim(0, 2))
        sums = MomentSums()
        for x, y in self._blocks(inputs):
            sums.add(x, y)
        return sums.moments()

    def _values(self, codes: Tensor) -> Tensor:
        if (grid := self.input_grid) is None:
            return codes
        return codes.float().sub_(int(grid.zero_point)).mul_(float(grid.scale))

    def _scaled(self, rows: Tensor) -> Tensor:
        return rows if self.output_factors is None else rows / self.output_factors

    def _blocks(self, inputs: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield patches and targets by group, in blocks long enough to multiply at full speed."""
        network, layer, targets = self.network, self.layer, self.targets
        zero = 0 if self.input_grid is None else int(self.input_grid.zero_point)
        held: list[tuple[Tensor, Tensor]] = []

        def joined() -> tuple[Tensor, Tensor]:
            x = self._values(torch.cat([x for x, _ in held], 1))
            if self._unaligned:  # Aim at what the float weights make of these same inputs.
                y = (
                    x @ layer.to_matrix(network.tensor(self.weight)).mT
                    + self._by_row(network.tensor(self.bias)).mT
                )
            else:
                y = self._scaled(torch.cat([y for _, y in held]))
                y = y.view(len(y), layer.groups, -1).transpose(0, 1)
            held.clear()
            if self.offset is not None:
                y = y - x.sum(2, True) * self._by_row(self.offset).mT
            return x, y

        for batch, positions, rows in zip(inputs, targets.positions, targets.rows, strict=True):
            if self._unaligned:
                count = layer.output_rows(batch)
                wanted = min(count, -(-rows_wanted(layer) // len(targets.rows)))
                positions = np.arange(wanted) * count // max(wanted, 1)
            if len(positions):
                held.append(
                    (layer.patches(batch, network.tensor(positions), zero), network.tensor(rows))
                )
            if sum(x.numel() for x, _ in held) >= _BLOCK_ELEMENTS:
                yield joined()
        if held:
            yield joined()


def _reshaped(trellis: Trellis | None, shaping: Callable[[Tensor], Tensor]) -> Trellis | None:
    if trellis is None:
        return None
    return replace(trellis, symbols=shaping(torch.tensor(trellis.symbols)).contiguous().numpy())
