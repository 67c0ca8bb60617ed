"""Set the file beside the float model and beside plain int8, in the task's metric."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from halfbyte._support.errors import brief
from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.format.writer import write
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.closing_check import latencies
from halfbyte.recipes.float_model import FloatModel
from halfbyte.recipes.observation import Observer
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.settings import Settings
from halfbyte.scoring.evaluator import Evaluation
from halfbyte.scoring.sample_set import SampleSet

_PLAIN_SAMPLES = 32


def verdict(
    model: FloatModel,
    session: Session,
    result: Evaluation,
    samples: SampleSet,
    calibration: Calibration,
    milliseconds: Mapping[str, float] | None,
    progress: Tracker,
) -> dict[str, Any]:
    """`result` is that of the file's `session` on `samples`, and `milliseconds` any known times."""
    timed, scores = calibration.samples[calibration.judged[0]], result.scores()
    times = milliseconds or latencies(model.session, session, timed)
    few = replace(calibration, fitted=calibration.fitted_originals[:_PLAIN_SAMPLES])
    try:
        plain = _plain_int8(model, few, progress)
        # The machine's speed drifts, so what counts is the ratio to float when they took turns.
        own = latencies(model.session, plain, timed)
        latency = times["float"] * own["quantized"] / own["float"]
        int8 = _row(plain, samples.evaluate(plain), latency)
    except Exception as error:  # Whatever stops a comparison must not cost the page.
        int8 = {"error": brief(error)}
    kl, snr_db = result.closeness()
    return {
        "float": {
            "score": scores.reference_metric if result.has_truth else None,
            "drop": None,
            "bytes": model.session.bytes,
            "milliseconds": times["float"],
        },
        "int8": int8,
        "file": _row(session, result, times["quantized"]),
        "plain_samples": len(few.fitted),
        "measure": scores.measure,
        "has_truth": result.has_truth,
        "task": model.tasks.lead.name,
        "described": model.tasks.described,
        "kl": kl,
        "snr_db": snr_db,
    }


def _plain_int8(model: FloatModel, calibration: Calibration, progress: Tracker) -> Session:
    settings = Settings(method="nearest", weights=8)
    observer = Observer(calibration, model.loss, settings.seed, progress)
    made = Plan.start(model.network, settings).made(calibration, observer, progress)
    return Session(write(made), model.network.threads)


def _row(session: Session, result: Evaluation, milliseconds: float) -> dict[str, Any]:
    return {
        "score": result.scores().metric,
        "drop": result.drop(),
        "bytes": session.bytes,
        "milliseconds": milliseconds,
    }
