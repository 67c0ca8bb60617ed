"""`--method aciq`: Banner et al.'s three methods, in their setting.

Grids are asymmetric and per channel. Each layer's output is quantized and residual sums stay
float, so the file runs on float kernels.
"""

import math

import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte.format.records import Quantization, QuantizedLayer
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer, place_on_outputs
from halfbyte.methods.aciq import aciq_range
from halfbyte.methods.allocation import allocate_bits
from halfbyte.methods.correction import correct_moments
from halfbyte.methods.grid import Grid
from halfbyte.methods.ranges import Summary
from halfbyte.onnxkit.nodes import clamp_bounds, name_of, operand, produced_by
from halfbyte.recipes.job import Job
from halfbyte.recipes.observation import Watch, observe
from halfbyte.recipes.settings import FLOAT
from halfbyte.simulate.recording import grid_record, layer_record


def run(job: Job) -> Quantization:
    result = Quantization(job.network.model)
    if job.settings.activations != FLOAT:
        points = place_on_outputs(job.network, {n: w.activations for n, w in job.widths.items()})
        shapes = job.network.shapes
        dense = {name_of(layer.output) for layer in job.layers if not layer.kernel}
        names = [_unclamped(point) for point in points]
        # A dense layer may be written as a convolution whose output has one position.
        sources = {
            name: name_of(_pooled(p.measured)) for p, name in zip(points, names, strict=True)
        }
        maps = {name for name in names if math.prod(shapes[sources[name]][2:]) > 1} - dense
        watched = {name: Watch(1 if name in maps else None) for name in names}
        summaries = observe(job, watched).summaries
        for point, name in zip(points, names, strict=True):
            shape = () if watched[name].axis is None else (-1, *[1] * (len(shapes[name]) - 2))
            grid = _activation_grid(job, point, summaries[name], shape)
            result.activations[name_of(point.measured)] = grid_record(grid)
    for layer in job.progress(job.layers, "Rounding layers"):
        result.layers[layer.name] = _layer(job, layer)
    return result


def _pooled(value: ir.Value) -> ir.Value:
    """Return what a pooled value was pooled from, and any other as it is."""
    node = produced_by(value, "AveragePool", "GlobalAveragePool", "MaxPool")
    return operand(node, 0) if node else value


def _unclamped(point: Quantizer) -> str:
    """ACIQ fits the values before a fused ReLU."""
    node = point.measured.producer()
    return name_of(operand(node, 0) if node and clamp_bounds(node) else point.measured)


def _activation_grid(job: Job, point: Quantizer, summary: Summary, shape: tuple[int, ...]) -> Grid:
    bounds = clamp_bounds(point.measured.producer())

    def ends(bits: Tensor) -> tuple[Tensor, Tensor]:
        least, most = summary.least, summary.most
        if job.settings.clipping and point.bits < 8:
            low, high = aciq_range(summary.values, bits, relu=bounds is not None)
            least, most = least.maximum(low), most.minimum(high)
        return (least.clamp(*bounds), most.clamp(*bounds)) if bounds else (least, most)

    bits = torch.full_like(summary.least, point.bits)
    if job.settings.allocation:
        least, most = ends(bits)
        bits = allocate_bits(most.clamp(min=0) - least.clamp(max=0), point.bits, least=1)
    least, most = ends(bits)
    return Grid.spanning(least.view(shape), most.view(shape), bits.view(shape))


def _layer(job: Job, layer: Layer) -> QuantizedLayer:
    weight, width = job.tensor(layer.weight).flatten(1), job.widths[layer.name]
    least, most = weight.amin(1, True), weight.amax(1, True)
    bits = torch.full_like(least, width.weights)
    if job.settings.allocation and not width.pinned:
        bits = allocate_bits((most - least)[:, 0], width.weights)[:, None]
    grid = Grid.spanning(least, most, bits)
    steps, scale, offset = grid.steps(weight), grid.scale, torch.zeros_like(least)
    if job.settings.correction:
        gain, shift = correct_moments(weight, steps * scale)
        scale, offset = scale * gain[:, None], shift[:, None]
    centre = grid.low + 2.0 ** (bits - 1)  # Codes are stored signed.
    codes = steps.sub_(centre).view(layer.weight.shape)
    return layer_record(codes, bits, scale, job.tensor(layer.bias), None, offset + scale * centre)
