"""Run the written file in ONNX Runtime, and compare it with the simulation and with float."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import onnx

from halfbyte.errors import HalfbyteError, brief
from halfbyte.format.floats import float_reasons
from halfbyte.format.metadata import NOTES_KEY, encode_notes
from halfbyte.format.nodes import after_clamp, name_of
from halfbyte.format.pieces import cut
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.graph.simulation import Simulation
from halfbyte.metrics import Scores, Tally, class_count
from halfbyte.runtime import Feeds, Session, batch_length, fill_batch
from halfbyte.timing import median_milliseconds
from halfbyte.workflows.job import Job

_SIMULATED_SAMPLES = 8
# A model has collapsed when its error holds this share of the float outputs' variance.
_COLLAPSED_SHARE = 0.5
_TIMING_SECONDS = 0.5
_MOST_ROUNDS = 50


def write_checked(
    result: Quantization, job: Job, reference: Session, checked_on: str, most: int | None = None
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
    session, compared = Session(written, job.threads), result
    findings: dict[str, Any] = {
        "milliseconds": latencies(reference, session, job.calibration.samples[indices[0]]),
        "left_float": float_reasons(result, {layer.name for layer in job.network.layers}),
    }
    if (names := job.network.steady_outputs()) != job.network.outputs:
        inputs = {spec.name: (spec.dtype, spec.shape) for spec in reference.inputs}
        reference = Session(write(cut(Quantization(job.network.model), inputs, names)), job.threads)
        compared = cut(result, inputs, _same_values(names, job, result))
        session, checked_on = (
            Session(write(compared), job.threads),
            f"{checked_on}, before selection",
        )
    batches = job.progress(job.calibration.batches(indices, job.network.batch), "Checking the file")
    distance, collapsed = _verify(
        session, reference, Simulation(compared, job.network.device), batches, job
    )
    notes = result.notes | {
        "preprocessing": job.calibration.preprocessing.to_json(),
        "checked_on": checked_on,
        "distance": {k: round(v, 5) for k, v in asdict(distance).items() if v is not None},
        "collapsed": collapsed,
    }
    next(e for e in written.metadata_props if e.key == NOTES_KEY).value = encode_notes(notes)
    return written.SerializeToString(), findings


def _same_values(names: Sequence[str], job: Job, result: Quantization) -> list[str]:
    """Find layers' outputs in a graph that was read from a file, where only layers keep names."""
    layers = {name_of(after_clamp(layer.output)): layer.name for layer in job.network.layers}
    nodes = {name_of(node): node for node in result.model.graph}
    return [name_of(after_clamp(nodes[layers[name]].outputs[0])) for name in names]


def latencies(reference: Session, session: Session, sample: Feeds) -> dict[str, float]:
    """Return the median milliseconds of each on one sample."""
    calls = [partial(model.run, sample) for model in (reference, session)]
    first = sum(median_milliseconds(calls, 1))
    rounds = min(math.ceil(1e3 * _TIMING_SECONDS / first), _MOST_ROUNDS)
    return dict(zip(("float", "quantized"), median_milliseconds(calls, rounds), strict=True))


def _verify(
    session: Session,
    reference: Session,
    simulation: Simulation,
    held_out: Iterable[Feeds],
    job: Job,
) -> tuple[Scores, bool]:
    """Return the file's distance from float, and whether it has collapsed."""
    distance, centred, expected, mismatch = (Tally() for _ in range(4))
    simulated_count = 0
    for feeds in held_out:
        count, got, wanted = batch_length(feeds), session.run(feeds), reference.run(feeds)
        distance.add(count, got, wanted)
        if class_count(wanted, count):  # A shift of all scores changes no class.
            ours, theirs = ([y - y.mean(1, keepdims=True)] for (y,) in (got, wanted))
            centred.add(count, ours, theirs)
        if simulated_count < _SIMULATED_SAMPLES:
            feeds = fill_batch(feeds, job.network.fixed_batch or min(count, _SIMULATED_SAMPLES))
            if batch_length(feeds) != count:
                got, wanted = session.run(feeds), reference.run(feeds)
            simulated = list(map(np.atleast_1d, simulation.run(feeds)))
            expected.add(count, simulated, wanted)
            mismatch.add(count, got, simulated)
            simulated_count += count
    shares = distance.noise_shares() + centred.noise_shares()
    collapsed = min(shares, default=0) > _COLLAPSED_SHARE
    # One tie that falls the other way changes later roundings, so the two may differ by as much as
    # two independent draws of the rounding noise. Beyond that, the file is wrong.
    pairs = zip(mismatch.noise_shares(), expected.noise_shares(), strict=False)
    if not collapsed and any(gap > 4 * noise + 1e-4 for gap, noise in pairs):
        saturates = any(x.codes.max() > 64 for x in simulation.quantization.layers.values())
        remedy = "drop --full-range, which needs VNNI" if saturates else "please report this"
        raise HalfbyteError(
            "ONNX Runtime's result for the quantized model differs from the simulated one "
            f"(signal-to-noise {mismatch.scores().snr_db:.0f} dB); {remedy}"
        )
    return distance.scores(), collapsed
