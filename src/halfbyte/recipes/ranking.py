"""Measure what each layer costs when it alone is quantized."""

from collections.abc import Mapping

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.format.records import ActivationGrid, Quantization
from halfbyte.onnxkit.nodes import Editor, name_of
from halfbyte.recipes.float_model import FloatModel
from halfbyte.recipes.observation import Observer, Watch
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.stages.rounding import nearest_layer
from halfbyte.scoring.evaluator import LayerSensitivity
from halfbyte.scoring.sample_set import SampleSet
from halfbyte.simulate.rerun import Rerunner, Trial

_RANKING_SAMPLES = 32


def input_grids(plan: Plan, observer: Observer) -> dict[str, ActivationGrid]:
    """Return by layer a grid that spans its input, at the width that was asked for."""
    seen = observer.observe(plan.network, {name_of(x.input): Watch(None) for x in plan.layers})
    summaries = {layer.name: seen.summaries[name_of(layer.input)] for layer in plan.layers}
    bits = plan.settings.activations
    return {name: plan.grid_record(summary.full_grid(bits)) for name, summary in summaries.items()}


def ranked_layers(
    plan: Plan,
    samples: SampleSet,
    bits: Mapping[str, int],
    grids: Mapping[str, ActivationGrid],
    progress: Tracker,
) -> list[LayerSensitivity]:
    """Round each layer in `bits` to nearest, with its input if `grids` has one for it, and return
    them with the most sensitive first."""
    network = plan.network.copy()
    editor = Editor(network.graph)
    for node in [network.layer(name).node for name in grids]:
        # Other readers of the input must go on seeing it in float.
        node.replace_input_with(0, editor.op("Identity", node.inputs[0]))
    network.graph.sort()
    rerunner = Rerunner(
        Quantization(network.model), samples.batches, network.threads, network.accelerator
    )
    rows = []
    for layer in progress([x for x in network.layers if x.name in bits], "Trying each layer alone"):
        trial = Trial(nearest_layer(plan, layer, bits[layer.name]), grids.get(layer.name))
        result = samples.evaluation(rerunner.run(layer.name, [trial], samples.answers.compare)[0])
        drop = result.drop()
        figures = drop["points"], drop["uncertainty"], *result.closeness()
        rows.append((result.rank, LayerSensitivity(layer.name, layer.weight.size, *figures)))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0], reverse=True)]


def least_sensitive_first(
    plan: Plan,
    model: FloatModel,
    calibration: Calibration,
    bits: Mapping[str, int],
    progress: Tracker,
) -> list[str]:
    """A few samples' accuracy cannot tell layers apart, so this goes by distance from float."""
    indices = calibration.fitted_originals[:_RANKING_SAMPLES]
    samples = model.sample_set(calibration, indices, labelled=False)
    return [layer.name for layer in reversed(ranked_layers(plan, samples, bits, {}, progress))]
