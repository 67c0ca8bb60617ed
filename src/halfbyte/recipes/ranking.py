"""Measure what each layer costs when it alone is quantized."""

from collections.abc import Iterator, Mapping

from halfbyte.format.records import ActivationGrid, Quantization
from halfbyte.onnxkit.nodes import Editor, name_of
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.job import Job
from halfbyte.recipes.nearest import nearest_layer
from halfbyte.recipes.observation import Watch, observe
from halfbyte.recipes.settings import FLOAT
from halfbyte.scoring.evaluator import Evaluator, Grade, LayerSensitivity
from halfbyte.simulate.rerun import Rerunner, Trial

_RANKING_SAMPLES = 32


def _grade_layers_alone(
    job: Job, evaluator: Evaluator, bits: Mapping[str, int], activations: int
) -> Iterator[tuple[str, Grade]]:
    """Yield the grade of each layer in `bits` when it alone is rounded to nearest."""
    layers = [layer for layer in job.network.layers if layer.name in bits]
    grids: dict[str, ActivationGrid] = {}
    model = job.network.model.clone()
    if activations != FLOAT:
        summaries = observe(job, {name_of(x.input): Watch(None) for x in layers}).summaries
        for layer in layers:
            spanning = summaries[name_of(layer.input)].full_grid(activations)
            grids[layer.name] = job.activation_record(spanning)
        editor = Editor(model.graph)
        for node in [node for node in model.graph if node.name in bits]:
            # Other readers of the input must go on seeing it in float.
            node.replace_input_with(0, editor.op("Identity", node.inputs[0]))
        model.graph.sort()
    rerunner = Rerunner(
        Quantization(model), evaluator.batches, job.calibration.budget, job.threads, job.accelerator
    )
    for layer in job.progress(layers, "Trying each layer alone"):
        trial = Trial(nearest_layer(job, layer, bits[layer.name], None), grids.get(layer.name))
        yield layer.name, evaluator.grade(rerunner.run(layer.name, [trial], evaluator.key.mark)[0])


def ranked_layers(
    job: Job, evaluator: Evaluator, bits: Mapping[str, int], activations: int = FLOAT
) -> list[LayerSensitivity]:
    """Return the layers in `bits`, the most sensitive first."""
    sizes, rows = {layer.name: layer.weight.size for layer in job.network.layers}, []
    for name, grade in _grade_layers_alone(job, evaluator, bits, activations):
        drop = evaluator.drop(grade)
        figures = drop.points, drop.uncertainty, *evaluator.closeness(grade)
        rows.append((evaluator.rank(grade), LayerSensitivity(name, sizes[name], *figures)))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0], reverse=True)]


def least_sensitive_first(job: Job, reference: Session, bits: Mapping[str, int]) -> list[str]:
    """A few samples' accuracy cannot tell layers apart, so this goes by distance from float."""
    evaluator = job.evaluator(
        job.calibration.fitted_originals[:_RANKING_SAMPLES], reference, labelled=False
    )
    return [layer.name for layer in reversed(ranked_layers(job, evaluator, bits))]
