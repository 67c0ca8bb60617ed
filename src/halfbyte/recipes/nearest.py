"""`--method nearest`: min-max ranges, and every weight to its nearest code."""

from dataclasses import replace

import torch

from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.graph.layers import Layer
from halfbyte.methods.grid import Grid, code_limits
from halfbyte.methods.scales import ScaleRule
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.job import Job
from halfbyte.recipes.observation import Watch, observe
from halfbyte.simulate.recording import integer_input, layer_record, least_scale


def run(job: Job) -> Quantization:
    result = Quantization(job.network.model)
    if points := job.place_points():
        summaries = observe(job, {name_of(p.measured): Watch(None) for p in points}).summaries
        for point in points:
            record = job.activation_record(summaries[name_of(point.measured)].full_grid(point.bits))
            result.activations |= dict.fromkeys(map(name_of, point.members), record)
    for layer in job.layers:
        input_grid = integer_input(result, layer)
        bits = job.widths[layer.name].weights
        result.layers[layer.name] = nearest_layer(job, layer, bits, input_grid)
    return result


def nearest_layer(
    job: Job, layer: Layer, width: int, input_grid: ActivationGrid | None
) -> QuantizedLayer:
    weight, bias = job.tensor(layer.weight), job.tensor(layer.bias)[:, None]
    bits = torch.full_like(bias, width)
    finest = Grid(least_scale(bias, input_grid), *code_limits(bits, job.settings.full_range))
    rule = ScaleRule(finest, job.settings.scales)
    grid = replace(finest, scale=rule.covering(weight.flatten(1)))
    codes = grid.steps(weight.flatten(1)).view(weight.shape)
    scale = grid.scale.max() if rule.shared else grid.scale
    return layer_record(codes, bits, scale, bias, input_grid)
