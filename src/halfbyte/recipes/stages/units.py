"""Convert the input of a layer whose channels no one grid can hold, as pascals beside volts."""

import itertools
import math

import torch
from torch import Tensor

from halfbyte.graph.channels import convert_units, reads_padding, useful_range
from halfbyte.graph.flow import dependents
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer
from halfbyte.methods.ranges import Summary
from halfbyte.methods.units import Reading
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.job import Job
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


def convert_first_inputs(job: Job, plan: Plan) -> None:
    """Treat the layers that read the model's inputs. One that stays too coarse is left float."""
    for layers in _sets(job, plan, first=True):
        units, better = _best(job, plan, layers[0], _WORTH_CONVERTING_FIRST)
        if plan.point(layers[0].input) and _is_too_coarse(job, plan, layers[0], better):
            plan.keep_weights(layers, f"its input {_WHY}")
        elif units:
            _convert(job, plan, layers, units, better)


def convert_later_inputs(job: Job, plan: Plan) -> None:
    """Treat the other layers, and the grids between them, where channel factors were not enough."""
    unread = [point for point in plan.points if point.feeds_layers and not point.readers]
    # A gate's input is of little variance where it saturates, and needs no finer grid for that.
    ungated = [point for point in unread if useful_range(point.measured)[0] == -math.inf]
    drowned = [point for point in ungated if _is_drowned(plan.summary(point.measured))]
    plan.leave_float(drowned, f"a value beside it {_WHY}")
    for layers in _sets(job, plan, first=False):
        if layers[0].name in plan.seen.sensitivities:
            units, better = _best(job, plan, layers[0], _WORTH_CONVERTING_LATER)
            if units:
                _convert(job, plan, layers, units, better)


def _is_drowned(summary: Summary) -> bool:
    """Say whether one grid is too coarse for a value, where one for each channel would do."""
    ones = torch.ones_like(summary.least)
    reading = Reading.of(summary, ones[:, None], len(ones), summary.sensitivity)
    return _exceeds(reading, reading.signal(), _WORTH_FLOAT_LATER)


def _exceeds(reading: Reading, signal: float, share: float) -> bool:
    """Say whether the grid's noise is over this share of `signal`, and not for heavy tails, which
    would make the grids further on as coarse."""
    if not signal > 0:
        return False
    unavoidable = reading.least_grid_noise() / reading.signal()
    return reading.grid_noise() / signal > max(share, _LEAST_GAIN**2 * unavoidable)


def _sets(job: Job, plan: Plan, first: bool) -> list[list[Layer]]:
    graph, fitted = job.network.graph, [x for x in plan.twins if x[0] not in plan.rounded]
    raw = dependents(graph, graph.inputs, {layer.node for layers in fitted for layer in layers})
    return [layers for layers in fitted if (layers[0].input in raw) == first]


def _reading(job: Job, plan: Plan, layer: Layer) -> Reading:
    weight = job.tensor(layer.weight)
    sensitivity = plan.seen.sensitivities.get(layer.name, weight.new_ones(layer.channels))
    return Reading.of(plan.summary(layer.input), weight, layer.groups, sensitivity)


def _is_too_coarse(job: Job, plan: Plan, layer: Layer, reading: Reading) -> bool:
    """Say whether the input's grid drowns the layer's output."""
    batches = itertools.islice(plan.seen.targets[layer.name].rows, _MEASURED_BATCHES)
    variance = torch.cat([job.tensor(rows) for rows in batches]).var(0, correction=0)
    # The first misses units that differ by position. The second counts the steps at padded edges.
    signal = min(reading.signal(), float(reading.sensitivity.ravel() @ variance.double()))
    return _exceeds(reading, signal, _WORTH_FLOAT_FIRST)


def _best(
    job: Job, plan: Plan, layer: Layer, share: float
) -> tuple[tuple[Tensor, Tensor] | None, Reading]:
    """Return shifts and units if the noise is above `share` and they pay, and what results."""
    reading = _reading(job, plan, layer)
    noise, bearable = reading.grid_noise() + reading.weight_noise(), share * reading.signal()
    if noise > bearable > 0:
        # Padding is zero in the old units, so a shift would change it.
        units = reading.common_units(centred=not reads_padding(layer))
        better = reading.converted(*units)
        if _LEAST_GAIN * (better.grid_noise() + better.weight_noise()) < noise:
            return units, better
    return None, reading


def _convert(
    job: Job, plan: Plan, layers: list[Layer], units: tuple[Tensor, Tensor], better: Reading
) -> None:
    old = plan.point(layers[0].input)
    plan.unread(layers)
    if old is not None and not old.is_copy:
        plan.leave_float([old], f"a value beside it {_WHY}")
    for layer in layers:
        convert_units(job.network, layer, *(x.numpy(force=True) for x in units))
        plan.seen.summaries[name_of(layer.input)] = better.summary
    wanted = plan.points and not layers[0].transposed and layers[0] not in plan.guarded
    if old is not None or wanted:
        bits = job.widths[layers[0].name].activations
        plan.points.append(Quantizer([layer.input for layer in layers], bits, list(layers)))
