"""Measure what each layer costs when it alone is quantized."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from halfbyte._support.progress import Tracker
from halfbyte._support.spill import FeedBuffer
from halfbyte.data.calibration import Calibration
from halfbyte.format.records import ActivationGrid, Quantization
from halfbyte.onnxkit.nodes import Editor, name_of
from halfbyte.recipes.float_model import FloatModel
from halfbyte.recipes.observation import Observer, Watch
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.stages.rounding import nearest_layer
from halfbyte.scoring.evaluator import BatchResult, Evaluation, LayerSensitivity
from halfbyte.scoring.sample_set import SampleSet
from halfbyte.simulate.rerun import Rerunner, Trial

_RANKING_SAMPLES = 32


def input_grids(plan: Plan, observer: Observer) -> dict[str, ActivationGrid]:
    """Return by layer a grid that spans its input, at the width that was asked for."""
    watched = {name_of(x.input): Watch(x.axis) for x in plan.layers}
    seen = observer.observe(plan.network, watched)
    summaries = {layer.name: seen.summaries[name_of(layer.input)] for layer in plan.layers}
    bits = plan.settings.activations
    return {name: plan.grid_record(summary.full_grid(bits)) for name, summary in summaries.items()}


def tried_alone(
    plan: Plan,
    samples: SampleSet,
    bits: Mapping[str, int],
    grids: Mapping[str, ActivationGrid],
    progress: Tracker,
    batches: Sequence[int] | None = None,
) -> Iterator[tuple[str, list[BatchResult]]]:
    """Round each layer in `bits` to nearest, with its input if `grids` has one for it, and yield
    its results on these `batches`, or on all."""
    network, chosen = plan.network.copy(), samples.batches
    editor = Editor(network.graph)
    for node in [network.layer(name).node for name in grids if name in bits]:
        # Other readers of the input must go on seeing it in float.
        node.replace_input_with(0, editor.op("Identity", node.inputs[0]))
    network.graph.sort()
    if batches is not None:
        chosen = FeedBuffer(chosen.budget)
        chosen.extend(samples.batches[index] for index in batches)
    rerunner = Rerunner(Quantization(network.model), chosen, network.threads, network.accelerator)

    def compare(index: int, outputs: list[np.ndarray]) -> BatchResult:
        return samples.answers.compare(index if batches is None else batches[index], outputs)

    for layer in progress([x for x in network.layers if x.name in bits], "Trying each layer alone"):
        trial = Trial(nearest_layer(plan, layer, bits[layer.name]), grids.get(layer.name))
        yield layer.name, rerunner.run(layer.name, [trial], compare)[0]


def in_order(plan: Plan, results: Iterable[tuple[str, Evaluation]]) -> list[LayerSensitivity]:
    """Return the layers' figures, with the most sensitive first."""
    rows = []
    for name, result in results:
        drop, size = result.drop(), plan.network.layer(name).weight.size
        figures = drop["points"], drop["uncertainty"], *result.closeness()
        rows.append((result.rank, LayerSensitivity(name, size, *figures)))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0], reverse=True)]


def ranked_layers(
    plan: Plan,
    samples: SampleSet,
    bits: Mapping[str, int],
    grids: Mapping[str, ActivationGrid],
    progress: Tracker,
) -> list[LayerSensitivity]:
    """Measure every layer in `bits` on all samples."""
    results = tried_alone(plan, samples, bits, grids, progress)
    return in_order(plan, ((name, samples.evaluation(own)) for name, own in results))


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
