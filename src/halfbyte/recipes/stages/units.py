"""Convert the input of a layer whose channels no one grid can hold, as pascals beside volts."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from halfbyte._support.errors import HalfbyteError
from halfbyte.graph.channels import convert_units, reads_padding, useful_range
from halfbyte.graph.flow import dependents
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer
from halfbyte.methods.ranges import Summary
from halfbyte.methods.units import LayerInput
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.plan import Plan

# Rounding noise, as a share of the variance. A change at the model's own input is cheap. Further
# in, it takes the integer kernel from the layer before.
_WORTH_CONVERTING_FIRST = 5e-4
_WORTH_FLOAT_FIRST = 4e-3
_WORTH_CONVERTING_LATER = 0.05
_WORTH_FLOAT_LATER = 0.2
_LEAST_GAIN = 4
_MEASURED_BATCHES = 8
_WHY = "mixes ranges that no 8-bit grid holds"


def convert_first_inputs(plan: Plan) -> Plan:
    """Treat the layers that read the model's inputs. One that stays too coarse is left float."""
    plan = replace(plan, network=plan.network.copy())
    for layers in _sets(plan, first=True):
        units, better = _best(plan, layers[0], _WORTH_CONVERTING_FIRST)
        if plan.quantizer(name_of(layers[0].input)) and _is_too_coarse(plan, layers[0], better):
            plan = plan.with_float_weights(layers, f"its input {_WHY}")
        elif units:
            plan = _converted(plan, layers, units, better)
    if not plan.twins:
        name, why = next(iter(plan.reasons.items()))
        raise HalfbyteError(f"no layer can be quantized ({name}: {why}); use the float model")
    return plan


def convert_later_inputs(plan: Plan) -> Plan:
    """Treat the other layers, and the grids between them, where channel factors were not enough."""
    unread = [x for x in plan.quantizers if x.feeds_layers and not x.readers]
    # A gate's input is of little variance where it saturates, and needs no finer grid for that.
    ungated = [x for x in unread if useful_range(plan.network.value(x.measured))[0] == -math.inf]
    drowned = [x for x in ungated if _is_drowned(plan.summary(x.measured))]
    plan = replace(
        plan.left_float(drowned, f"a value beside it {_WHY}"), network=plan.network.copy()
    )
    for layers in _sets(plan, first=False):
        if layers[0].name in plan.observed.sensitivities:
            units, better = _best(plan, layers[0], _WORTH_CONVERTING_LATER)
            plan = _converted(plan, layers, units, better) if units else plan
    return plan


def needs_conversion(plan: Plan, layer: Layer) -> bool:
    """Say whether the channels of the layer's input differ too much in size to be left so."""
    return _best(plan, layer, _WORTH_CONVERTING_LATER)[0] is not None


def _is_drowned(summary: Summary) -> bool:
    """Say whether one grid is too coarse for a value, where one for each channel would do."""
    ones = torch.ones_like(summary.least)
    source = LayerInput.of(summary, ones[:, None], len(ones), summary.sensitivity)
    return _exceeds(source, source.signal(), _WORTH_FLOAT_LATER)


def _exceeds(source: LayerInput, signal: float, share: float) -> bool:
    """Say whether the grid's noise is over this share of `signal`, and not for heavy tails, which
    would make the grids further on as coarse."""
    if not signal > 0:
        return False
    unavoidable = source.least_grid_noise() / source.signal()
    return source.grid_noise() / signal > max(share, _LEAST_GAIN**2 * unavoidable)


def _sets(plan: Plan, first: bool) -> list[list[Layer]]:
    graph, fitted = (
        plan.network.graph,
        [x for x in plan.twin_layers if x[0].name not in plan.rounded],
    )
    raw = dependents(graph, graph.inputs, {layer.node for layers in fitted for layer in layers})
    return [layers for layers in fitted if (layers[0].input in raw) == first]


def _layer_input(plan: Plan, layer: Layer) -> LayerInput:
    weight = plan.network.tensor(layer.weight)
    sensitivity = plan.observed.sensitivities.get(layer.name, weight.new_ones(layer.channels))
    return LayerInput.of(plan.input_summary(layer), weight, layer.groups, sensitivity)


def _is_too_coarse(plan: Plan, layer: Layer, source: LayerInput) -> bool:
    """Say whether the input's grid drowns the layer's output."""
    batches = itertools.islice(plan.observed.targets[layer.name].rows, _MEASURED_BATCHES)
    variance = torch.cat([plan.network.tensor(rows) for rows in batches]).var(0, correction=0)
    # The first misses units that differ by position. The second counts the steps at padded edges.
    signal = min(source.signal(), float(source.sensitivity.ravel() @ variance.double()))
    return _exceeds(source, signal, _WORTH_FLOAT_FIRST)


def _best(
    plan: Plan, layer: Layer, share: float
) -> tuple[tuple[Tensor, Tensor] | None, LayerInput]:
    """Return shifts and units if the noise is above `share` and they pay, and what results."""
    source = _layer_input(plan, layer)
    noise, bearable = source.grid_noise() + source.weight_noise(), share * source.signal()
    if noise > bearable > 0:
        # Padding is zero in the old units, so a shift would change it.
        units = source.common_units(centred=not reads_padding(layer))
        better = source.converted(*units)
        if _LEAST_GAIN * (better.grid_noise() + better.weight_noise()) < noise:
            return units, better
    return None, source


def _converted(
    plan: Plan, layers: list[Layer], units: tuple[Tensor, Tensor], better: LayerInput
) -> Plan:
    """Edit the stage's own copy of the graph, and return the plan that matches it."""
    first, plan = plan.quantizer(name_of(layers[0].input)), plan.unread_by(layers)
    if first is not None and not first.is_copy:
        own = [x for x in plan.quantizers if x.members == first.members]
        plan = plan.left_float(own, f"a value beside it {_WHY}")
    for layer in layers:
        convert_units(plan.network, layer, *(x.numpy(force=True) for x in units))
    inputs, names = tuple(name_of(x.input) for x in layers), tuple(x.name for x in layers)
    plan = plan.with_observed(summaries=dict.fromkeys(inputs, better.summary))
    wanted = plan.quantizers and not layers[0].transposed and names[0] not in plan.guarded
    if first is None and not wanted:
        return plan
    added = Quantizer(inputs, inputs[0], plan.widths[names[0]].activations, names)
    return replace(plan, quantizers=(*plan.quantizers, added))
