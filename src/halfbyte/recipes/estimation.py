"""Estimate at once what every layer costs when it alone is quantized.

If rounding changes a layer's output by δ, the loss rises by E[(g·δ)²] / 2 to second order, where g
is the gradient of `Task.probe` there. One backward pass gives every layer's g.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from halfbyte._support.heap import trimming
from halfbyte._support.progress import Tracker
from halfbyte.format.records import ActivationGrid, Quantization
from halfbyte.graph.executor import Executor
from halfbyte.graph.layers import Layer
from halfbyte.methods.sensitivity import noise_like
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.stages.rounding import nearest_layer
from halfbyte.simulate.simulation import SimulatedGrid, Simulation
from halfbyte.tasks import Tasks


def estimated_losses(
    plan: Plan,
    loss: Tasks,
    batches: Sequence[Feeds],
    grids: Mapping[str, ActivationGrid],
    progress: Tracker,
) -> dict[str, float]:
    """Return each layer's loss, summed over the samples. One that no gradient reaches has none."""
    network = plan.network
    noise = partial(noise_like, torch.Generator().manual_seed(plan.settings.seed))
    layers = {name_of(x.output): x for x in plan.layers}
    records = {x.name: nearest_layer(plan, x, plan.settings.weights) for x in plan.layers}
    rounded = Simulation(Quantization(network.model, records), network.device)
    executor = Executor(network.model, network.device)
    sources = {layer.input.name for layer in plan.layers}
    wanted = network.steady_outputs(also_selected=True)
    inputs: dict[str, Tensor] = {}
    changes: dict[str, Tensor] = {}
    losses: dict[str, float] = defaultdict(float)

    @torch.no_grad()
    def change(layer: Layer, output: Tensor) -> Tensor:
        source, own = name_of(layer.input), name_of(layer.output)
        x = inputs[source]
        if grid := grids.get(layer.name):
            x = SimulatedGrid(grid, network.device)(x.ndim).snap(x)
        return rounded({source: x}, [own], [layer.node])[own].sub_(output)

    def project(name: str, gradient: Tensor) -> None:
        by_sample = changes.pop(name).mul_(gradient).sum(tuple(range(1, gradient.ndim)))
        losses[name] += float(by_sample.square().sum()) / 2

    def see(name: str, tensor: Tensor) -> Tensor:
        if name in sources:
            inputs[name] = tensor.detach()
        if (layer := layers.get(name)) and tensor.numel() and layer.input.name in inputs:
            changes[layer.name] = change(layer, tensor)
            tensor.requires_grad_().register_hook(partial(project, layer.name))
        return tensor

    for feeds in progress(trimming(batches), "Estimating all layers", len(batches)):
        with torch.enable_grad():
            given = {name: see(name, x) for name, x in network.tensors(feeds).items()}
            outputs = list(executor.run(given, wanted, see).values())
            if probes := [x for x in loss.probe(outputs, noise) if x.requires_grad]:
                torch.stack(probes).sum().backward()
    return {name: total for name, total in losses.items() if math.isfinite(total)}
