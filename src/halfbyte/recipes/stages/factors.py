"""Give activation channels scales of their own, folded into the weights around them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from halfbyte.format.records import Quantization, QuantizedLayer
from halfbyte.graph.channels import ChannelGroup, gate_reach, rescale
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer
from halfbyte.methods.equalization import LEVELS, Term, activation_term, equalize, weight_term
from halfbyte.methods.grid import Grid
from halfbyte.methods.sensitivity import innovation
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.job import Job
from halfbyte.recipes.observation import Observations
from halfbyte.simulate.recording import grid_record

# The share of a group's cost that factors may leave. Across a gate they add an operator.
_WORTHWHILE = 0.9
_WORTHWHILE_GATED = 0.7
_GATE_OVERHEAD = 200
_SOFT_MAXIMUM = 6.0


@dataclass
class Factors:
    """The factors of layers' inputs and outputs by layer name, and what storing them takes."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    stored_bytes: int = 0

    def noted(self, name: str, record: QuantizedLayer) -> QuantizedLayer:
        before, after = (
            (side[name] * LEVELS).round().numpy(force=True).astype(np.uint8)
            if name in side
            else None
            for side in (self.inputs, self.outputs)
        )
        return replace(record, input_factors=before, output_factors=after)


def fold_factors(
    job: Job,
    groups: Mapping[str, ChannelGroup],
    points: Sequence[Quantizer],
    seen: Observations,
    result: Quantization,
) -> Factors:
    """Rescale each group where that pays. The graph and `seen` change to match, and `result` gets
    the grids of any nodes that are added."""
    folded = Factors()
    for group in dict.fromkeys(groups.values()):
        measured = all(x.name in seen.sensitivities for x in group.producers + group.consumers)
        # Across a gate, factors need a grid in steps of 1/255.
        passes_gates = bool(points) and job.settings.scales != "fixed-point"
        if not (group.scalable and measured) or (group.gates and not passes_gates):
            continue
        own = [point for point in points if groups.get(name_of(point.measured)) is group]
        terms = [activation_term(seen.summaries[name_of(p.measured)], p.bits) for p in own]
        terms += [_weight_term(job, layer, seen) for layer in group.consumers if layer.groups == 1]
        if job.settings.scales != "channel":
            terms += [_shared_scale_term(job, layer, seen) for layer in group.producers]
        floor = torch.zeros_like(seen.sensitivities[group.producers[0].name])
        for value, cap in group.caps:
            floor = floor.maximum(seen.summaries[name_of(value)].most / cap)
        factors, left = equalize(terms, floor)
        if left > (_WORTHWHILE_GATED if group.gates else _WORTHWHILE):
            continue
        restorers = rescale(job.network, group, factors.numpy(force=True))
        for gate, restorer in zip(group.gates, restorers, strict=True):
            least, most = torch.tensor(gate_reach(gate))
            reach = Grid.spanning(least, most, 8)
            exact = Grid.spanning(torch.tensor(0.0), torch.tensor(1.0), 8)
            result.activations[name_of(restorer.outputs[0])] = grid_record(reach)
            result.activations[name_of(restorer.inputs[1])] = grid_record(exact)
        for name in {name_of(value) for value in group.values} & seen.summaries.keys():
            seen.summaries[name] = seen.summaries[name].divided(factors)
        for layer in group.producers:
            seen.sensitivities[layer.name] = seen.sensitivities[layer.name] * factors.square()
            folded.outputs[layer.name] = factors
        folded.inputs |= {layer.name: factors for layer in group.consumers}
        uses = len(group.producers) + len(group.consumers)
        folded.stored_bytes += len(factors) * 4 // 3 + 16 * uses  # As base64, repeats compressed.
        folded.stored_bytes += len(group.gates) * (len(factors) + _GATE_OVERHEAD)
    return folded


def _weight_term(job: Job, layer: Layer, seen: Observations) -> Term:
    squares = job.tensor(layer.weight).square().reshape(layer.channels, layer.weight.shape[1], -1)
    relative_error = 3.5 / 4 ** min(job.widths[layer.name].weights, 7)  # Of a well-scaled row.
    energy = seen.sensitivities[layer.name] @ squares.sum(2) * relative_error / squares.shape[1]
    return weight_term(energy, innovation(seen.summaries[name_of(layer.input)], layer.kernel, 1))


def _shared_scale_term(job: Job, layer: Layer, seen: Observations) -> Term:
    """With one scale for the layer, the step follows its widest rows."""
    reach = job.tensor(layer.weight).flatten(1).abs().amax(1).double() + 1e-30
    bits = min(job.widths[layer.name].weights, 7)
    variance = innovation(seen.summaries[name_of(layer.input)], layer.kernel, layer.groups)
    exposure = variance.view(layer.groups, -1).mean(1) * layer.fan_in
    gain = seen.sensitivities[layer.name] * exposure.repeat_interleave(len(reach) // layer.groups)
    step = 2 * reach.max() / reach.norm(_SOFT_MAXIMUM) / 2**bits
    return Term(gain.double() * step**2 / 12, reach, _SOFT_MAXIMUM)
