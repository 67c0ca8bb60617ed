"""`--method nearest`: min-max ranges, and every weight to its nearest code."""

from dataclasses import replace

import torch

from halfbyte.format.nodes import name_of
from halfbyte.format.records import Quantization
from halfbyte.graph.simulation import grid_record
from halfbyte.grid import Grid, code_limits
from halfbyte.workflows.job import Job, layer_record, least_scale
from halfbyte.workflows.observation import Watch, observe


def run(job: Job) -> Quantization:
    result = Quantization(job.network.model)
    if points := job.place_points():
        summaries = observe(job, {name_of(p.measured): Watch(None) for p in points}).summaries
        for point in points:
            record = grid_record(summaries[name_of(point.measured)].full_grid(point.bits))
            result.activations |= dict.fromkeys(map(name_of, point.members), record)
    for layer in job.layers:
        weight, bias = job.tensor(layer.weight), job.tensor(layer.bias)[:, None]
        input_grid = result.activations.get(name_of(layer.input))
        bits = torch.full_like(bias, job.widths[layer.name].weights)
        grid = Grid.covering(weight.flatten(1), *code_limits(bits, job.settings.full_range))
        grid = replace(grid, scale=grid.scale.clamp(min=least_scale(bias, input_grid)))
        codes = grid.steps(weight.flatten(1)).view(weight.shape)
        result.layers[layer.name] = layer_record(codes, bits, grid.scale, bias, input_grid)
    return result
