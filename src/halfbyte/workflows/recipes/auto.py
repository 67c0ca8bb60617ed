"""`--method auto`: observe once, decide factors, widths and ranges, then fit layer by layer."""

from dataclasses import replace

import onnx_ir as ir
import torch

from halfbyte.format.nodes import clamp_bounds, name_of
from halfbyte.format.records import ActivationGrid, Quantization
from halfbyte.graph.channels import channel_groups, useful_range
from halfbyte.graph.placement import Point
from halfbyte.graph.simulation import Frontier, Simulation, grid_record
from halfbyte.grid import Grid
from halfbyte.methods.ranges import Summary, search_range
from halfbyte.workflows import walk
from halfbyte.workflows.factors import fold_factors
from halfbyte.workflows.job import Job
from halfbyte.workflows.observation import Watch, observe
from halfbyte.workflows.widths import activation_widths, weight_widths

# Room above the largest value seen, where what will really come may be larger.
_HEADROOM = 1.25
_ENOUGH_SAMPLES = 32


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

    result = Quantization(job.network.model)
    factors = fold_factors(job, groups, points, seen, result)
    for point, bits in zip(points, activation_widths(job, points, seen), strict=True):
        record = _grid(job, point, seen.summaries[name_of(point.measured)], bits)
        result.activations |= dict.fromkeys(map(name_of, point.members), record)
    widths = weight_widths(job, seen, factors.stored_bytes)

    simulation = Simulation(result, job.network.device)
    frontier = Frontier(simulation, job.batches(), job.calibration.budget)
    for layer in job.progress(job.layers, "Fitting layers"):
        fitted = walk.fit(
            job,
            layer,
            widths[layer.name],
            frontier.advance(layer.input),
            seen.targets.pop(layer.name),
            result.activations.get(name_of(layer.input)),
            factors.outputs.get(layer.name),
            seen.coherence.get(layer.name, 1.0),
        )
        result.layers[layer.name] = factors.noted(layer.name, fitted)
    return result


def _grid(job: Job, point: Point, summary: Summary, bits: int) -> ActivationGrid:
    # What leads only to the outputs is not clipped: the extremes there are often the answer.
    grid = search_range(summary, bits)[0] if point.feeds_layers else summary.full_grid(bits)
    if point.feeds_layers and (bits < 8 or job.calibration.real >= _ENOUGH_SAMPLES):
        return grid_record(grid)
    ends = torch.stack([grid.low, grid.high]) * grid.scale * _HEADROOM
    for bounds in (clamp_bounds(point.members[0].producer()), useful_range(point.measured)):
        ends = ends.clamp(*bounds) if bounds else ends
    return grid_record(Grid.spanning(ends[0], ends[1], bits))
