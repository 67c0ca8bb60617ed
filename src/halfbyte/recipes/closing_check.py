"""Write the file, and compare it in ONNX Runtime with the user's model and with the simulation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte._support.progress import Tracker
from halfbyte._support.timing import median_milliseconds
from halfbyte.data.calibration import Calibration
from halfbyte.format.floats import float_reasons
from halfbyte.format.metadata import DISTANCES, NOTES_KEY, encode_notes
from halfbyte.format.pieces import cut
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.graph.network import Network
from halfbyte.onnxkit.batching import Feeds, Run, sample_count
from halfbyte.onnxkit.nodes import after_clamp, name_of
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.float_model import FloatModel
from halfbyte.scoring.collapse import collapsed_output
from halfbyte.scoring.evaluator import Compared, Drop, Evaluation, Evaluator, Scores
from halfbyte.scoring.noise import Sums, decibels, sample_errors
from halfbyte.scoring.sample_set import truth_of
from halfbyte.simulate.simulation import Simulation
from halfbyte.tasks import Tasks
from halfbyte.tasks.task import Outputs

_SIMULATED_SAMPLES = 8
_VERDICT_SAMPLES = 32
_TIMING_SECONDS = 0.5
_MOST_ROUNDS = 50


class Checked(NamedTuple):
    """The file, its latency and float's, why layers stay float, and any output that collapsed.

    With labels, it has a `drop`.
    """

    content: bytes
    milliseconds: dict[str, float]
    left_float: dict[str, str]
    collapsed_at: str | None
    drop: Drop | None


@dataclass(frozen=True)
class _Routes:
    """Three ways to compute the same `values`: the file, the user's model and the simulation."""

    values: list[ir.Value]
    tasks: Tasks
    file: Run
    original: Run
    simulated: Quantization


def write_checked(
    result: Quantization,
    model: FloatModel,
    calibration: Calibration,
    progress: Tracker,
    checked_on: str,
    most: int | None = None,
    labelled: bool = False,
) -> Checked:
    """The file notes its distance from float, on up to `most` samples, and if they are `labelled`
    its score."""
    written, indices, network = write(result), calibration.judged, model.network
    indices = indices[:: -(-len(indices) // (most or len(indices)))]
    try:
        onnx.checker.check_model(written, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise HalfbyteError(
            f"the quantized model fails ONNX's checker: {brief(error)}; if the float model passes "
            "it, please report this"
        ) from error
    session = Session(written, network.threads)
    milliseconds = latencies(model.session, session, calibration.samples[indices[0]])
    whole = _Routes([*network.graph.outputs], model.tasks, session.run, model.original.run, result)
    compared = whole
    if network.steady_outputs() != network.outputs:
        compared = _before_selection(compared, model)
        checked_on = f"{checked_on}, before selection"

    def evaluated(routes: _Routes, selected: Sequence[bool], labelled: bool) -> Evaluation:
        batches = _outputs(routes, network, calibration, indices, labelled)
        return Evaluator(routes.tasks, selected).evaluate(progress(batches, "Checking the file"))

    scored: Evaluation | None
    if compared is whole:
        held_out = scored = evaluated(whole, model.session.selected, labelled)
    else:
        measured = model.tasks.lead.measured
        scored = evaluated(whole, model.session.selected, labelled) if measured else None
        held_out = evaluated(compared, (), False)
    if (collapsed := _collapsed(compared, held_out, network, calibration, indices)) is None:
        _check_simulation(compared, network, calibration, indices[:_SIMULATED_SAMPLES])
    notes = {name: x for name, x in result.notes.items() if name not in ("task", "metric")} | {
        "preprocessing": calibration.preprocessing.to_json(),
        "checked_on": checked_on,
        "collapsed": collapsed is not None,
        **_noted(held_out.scores(), scored.scores() if scored else None, model.tasks),
    }
    next(e for e in written.metadata_props if e.key == NOTES_KEY).value = encode_notes(notes)
    left_float = float_reasons(result, {layer.name for layer in network.layers})
    place = collapsed and (collapsed.name if collapsed.is_graph_output() else "a last layer")
    drop = scored.drop() if scored and scored.has_truth else None
    return Checked(written.SerializeToString(), milliseconds, left_float, place or None, drop)


def _noted(distance: Scores, scores: Scores | None, tasks: Tasks) -> dict[str, Any]:
    """Return the notes on how the file scored. A guess at the task is not worth remembering."""
    figures = {name: getattr(distance, name) for name in DISTANCES}
    notes: dict[str, Any] = {
        "distance": {k: round(x, 5) for k, x in figures.items() if x is not None}
    }
    if tasks.sure:
        notes["task"] = tasks.names
    if scores and scores.measure not in (None, "agreement"):
        values = (float(f"{x:.5g}") for x in (scores.metric, scores.reference_metric))
        notes["metric"] = [scores.measure, *values]
    return notes


def latencies(reference: Session, session: Session, sample: Feeds) -> dict[str, float]:
    """Return the median milliseconds of each on one sample."""
    calls = [model.timed(sample) for model in (reference, session)]
    first = sum(median_milliseconds(calls, 1))
    rounds = min(math.ceil(1e3 * _TIMING_SECONDS / first), _MOST_ROUNDS)
    return dict(zip(("float", "quantized"), median_milliseconds(calls, rounds), strict=True))


def _before_selection(whole: _Routes, model: FloatModel) -> _Routes:
    """Compare the last layers before a selection in place of the outputs that follow it."""
    network, names = model.network, model.network.steady_outputs()
    inputs = {spec.name: (spec.dtype, spec.shape) for spec in model.session.inputs}
    # In a graph that was read from a file, only layers and outputs keep their names.
    layers = {name_of(after_clamp(layer.output)): layer.name for layer in network.layers}
    nodes = {name_of(node): node for node in whole.simulated.model.graph}
    own = [
        name if name in network.outputs else name_of(after_clamp(nodes[layers[name]].outputs[0]))
        for name in names
    ]
    piece = cut(whole.simulated, inputs, own)

    def spliced(run: Run, inner: Quantization) -> Run:
        session, kept = Session(write(inner), network.threads), set(names) & set(network.outputs)

        def both(feeds: Feeds) -> list[np.ndarray]:
            real = dict(zip(network.outputs, run(feeds), strict=True)) if kept else {}
            return [real.get(x, y) for x, y in zip(names, session.run(feeds), strict=True)]

        return both

    original = spliced(whole.original, cut(Quantization(network.model), inputs, names))
    return _Routes(
        [*map(network.value, names)],
        model.tasks_at(names),
        spliced(whole.file, piece),
        original,
        piece,
    )


def _outputs(
    compared: _Routes,
    network: Network,
    calibration: Calibration,
    indices: list[int],
    labelled: bool = False,
) -> Iterator[Compared]:
    done = 0
    for feeds in calibration.batches(indices, network.batch):
        own = indices[done : (done := done + sample_count(feeds, network.batch))]
        truth = truth_of(calibration, own, compared.tasks) if labelled else None
        yield compared.file(feeds), compared.original(feeds), len(own), truth


def _collapsed(
    compared: _Routes,
    held_out: Evaluation,
    network: Network,
    calibration: Calibration,
    indices: list[int],
) -> ir.Value | None:
    collapsed = collapsed_output(compared.values, held_out, held_out)
    if collapsed is not None or not all(x.fractions for x in held_out.sums):  # A few may mislead.
        spare = sorted(set(calibration.fitted_originals) - set(indices))
        spare = spare[: max(_VERDICT_SAMPLES - len(indices), 0)]
        evaluator, batches = (
            Evaluator(compared.tasks),
            _outputs(compared, network, calibration, spare),
        )
        more = [evaluator.compare(*batch) for batch in batches]
        wider = Evaluation(compared.tasks, [*held_out.batches, *more])
        collapsed = collapsed_output(compared.values, held_out, wider)
    return collapsed


def _sums(got: Outputs, wanted: Outputs) -> list[Sums]:
    return [Sums.of(a, b, sample_errors(a, b, 1)) for a, b in zip(got, wanted, strict=True)]


def _check_simulation(
    compared: _Routes, network: Network, calibration: Calibration, indices: list[int]
) -> None:
    simulation, expected, mismatch = Simulation(compared.simulated, network.device), [], []
    # The simulation draws the same random numbers as the others only the first time.
    for feeds in network.batches(calibration, indices[:1] if network.is_random else indices):
        simulated = [np.atleast_1d(output) for output in simulation.run(feeds)]
        expected.append(_sums(simulated, compared.original(feeds)))
        mismatch.append(_sums(compared.file(feeds), simulated))
    # One tie that falls the other way changes later roundings, so the two may differ by as much as
    # two independent draws of the rounding noise. Beyond that, the file is wrong.
    totals = ([sum(own, Sums()) for own in zip(*x, strict=True)] for x in (mismatch, expected))
    for gap, usual in zip(*totals, strict=True):
        if gap.sure_noise > 4 * usual.noise + 1e-4 * gap.size * gap.power:
            saturates = any(x.codes.max() > 64 for x in compared.simulated.layers.values())
            remedy = "drop --full-range, which needs VNNI" if saturates else "please report this"
            raise HalfbyteError(
                "ONNX Runtime's result for the quantized model differs from the simulated one "
                f"(signal-to-noise {decibels(gap.noise_share):.0f} dB); {remedy}"
            )
