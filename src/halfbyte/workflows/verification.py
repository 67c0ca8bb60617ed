"""Run the written file in ONNX Runtime, and compare it with the simulation and with float."""

from collections.abc import Iterable

import onnx

from halfbyte.errors import HalfbyteError, brief
from halfbyte.graph.simulation import Simulation
from halfbyte.metrics import Scores, Tally
from halfbyte.runtime import Feeds, Session, batch_length, fill_batch

_SIMULATED_SAMPLES = 8
# A model has collapsed when its error holds this share of the float outputs' variance.
_COLLAPSED_SHARE = 0.5


def verify(
    written: onnx.ModelProto,
    reference: Session,
    simulation: Simulation,
    held_out: Iterable[Feeds],
    fixed_batch: int | None,
    threads: int | None,
    saturates: bool,
) -> tuple[Scores, bool]:
    """Return the file's distance from float, and whether it has collapsed."""
    try:
        onnx.checker.check_model(written, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise HalfbyteError(
            f"the quantized model fails ONNX's checker: {brief(error)}; if the float model passes "
            "it, please report this"
        ) from error
    session = Session(written, threads)
    distance, expected, mismatch, simulated_count = Tally(), Tally(), Tally(), 0
    for feeds in held_out:
        count = batch_length(feeds)
        distance.add(count, session.run(feeds), reference.run(feeds))
        if simulated_count < _SIMULATED_SAMPLES:
            feeds = fill_batch(feeds, fixed_batch or min(count, _SIMULATED_SAMPLES))
            simulated = simulation.run(feeds)
            expected.add(count, simulated, reference.run(feeds))
            mismatch.add(count, session.run(feeds), simulated)
            simulated_count += count
    collapsed = min(distance.noise_shares(), default=0) > _COLLAPSED_SHARE
    # One tie that falls the other way changes later roundings, so the two may differ by as much as
    # two independent draws of the rounding noise. Beyond that, the file is wrong.
    pairs = zip(mismatch.noise_shares(), expected.noise_shares(), strict=False)
    if not collapsed and any(gap > 4 * noise + 1e-4 for gap, noise in pairs):
        remedy = "drop --full-range, which needs VNNI" if saturates else "please report this"
        raise HalfbyteError(
            "ONNX Runtime's result for the quantized model differs from the simulated one "
            f"(signal-to-noise {mismatch.scores().snr_db:.0f} dB); {remedy}"
        )
    return distance.scores(), collapsed
