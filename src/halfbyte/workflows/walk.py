"""Fit one layer on the inputs that the quantized layers before it really give."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from halfbyte.format.records import ActivationGrid, QuantizedLayer
from halfbyte.graph.layers import Layer
from halfbyte.grid import Grid
from halfbyte.methods.fitting import fit_layer, fit_wide_layer
from halfbyte.methods.moments import MomentSums
from halfbyte.methods.rounding import tap_emphasis
from halfbyte.workflows.job import Job, layer_record, least_scale
from halfbyte.workflows.observation import Targets
from halfbyte.workflows.widths import limits_for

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


def fit(
    job: Job,
    layer: Layer,
    bits: Tensor,
    inputs: Iterable[Tensor],
    targets: Targets,
    input_grid: ActivationGrid | None,
    output_factors: Tensor | None,
    coherence: float,
) -> QuantizedLayer:
    """`inputs` yields each batch of the layer's input, as codes if there is an `input_grid`."""
    weight = layer.to_matrix(job.tensor(layer.weight))
    by_row = (*weight.shape[:2], 1)
    blocks = _blocks(job, layer, inputs, targets, input_grid, output_factors)
    floor = least_scale(job.tensor(layer.bias), input_grid).view(by_row)
    finest = Grid(floor, *limits_for(job, layer, bits.view(by_row)))
    if layer.fan_in > WIDEST:
        x, y = (torch.cat(side, 1) for side in zip(*blocks, strict=True))
        result = fit_wide_layer(weight, x, y, finest)
    else:
        sums = MomentSums()
        for x, y in blocks:
            sums.add(x, y)
        result = fit_layer(
            weight, sums.moments(), finest, job.settings.seed, tap_emphasis(layer.kernel, coherence)
        )
    return layer_record(
        layer.from_matrix(result.codes), bits, result.scale, result.bias, input_grid
    )


def _blocks(
    job: Job,
    layer: Layer,
    inputs: Iterable[Tensor],
    targets: Targets,
    grid: ActivationGrid | None,
    factors: Tensor | None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield patches and their targets by group, in blocks long enough to multiply at full speed."""
    zero, scale = (0, 1.0) if grid is None else (int(grid.zero_point), float(grid.scale))
    held: list[tuple[Tensor, Tensor]] = []

    def joined() -> tuple[Tensor, Tensor]:
        x, y = torch.cat([x for x, _ in held], 1), torch.cat([y for _, y in held])
        held.clear()
        y = y if factors is None else y / factors
        return x.float().sub_(zero).mul_(scale), y.view(len(y), layer.groups, -1).transpose(0, 1)

    for batch, positions, rows in zip(inputs, targets.positions, targets.rows, strict=True):
        if len(positions):
            held.append((layer.patches(batch, job.tensor(positions), zero), job.tensor(rows)))
        if sum(x.numel() for x, _ in held) >= _BLOCK_ELEMENTS:
            yield joined()
    if held:
        yield joined()
