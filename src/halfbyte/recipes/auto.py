"""`--method auto`: observe once, decide factors, widths and ranges, then fit layer by layer."""

import itertools
import logging
from dataclasses import replace
from functools import partial

import onnx_ir as ir
import torch

from halfbyte._support.errors import HalfbyteError
from halfbyte.format.records import ActivationGrid, Quantization
from halfbyte.format.writer import write
from halfbyte.graph.channels import ChannelGroup, channel_groups, useful_range
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer
from halfbyte.graph.twins import alike, twin_layers, twin_values
from halfbyte.methods.grid import Grid
from halfbyte.methods.ranges import Summary, search_range
from halfbyte.onnxkit.nodes import clamp_bounds, name_of
from halfbyte.recipes import layer_problem
from halfbyte.recipes.job import Job
from halfbyte.recipes.nearest import nearest_layer
from halfbyte.recipes.observation import Watch, joined_targets, observe
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.screening import unexplored_values
from halfbyte.recipes.stages.amplification import spare_amplified
from halfbyte.recipes.stages.factors import Factors, fold_factors
from halfbyte.recipes.stages.units import convert_first_inputs, convert_later_inputs
from halfbyte.recipes.stages.widths import (
    Widths,
    activation_widths,
    limits_for,
    weight_widths,
    widths_within_size,
)
from halfbyte.simulate.recording import grid_record, integer_input, layer_record
from halfbyte.simulate.simulation import Frontier, Simulation

# Room above the largest value seen, where what will really come may be larger.
_HEADROOM = 1.25
_ENOUGH_SAMPLES = 32
_LEAST_STEPS = 16
_NOTES_BYTES = 700  # The most that the metadata takes.

log = logging.getLogger("halfbyte")


def run(job: Job) -> Quantization:
    first_try = not job.settings.overrides  # --max-drop runs this again for each choice of widths.
    plan, groups = _observed(job)
    _spare_unexplored(job, plan, announce=first_try)
    spare_amplified(job, plan)
    convert_first_inputs(job, plan)
    if not plan.twins:
        name, why = next(iter(plan.reasons.items()))
        raise HalfbyteError(f"no layer can be quantized ({name}: {why}); use the float model")
    job, seen = plan.applied_to(job), plan.seen

    result = Quantization(job.network.model, reasons=plan.reasons)
    factors = fold_factors(job, groups, plan.points, seen, result)
    convert_later_inputs(job, plan)
    for point, width in zip(plan.points, activation_widths(job, plan.points, seen), strict=True):
        record = _grid(job, point, plan.summary(point.measured), width)
        result.activations |= dict.fromkeys(map(name_of, point.members), record)
    if job.settings.max_size is None:
        widths = weight_widths(job, seen, factors.stored_bytes, plan.twins)
    else:
        file_bytes = partial(_file_bytes, job, result, factors)
        widths = widths_within_size(job, seen, file_bytes, plan.twins)

    simulation = Simulation(result, job.network.device)
    frontier = Frontier(simulation, job.batches(), job.calibration.budget)
    for twins in job.progress(plan.twins, "Fitting layers"):
        for layers in alike(twins, lambda layer: id(integer_input(result, layer))):
            grid = integer_input(result, layers[0])
            if layers[0] in plan.rounded:
                fitted = nearest_layer(job, layers[0], 8, grid)
            else:
                task = _task(job, plan, layers, widths[layers[0].name], grid, factors)
                inputs = (frontier.advance(x.input, as_stored=grid is not None) for x in layers)
                fitted = task.fit(itertools.chain.from_iterable(inputs))
            result.layers |= {layer.name: factors.noted(layer.name, fitted) for layer in layers}
    return result


def _observed(job: Job) -> tuple[Plan, dict[str, ChannelGroup]]:
    """Place the grids, and run the float model to see what they must hold."""
    network, points = job.network, job.place_points()
    twins = twin_layers(
        network.graph, job.layers, lambda x: (job.widths[x.name], x.node in network.after_selection)
    )
    equal = twin_values(network.graph, twins)
    groups = channel_groups(network, job.layers, equal)
    values: list[ir.Value] = [point.measured for point in points]
    values += [layer.input for layer in job.layers]
    values += [value for group in dict.fromkeys(groups.values()) for value, _ in group.caps]
    watched = {name_of(v): Watch(groups[name_of(v)].axis, useful_range(v)) for v in values}
    watched |= {
        name_of(x.input): replace(watched[name_of(x.input)], axis=x.axis) for x in job.layers
    }
    seen = observe(job, watched, {layer: layer_problem.rows_wanted(layer) for layer in job.layers})
    plan = Plan(points, twins, seen)
    plan.tie(equal)
    plan.points = [
        x for x in plan.points if x.feeds_layers or not _mixes_ranges(plan.summary(x.measured))
    ]
    return plan, groups


def _spare_unexplored(job: Job, plan: Plan, announce: bool) -> None:
    """The samples say nothing of the range of what depends on an input that they never vary."""
    for name, values in unexplored_values(job).items():
        sets = [layers for layers in plan.twins if any(x.input in values for x in layers)]
        points = [point for point in plan.points if values.intersection(point.members)]
        plan.leave_float(points, f"input {name} never varies in the samples")
        plan.guarded.update(*sets)
        if sets and points and announce:
            log.warning(
                "Input %s is the same in every sample, so the layers that depend on it run in "
                "float. Samples in which it varies give them integer kernels.",
                name,
            )
    plan.pin(plan.guarded)


def _task(
    job: Job,
    plan: Plan,
    twins: list[Layer],
    bits: torch.Tensor,
    input_grid: ActivationGrid | None,
    factors: Factors,
) -> layer_problem.LayerProblem:
    layer, seen = twins[0], plan.seen
    return layer_problem.LayerProblem(
        job,
        layer,
        layer.weight,
        layer.bias,
        bits,
        limits_for(job, layer, bits),
        job.settings.scales,
        input_grid,
        joined_targets([seen.targets.pop(x.name) for x in twins], job.calibration.budget),
        factors.outputs.get(layer.name),
        seen.coherence.get(layer.name, 1.0),
        seen.sensitivities.get(layer.name),
        guarded=layer in plan.guarded,
    )


def _mixes_ranges(summary: Summary) -> bool:
    """Say whether one grid would leave some channel only a few steps, as boxes do to scores."""
    spans = summary.most - summary.least
    whole = summary.most.max().clamp(min=0) - summary.least.min().clamp(max=0)
    return bool(((spans > 1e-6 * whole) & (spans < _LEAST_STEPS / 255 * whole)).any())


def _grid(job: Job, point: Quantizer, summary: Summary, bits: int) -> ActivationGrid:
    if not (summary.least.any() or summary.most.any()):
        # Any grid holds zero. The finest would leave the next layer no weights beside its bias.
        summary = replace(summary, most=summary.most + 1)
        return job.activation_record(summary.full_grid(bits))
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
