"""`--method auto`: observe once, decide factors, widths and ranges, then fit layer by layer."""

from dataclasses import replace
from functools import partial

import onnx_ir as ir
import torch

from halfbyte.format.nodes import clamp_bounds, name_of
from halfbyte.format.records import ActivationGrid, Quantization
from halfbyte.format.writer import write
from halfbyte.graph.channels import channel_groups, useful_range
from halfbyte.graph.placement import Point
from halfbyte.graph.recording import grid_record, integer_input, layer_record
from halfbyte.graph.simulation import Frontier, Simulation
from halfbyte.grid import Grid
from halfbyte.methods.ranges import Summary, search_range
from halfbyte.workflows import walk
from halfbyte.workflows.factors import Factors, fold_factors
from halfbyte.workflows.job import Job
from halfbyte.workflows.observation import Watch, observe
from halfbyte.workflows.widths import (
    Widths,
    activation_widths,
    limits_for,
    weight_widths,
    widths_within_size,
)

# Room above the largest value seen, where what will really come may be larger.
_HEADROOM = 1.25
_ENOUGH_SAMPLES = 32
_LEAST_STEPS = 16
_NOTES_BYTES = 700  # The most that the metadata takes.


def run(job: Job) -> Quantization:
    points = job.place_points()
    groups = channel_groups(job.network, job.layers)
    values: list[ir.Value] = [point.measured for point in points]
    values += [layer.input for layer in job.layers]
    values += [value for group in dict.fromkeys(groups.values()) for value, _ in group.caps]
    watched = {name_of(v): Watch(groups[name_of(v)].axis, useful_range(v)) for v in values}
    watched |= {
        name_of(x.input): replace(watched[name_of(x.input)], axis=x.axis) for x in job.layers
    }
    seen = observe(job, watched, {layer: walk.rows_wanted(layer) for layer in job.layers})

    points = [
        x
        for x in points
        if x.feeds_layers or not _mixes_ranges(seen.summaries[name_of(x.measured)])
    ]
    result = Quantization(job.network.model)
    factors = fold_factors(job, groups, points, seen, result)
    for point, width in zip(points, activation_widths(job, points, seen), strict=True):
        record = _grid(job, point, seen.summaries[name_of(point.measured)], width)
        result.activations |= dict.fromkeys(map(name_of, point.members), record)
    if job.settings.max_size is None:
        widths = weight_widths(job, seen, factors.stored_bytes)
    else:
        widths = widths_within_size(job, seen, partial(_file_bytes, job, result, factors))

    simulation = Simulation(result, job.network.device)
    frontier = Frontier(simulation, job.batches(), job.calibration.budget)
    for layer in job.progress(job.layers, "Fitting layers"):
        name, bits = layer.name, widths[layer.name]
        task = walk.LayerTask(
            job,
            layer,
            layer.weight,
            layer.bias,
            bits,
            limits_for(job, layer, bits),
            job.settings.scales,
            integer_input(result, layer),
            seen.targets.pop(name),
            factors.outputs.get(name),
            seen.coherence.get(name, 1.0),
            seen.sensitivities.get(name),
        )
        inputs = frontier.advance(layer.input, as_stored=task.input_grid is not None)
        result.layers[name] = factors.noted(name, task.fit(inputs))
    return result


def _mixes_ranges(summary: Summary) -> bool:
    """Say whether one grid would leave some channel only a few steps, as boxes do to scores."""
    spans = summary.most - summary.least
    whole = summary.most.max().clamp(min=0) - summary.least.min().clamp(max=0)
    return bool(((spans > 1e-6 * whole) & (spans < _LEAST_STEPS / 255 * whole)).any())


def _grid(job: Job, point: Point, summary: Summary, bits: int) -> ActivationGrid:
    # What leads only to the outputs is not clipped: the extremes there are often the answer.
    grid = search_range(summary, bits)[0] if point.feeds_layers else summary.full_grid(bits)
    if point.feeds_layers and (bits < 8 or job.calibration.real >= _ENOUGH_SAMPLES):
        if job.settings.scales == "fixed-point":
            options = grid.in_fixed_point(), grid.in_fixed_point(finer=True)
            grid = min(options, key=lambda option: float(summary.costs(option)))
        return grid_record(grid)
    ends = torch.stack([grid.low, grid.high]) * grid.scale * _HEADROOM
    for bounds in (clamp_bounds(point.members[0].producer()), useful_range(point.measured)):
        ends = ends.clamp(*bounds) if bounds else ends
    return job.activation_record(Grid.spanning(ends[0], ends[1], bits))


def _file_bytes(job: Job, result: Quantization, factors: Factors, widths: Widths) -> int:
    """Return the size of the file with these widths, from a draft whose codes are zero."""
    layers = {}
    for layer, bits in widths.items():
        ones = torch.ones(layer.channels)
        scale = ones if job.settings.scales == "channel" else ones[0]
        codes = torch.zeros(layer.weight.shape, dtype=torch.int8)
        record = layer_record(codes, bits, scale, ones, integer_input(result, layer))
        layers[layer.name] = factors.noted(layer.name, record)
    return write(replace(result, layers=layers)).ByteSize() + _NOTES_BYTES
