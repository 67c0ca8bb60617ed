"""`--method aciq`: Banner et al.'s three methods, in their setting.

Grids are asymmetric and per channel. Each layer's output is quantized and residual sums stay
float, so the file runs on float kernels.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.graph.executor import as_numpy
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer, place_on_outputs
from halfbyte.methods.aciq import aciq_range, clipping_pays, within
from halfbyte.methods.allocation import allocate_bits
from halfbyte.methods.correction import correct_moments
from halfbyte.methods.grid import Grid
from halfbyte.methods.ranges import Summary
from halfbyte.onnxkit.nodes import clamp_bounds, name_of, operand, produced_by
from halfbyte.recipes.observation import Observer, Watch
from halfbyte.recipes.plan import Plan, Stage
from halfbyte.recipes.settings import FLOAT, Settings
from halfbyte.scoring.noise import Sums, sample_errors
from halfbyte.simulate.recording import grid_record, layer_record
from halfbyte.simulate.simulation import Simulation

_COMPARED_SAMPLES = 16
# The paper's correction stands unless the mean's alone leaves under this share of its error.
_CLEARLY_LESS = 0.8

# From the channels' ranges, the mean width and the least, to each channel's width.
Allocator = Callable[[Tensor, int, int], Tensor]


def stages(
    calibration: Calibration,
    observer: Observer,
    progress: Tracker,
    allocate: Allocator = allocate_bits,
) -> list[Stage]:
    return [
        partial(clip_outputs, observer=observer, allocate=allocate),
        partial(round_weights, calibration=calibration, progress=progress, allocate=allocate),
    ]


def clip_outputs(plan: Plan, observer: Observer, allocate: Allocator) -> Plan:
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
        least, most, bits = _range(plan.settings, value, quantizer.bits, summaries[name], allocate)
        return grid_record(Grid.spanning(least.view(shape), most.view(shape), bits.view(shape)))

    return replace(plan, quantizers=quantizers).with_grids(grid)


def round_weights(
    plan: Plan, calibration: Calibration, progress: Tracker, allocate: Allocator
) -> Plan:
    """Rounding adds variance, so restoring it shrinks each layer's output. Where that compounds
    from layer to layer, only the means are restored."""

    def rounded(variance: bool) -> Plan:
        layers = progress(plan.layers, "Rounding layers")
        return replace(plan, records={x.name: _layer(plan, x, allocate, variance) for x in layers})

    both = rounded(variance=True)
    if not plan.settings.correction:
        return both
    means = rounded(variance=False)
    exact = _outputs(plan, Quantization(plan.network.model), calibration)
    errors = [_noise(_outputs(x, x.quantization(), calibration), exact) for x in (means, both)]
    return means if errors[0] < _CLEARLY_LESS * errors[1] else both


@torch.no_grad()
def _outputs(plan: Plan, model: Quantization, calibration: Calibration) -> list[np.ndarray]:
    """Return the outputs that follow no selection, each with all its values in one row."""
    network = plan.network
    simulation, wanted = Simulation(model, network.device), network.steady_outputs()
    batches = network.batches(calibration, calibration.fitted[:_COMPARED_SAMPLES])
    results = [simulation(network.tensors(feeds), wanted) for feeds in batches]
    return [np.concatenate([as_numpy(x[name]).ravel() for x in results])[None] for name in wanted]


def _noise(got: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    pairs = ((x, y) for x, y in zip(got, wanted, strict=True) if x.shape == y.shape)
    return sum(Sums.of(x, y, sample_errors(x, y, 1, False)).noise_share for x, y in pairs)


def _pooled(value: ir.Value) -> ir.Value:
    """Return what a pooled value was pooled from, and any other as it is."""
    node = produced_by(value, "AveragePool", "GlobalAveragePool", "MaxPool")
    return operand(node, 0) if node else value


def _unclamped(value: ir.Value) -> str:
    """ACIQ fits the values before a fused ReLU."""
    node = value.producer()
    return name_of(operand(node, 0) if node and clamp_bounds(node) else value)


def _range(
    settings: Settings, value: ir.Value, width: int, summary: Summary, allocate: Allocator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's two ends and its width."""
    bounds, seen = clamp_bounds(value.producer()), (summary.least, summary.most)
    bits, relu = torch.full_like(summary.least, width), bounds is not None
    clipped = settings.clipping and width < 8 and clipping_pays(summary.values, *seen, bits, relu)

    def ends(bits: Tensor) -> tuple[Tensor, Tensor]:
        least, most = (
            within(aciq_range(summary.values, bits, relu=relu), *seen) if clipped else seen
        )
        return (least.clamp(*bounds), most.clamp(*bounds)) if bounds else (least, most)

    if settings.allocation:
        least, most = ends(bits)
        bits = allocate(most.clamp(min=0) - least.clamp(max=0), width, 1)
    return *ends(bits), bits


def _layer(plan: Plan, layer: Layer, allocate: Allocator, variance: bool) -> QuantizedLayer:
    weight, width = plan.network.tensor(layer.weight).flatten(1), plan.widths[layer.name]
    least, most = weight.amin(1, True), weight.amax(1, True)
    bits = torch.full_like(least, width.weights)
    if plan.settings.allocation and not width.pinned:
        bits = allocate((most - least)[:, 0], width.weights, 2)[:, None]
    grid = Grid.spanning(least, most, bits)
    steps, scale, offset = grid.steps(weight), grid.scale, torch.zeros_like(least)
    if plan.settings.correction:
        gain, shift = correct_moments(weight, steps * scale, variance)
        scale, offset = scale * gain[:, None], shift[:, None]
    centre = grid.low + 2.0 ** (bits.float() - 1)  # Codes are stored signed.
    codes = steps.sub_(centre).view(layer.weight.shape)
    return layer_record(
        codes, bits, scale, plan.network.tensor(layer.bias), None, offset + scale * centre
    )
