"""`--method aciq`: Banner et al.'s three methods, in their setting.

Grids are asymmetric and per channel. Each layer's output is quantized and residual sums stay
float, so the file runs on float kernels.
"""

import math
from dataclasses import replace
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.format.records import ActivationGrid, QuantizedLayer
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer, place_on_outputs
from halfbyte.methods.aciq import aciq_range
from halfbyte.methods.allocation import allocate_bits
from halfbyte.methods.correction import correct_moments
from halfbyte.methods.grid import Grid
from halfbyte.methods.ranges import Summary
from halfbyte.onnxkit.nodes import clamp_bounds, name_of, operand, produced_by
from halfbyte.recipes.observation import Observer, Watch
from halfbyte.recipes.plan import Plan, Stage
from halfbyte.recipes.settings import FLOAT, Settings
from halfbyte.simulate.recording import grid_record, layer_record


def stages(calibration: Calibration, observer: Observer, progress: Tracker) -> list[Stage]:
    return [partial(clip_outputs, observer=observer), partial(round_weights, progress=progress)]


def clip_outputs(plan: Plan, observer: Observer) -> Plan:
    if plan.settings.activations == FLOAT:
        return plan
    network, shapes = plan.network, plan.network.shapes
    quantizers = place_on_outputs(network, {k: x.activations for k, x in plan.widths.items()})
    dense = {name_of(layer.output) for layer in plan.layers if not layer.kernel}
    watched = {}
    for value in (network.value(quantizer.measured) for quantizer in quantizers):
        # A dense layer may be written as a convolution whose output has one position.
        name, positions = _unclamped(value), math.prod(shapes[name_of(_pooled(value))][2:])
        watched[name] = Watch(1 if positions > 1 and name not in dense else None)
    summaries = observer.observe(network, watched).summaries

    def grid(quantizer: Quantizer) -> ActivationGrid:
        name = _unclamped(value := network.value(quantizer.measured))
        shape = () if watched[name].axis is None else (-1, *[1] * (len(shapes[name]) - 2))
        return grid_record(_grid(plan.settings, value, quantizer.bits, summaries[name], shape))

    return replace(plan, quantizers=quantizers).with_grids(grid)


def round_weights(plan: Plan, progress: Tracker) -> Plan:
    layers = progress(plan.layers, "Rounding layers")
    return replace(plan, records={layer.name: _layer(plan, layer) for layer in layers})


def _pooled(value: ir.Value) -> ir.Value:
    """Return what a pooled value was pooled from, and any other as it is."""
    node = produced_by(value, "AveragePool", "GlobalAveragePool", "MaxPool")
    return operand(node, 0) if node else value


def _unclamped(value: ir.Value) -> str:
    """ACIQ fits the values before a fused ReLU."""
    node = value.producer()
    return name_of(operand(node, 0) if node and clamp_bounds(node) else value)


def _grid(
    settings: Settings, value: ir.Value, width: int, summary: Summary, shape: tuple[int, ...]
) -> Grid:
    bounds = clamp_bounds(value.producer())

    def ends(bits: Tensor) -> tuple[Tensor, Tensor]:
        least, most = summary.least, summary.most
        if settings.clipping and width < 8:
            low, high = aciq_range(summary.values, bits, relu=bounds is not None)
            least, most = least.maximum(low), most.minimum(high)
        return (least.clamp(*bounds), most.clamp(*bounds)) if bounds else (least, most)

    bits = torch.full_like(summary.least, width)
    if settings.allocation:
        least, most = ends(bits)
        bits = allocate_bits(most.clamp(min=0) - least.clamp(max=0), width, least=1)
    least, most = ends(bits)
    return Grid.spanning(least.view(shape), most.view(shape), bits.view(shape))


def _layer(plan: Plan, layer: Layer) -> QuantizedLayer:
    weight, width = plan.network.tensor(layer.weight).flatten(1), plan.widths[layer.name]
    least, most = weight.amin(1, True), weight.amax(1, True)
    bits = torch.full_like(least, width.weights)
    if plan.settings.allocation and not width.pinned:
        bits = allocate_bits((most - least)[:, 0], width.weights)[:, None]
    grid = Grid.spanning(least, most, bits)
    steps, scale, offset = grid.steps(weight), grid.scale, torch.zeros_like(least)
    if plan.settings.correction:
        gain, shift = correct_moments(weight, steps * scale)
        scale, offset = scale * gain[:, None], shift[:, None]
    centre = grid.low + 2.0 ** (bits.float() - 1)  # Codes are stored signed.
    codes = steps.sub_(centre).view(layer.weight.shape)
    return layer_record(
        codes, bits, scale, plan.network.tensor(layer.bias), None, offset + scale * centre
    )
