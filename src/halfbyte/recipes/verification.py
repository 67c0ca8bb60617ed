"""Compare the tidied graph, and then the written file, with the user's own model."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte._support.timing import median_milliseconds
from halfbyte.format.floats import float_reasons
from halfbyte.format.metadata import NOTES_KEY, encode_notes
from halfbyte.format.pieces import cut
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.onnxkit.batching import Feeds, Run, sample_count
from halfbyte.onnxkit.nodes import after_clamp, name_of
from halfbyte.onnxkit.runtime import Runner, Session
from halfbyte.recipes.job import Job
from halfbyte.scoring.collapse import CHANCE_STEPS, CollapseCheck, is_whole
from halfbyte.scoring.metrics import Scores, Signal, Tally, decibels, sample_errors
from halfbyte.simulate.simulation import Simulation

_CONVERSION_SAMPLES = 4
_SIMULATED_SAMPLES = 8
_VERDICT_SAMPLES = 32
# Float arithmetic in another order, or in float16, stays far below these shares of an output's
# variance and of its mean square.
_CONVERSION_SHARE = 1e-3
_ROUNDING_SHARES = {"float16": 1e-5, "float32": 1e-9}
_TIMING_SECONDS = 0.5
_MOST_ROUNDS = 50


def check_conversion(job: Job, reference: Session, module: Runner | None) -> None:
    """Raise unless the graph that is about to be quantized computes what the user's model does."""
    first, *others = job.calibration.fitted_originals[:_CONVERSION_SAMPLES]
    # The first goes alone, to try two batch lengths, and to show a module that keeps a state.
    feeds = [*job.batches([first]), *(job.batches(others) if others else ())]
    exported = [reference.run(batch) for batch in feeds]
    if module is not None:
        wanted = [module.run(batch) for batch in feeds]
        again = [module.run(batch) for batch in feeds] if reference.is_random else None
        if gap := _gap(job, exported, wanted, reference.selected, again):
            raise HalfbyteError(
                f"the module's export to ONNX does not compute what it does ({gap}); look for "
                "state that it keeps between calls, work outside torch, or an unusual option"
            )
    if gap := _gap(job, [job.network.run(batch) for batch in feeds], exported, reference.selected):
        raise HalfbyteError(
            f"halfbyte reads an operator of this model otherwise than ONNX Runtime does ({gap}); "
            "export it at a newer opset, and please report this"
        )


def _gap(
    job: Job,
    got: Sequence[Sequence[np.ndarray]],
    wanted: Sequence[Sequence[np.ndarray]],
    selected: Sequence[bool],
    again: Sequence[Sequence[np.ndarray]] | None = None,
) -> str | None:
    """Describe the first output that differs by more than rounding, or than two random draws."""
    if len(got[0]) != len(wanted[0]):
        return "the number of outputs differs"
    for index, name in enumerate(job.network.outputs):
        signals, allowed = [], []
        for batch, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
            a, b, is_list = ours[index], theirs[index], selected[index]
            if a.ndim != b.ndim or (a.shape != b.shape and not is_list):
                return f"output {name} has shape {list(a.shape)}, not {list(b.shape)}"
            signals.append(signal := Signal.of(b, float(sample_errors(a, b, 1, is_list).sum())))
            drawn = 8 * sample_errors(again[batch][index], b, 1, is_list).sum() if again else 0
            share = _ROUNDING_SHARES.get(b.dtype.name, _ROUNDING_SHARES["float32"])
            rounding = share * signal.energy + CHANCE_STEPS * is_whole(b)
            allowed.append(_CONVERSION_SHARE * signal.size * signal.power + rounding + drawn)
        total = sum(signals, Signal())
        if selected[index]:  # A tie may reorder the choices of one batch, but hardly of all.
            differs = all(x.noise > most for x, most in zip(signals, allowed, strict=True))
        else:
            differs = total.noise > max(sum(allowed), _CONVERSION_SHARE * total.size * total.power)
        if differs:
            return f"output {name} has a signal-to-noise of {decibels(total.noise_share):.0f} dB"
    return None


@dataclass(frozen=True)
class _Compared:
    """Three ways to compute the same `values`: the file, the user's model and the simulation."""

    values: list[ir.Value]
    file: Run
    original: Run
    simulated: Quantization


def write_checked(
    result: Quantization,
    job: Job,
    reference: Session,
    module: Runner | None,
    checked_on: str,
    most: int | None = None,
) -> tuple[bytes, dict[str, Any]]:
    """Return the file, with its distance from float on up to `most` samples noted, and findings."""
    written, indices = write(result), job.calibration.judged
    indices = indices[:: -(-len(indices) // (most or len(indices)))]
    try:
        onnx.checker.check_model(written, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise HalfbyteError(
            f"the quantized model fails ONNX's checker: {brief(error)}; if the float model passes "
            "it, please report this"
        ) from error
    session = Session(written, job.threads)
    findings: dict[str, Any] = {
        "milliseconds": latencies(reference, session, job.calibration.samples[indices[0]]),
        "left_float": float_reasons(result, {layer.name for layer in job.network.layers}),
    }
    # Random draws agree only within ONNX Runtime.
    original = reference if module is None or reference.is_random else module
    compared = _Compared(list(job.network.graph.outputs), session.run, original.run, result)
    if job.network.steady_outputs() != job.network.outputs:
        compared = _before_selection(compared, job, reference)
        checked_on = f"{checked_on}, before selection"
    distance, collapsed = _verify(compared, job, indices)
    if collapsed is not None:
        value = compared.values[collapsed]
        findings["collapsed_at"] = value.name if value.is_graph_output() else "a last layer"
    notes = result.notes | {
        "preprocessing": job.calibration.preprocessing.to_json(),
        "checked_on": checked_on,
        "distance": {k: round(v, 5) for k, v in asdict(distance).items() if v is not None},
        "collapsed": collapsed is not None,
    }
    next(e for e in written.metadata_props if e.key == NOTES_KEY).value = encode_notes(notes)
    return written.SerializeToString(), findings


def _before_selection(whole: _Compared, job: Job, reference: Session) -> _Compared:
    """Compare the last layers before a selection in place of the outputs that follow it."""
    network, names = job.network, job.network.steady_outputs()
    inputs = {spec.name: (spec.dtype, spec.shape) for spec in reference.inputs}
    # In a graph that was read from a file, only layers and outputs keep their names.
    layers = {name_of(after_clamp(layer.output)): layer.name for layer in network.layers}
    nodes = {name_of(node): node for node in whole.simulated.model.graph}
    own = [
        name if name in network.outputs else name_of(after_clamp(nodes[layers[name]].outputs[0]))
        for name in names
    ]
    piece = cut(whole.simulated, inputs, own)

    def spliced(run: Run, inner: Quantization) -> Run:
        session = Session(write(inner), job.threads)

        def both(feeds: Feeds) -> list[np.ndarray]:
            kept = set(names) & set(network.outputs)
            real = dict(zip(network.outputs, run(feeds), strict=True)) if kept else {}
            return [real.get(x, y) for x, y in zip(names, session.run(feeds), strict=True)]

        return both

    values = ir.convenience.create_value_mapping(network.graph)
    return _Compared(
        [values[name] for name in names],
        spliced(whole.file, piece),
        spliced(whole.original, cut(Quantization(network.model), inputs, names)),
        piece,
    )


def latencies(reference: Session, session: Session, sample: Feeds) -> dict[str, float]:
    """Return the median milliseconds of each on one sample."""
    calls = [model.timed(sample) for model in (reference, session)]
    first = sum(median_milliseconds(calls, 1))
    rounds = min(math.ceil(1e3 * _TIMING_SECONDS / first), _MOST_ROUNDS)
    return dict(zip(("float", "quantized"), median_milliseconds(calls, rounds), strict=True))


def _verify(compared: _Compared, job: Job, indices: list[int]) -> tuple[Scores, int | None]:
    """Return the file's distance from float, and the number of a value that has collapsed."""
    calibration, size = job.calibration, job.network.batch
    origin = calibration.origins[indices[0]]
    classifier = True if origin.label is not None else False if origin.regression else None
    distance, check = Tally(), CollapseCheck(compared.values, classifier)
    for feeds in job.progress(calibration.batches(indices, size), "Checking the file"):
        count, got, wanted = (
            sample_count(feeds, size),
            compared.file(feeds),
            compared.original(feeds),
        )
        distance.add(count, got, wanted)
        check.add(count, got, wanted, held_out=True)
    if check.collapsed() is not None or check.has_whole_numbers:  # Few samples may mislead.
        spare = sorted(set(calibration.fitted_originals) - set(indices))
        for feeds in calibration.batches(spare[: max(_VERDICT_SAMPLES - len(indices), 0)], size):
            got, wanted = compared.file(feeds), compared.original(feeds)
            check.add(sample_count(feeds, size), got, wanted, held_out=False)
    if (collapsed := check.collapsed()) is None:
        _check_simulation(compared, job, indices[:_SIMULATED_SAMPLES])
    return distance.scores(), collapsed


def _check_simulation(compared: _Compared, job: Job, indices: list[int]) -> None:
    expected, mismatch = Tally(), Tally()
    simulation = Simulation(compared.simulated, job.network.device)
    for feeds in job.batches(indices):
        count, simulated = sample_count(feeds, job.network.batch), simulation.run(feeds)
        simulated = [np.atleast_1d(output) for output in simulated]
        expected.add(count, simulated, compared.original(feeds))
        mismatch.add(count, compared.file(feeds), simulated)
        if job.network.is_random:  # The simulation draws the same numbers only the first time.
            break
    # One tie that falls the other way changes later roundings, so the two may differ by as much as
    # two independent draws of the rounding noise. Beyond that, the file is wrong.
    for index, gap in mismatch.signals.items():
        most = 4 * expected.signals[index].noise + 1e-4 * gap.size * gap.power
        if gap.noise > most + CHANCE_STEPS * is_whole(simulated[index]):
            saturates = any(x.codes.max() > 64 for x in compared.simulated.layers.values())
            remedy = "drop --full-range, which needs VNNI" if saturates else "please report this"
            raise HalfbyteError(
                "ONNX Runtime's result for the quantized model differs from the simulated one "
                f"(signal-to-noise {decibels(gap.noise_share):.0f} dB); {remedy}"
            )
