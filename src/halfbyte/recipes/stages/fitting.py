"""Observe what the float layers write, then fit each layer on what the quantized ones give it."""

import itertools
from dataclasses import replace

import onnx_ir as ir

from halfbyte._support.progress import Tracker
from halfbyte._support.spill import MemoryBudget
from halfbyte.data.calibration import Calibration
from halfbyte.format.records import ActivationGrid
from halfbyte.graph.channels import negative_slope, useful_range
from halfbyte.graph.layers import Layer
from halfbyte.graph.twins import alike
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.layer_problem import LayerProblem, rows_wanted
from halfbyte.recipes.observation import Observer, Watch, joined_targets
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.stages.factors import groups_of, with_factors
from halfbyte.recipes.stages.rounding import nearest_layer
from halfbyte.recipes.storage import limits_for, trellis_rules
from halfbyte.simulate.frontier import Frontier
from halfbyte.simulate.recording import integer_input
from halfbyte.simulate.simulation import Simulation
from halfbyte.tasks import Tasks


def observe_for_fitting(plan: Plan, observer: Observer) -> Plan:
    groups, layers = groups_of(plan), plan.layers
    values: list[ir.Value] = [plan.network.value(x.measured) for x in plan.quantizers]
    values += [layer.input for layer in layers]
    values += [value for group in dict.fromkeys(groups.values()) for value, _ in group.caps]
    watched = {
        name_of(v): Watch(groups[name_of(v)].axis, useful_range(v), negative_slope(v))
        for v in values
    }
    watched |= {name_of(x.input): replace(watched[name_of(x.input)], axis=x.axis) for x in layers}
    rows = {layer: round(plan.settings.spent.rows * rows_wanted(layer)) for layer in layers}
    return replace(plan, observed=observer.observe(plan.network, watched, rows))


def fit_layers(plan: Plan, calibration: Calibration, loss: Tasks, progress: Tracker) -> Plan:
    heads = plan.network.last_layers() if loss.lead.thresholded else set()
    simulation, records = Simulation(plan.quantization(), plan.network.device), {}
    frontier = Frontier(simulation, plan.network.batches(calibration), calibration.budget)
    trellises = trellis_rules(plan)
    for twins in progress(plan.twin_layers, "Fitting layers"):
        for layers in alike(twins, lambda layer: id(integer_input(plan.grids, layer))):
            grid = integer_input(plan.grids, layers[0])
            if layers[0].name in plan.rounded:
                fitted = nearest_layer(plan, layers[0], 8, grid)
            else:
                inputs = (frontier.advance(x.input, as_stored=grid is not None) for x in layers)
                problem = _problem(plan, layers, grid, calibration.budget, heads)
                problem = replace(problem, trellis=trellises.get(layers[0].name))
                fitted = problem.fit(itertools.chain.from_iterable(inputs), plan.settings.seed)
            for layer in layers:
                records[layer.name] = with_factors(plan, layer.name, fitted)
                simulation.set_layer(layer.name, fitted)
    return replace(plan, records=records)


def _problem(
    plan: Plan,
    twins: list[Layer],
    input_grid: ActivationGrid | None,
    budget: MemoryBudget,
    heads: set[str],
) -> LayerProblem:
    layer, seen = twins[0], plan.observed
    return LayerProblem(
        plan.network,
        layer,
        layer.weight,
        layer.bias,
        plan.bits[layer.name],
        limits_for(plan, layer, plan.bits[layer.name]),
        plan.settings.scales,
        input_grid,
        joined_targets([seen.targets[x.name] for x in twins], budget),
        plan.output_factors.get(layer.name),
        seen.coherence.get(layer.name, 1.0),
        seen.sensitivities.get(layer.name),
        guarded=layer.name in plan.guarded,
        scores=layer.name in heads,
        polished=plan.settings.spent.polished,
        unshrinking=0 if layer.name in plan.guarded else _unshrinking(plan, layer),
    )


def _unshrinking(plan: Plan, layer: Layer) -> float:
    """Least squares shrinks a layer's output in answer to the white noise of narrow inputs. But the
    shrinking is a smooth error, which costs κ times as much, so only 1/κ of it is worth having."""
    if plan.unshrinking is not None:
        return plan.unshrinking
    narrow = plan.settings.activations < 8
    return 1 - 1 / plan.observed.coherence.get(layer.name, 1.0) if narrow else 0
