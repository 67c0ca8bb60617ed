"""Write the file, and compare it in ONNX Runtime with the user's model and with the simulation."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte._support.progress import Tracker
from halfbyte._support.timing import median_milliseconds
from halfbyte.data.calibration import Calibration
from halfbyte.format.floats import float_reasons
from halfbyte.format.metadata import NOTES_KEY, encode_notes
from halfbyte.format.pieces import cut
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.graph.network import Network
from halfbyte.onnxkit.batching import Feeds, Run, sample_count
from halfbyte.onnxkit.nodes import after_clamp, name_of
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.float_model import FloatModel
from halfbyte.scoring.collapse import collapsed_output
from halfbyte.scoring.evaluator import Compared, Evaluation, Scores
from halfbyte.scoring.noise import decibels
from halfbyte.simulate.simulation import Simulation

_SIMULATED_SAMPLES = 8
_VERDICT_SAMPLES = 32
_TIMING_SECONDS = 0.5
_MOST_ROUNDS = 50


class Checked(NamedTuple):
    """The file, its latency and float's, why layers stay float, and any output that collapsed."""

    content: bytes
    milliseconds: dict[str, float]
    left_float: dict[str, str]
    collapsed_at: str | None


@dataclass(frozen=True)
class _Routes:
    """Three ways to compute the same `values`: the file, the user's model and the simulation."""

    values: list[ir.Value]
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
) -> Checked:
    """The file notes its distance from float, on up to `most` samples."""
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
    compared = _Routes(list(network.graph.outputs), session.run, model.original.run, result)
    if network.steady_outputs() != network.outputs:
        compared = _before_selection(compared, model)
        checked_on = f"{checked_on}, before selection"
    distance, collapsed = _verify(compared, network, calibration, indices, progress)
    if collapsed is None:
        _check_simulation(compared, network, calibration, indices[:_SIMULATED_SAMPLES])
    notes = result.notes | {
        "preprocessing": calibration.preprocessing.to_json(),
        "checked_on": checked_on,
        "distance": {k: round(v, 5) for k, v in asdict(distance).items() if v is not None},
        "collapsed": collapsed is not None,
    }
    next(e for e in written.metadata_props if e.key == NOTES_KEY).value = encode_notes(notes)
    left_float = float_reasons(result, {layer.name for layer in network.layers})
    place = collapsed and (collapsed.name if collapsed.is_graph_output() else "a last layer")
    return Checked(written.SerializeToString(), milliseconds, left_float, place or None)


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
    return _Routes([*map(network.value, names)], spliced(whole.file, piece), original, piece)


def _verify(
    compared: _Routes,
    network: Network,
    calibration: Calibration,
    indices: list[int],
    progress: Tracker,
) -> tuple[Scores, ir.Value | None]:
    """Return the file's distance from float, and a value that has collapsed."""

    def outputs(chosen: Iterable[int]) -> Iterable[Compared]:
        for feeds in calibration.batches(chosen, network.batch):
            yield compared.file(feeds), compared.original(feeds), sample_count(feeds, network.batch)

    origin = calibration.origins[indices[0]]
    labelled = True if origin.label is not None else False if origin.regression else None
    held_out = Evaluation.of(progress(outputs(indices), "Checking the file"))
    collapsed = collapsed_output(compared.values, held_out, held_out, labelled)
    if collapsed is not None or not all(x.fractions for x in held_out.sums):  # A few may mislead.
        spare = sorted(set(calibration.fitted_originals) - set(indices))
        wider = held_out.extended(outputs(spare[: max(_VERDICT_SAMPLES - len(indices), 0)]))
        collapsed = collapsed_output(compared.values, held_out, wider, labelled)
    return held_out.scores(), collapsed


def _check_simulation(
    compared: _Routes, network: Network, calibration: Calibration, indices: list[int]
) -> None:
    simulation, expected, mismatch = Simulation(compared.simulated, network.device), [], []
    # The simulation draws the same random numbers as the others only the first time.
    for feeds in network.batches(calibration, indices[:1] if network.is_random else indices):
        count = sample_count(feeds, network.batch)
        simulated = [np.atleast_1d(output) for output in simulation.run(feeds)]
        expected.append((simulated, compared.original(feeds), count))
        mismatch.append((compared.file(feeds), simulated, count))
    # One tie that falls the other way changes later roundings, so the two may differ by as much as
    # two independent draws of the rounding noise. Beyond that, the file is wrong.
    for gap, usual in zip(Evaluation.of(mismatch).sums, Evaluation.of(expected).sums, strict=True):
        if gap.sure_noise > 4 * usual.noise + 1e-4 * gap.size * gap.power:
            saturates = any(x.codes.max() > 64 for x in compared.simulated.layers.values())
            remedy = "drop --full-range, which needs VNNI" if saturates else "please report this"
            raise HalfbyteError(
                "ONNX Runtime's result for the quantized model differs from the simulated one "
                f"(signal-to-noise {decibels(gap.noise_share):.0f} dB); {remedy}"
            )
