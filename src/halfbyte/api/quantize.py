"""The main job: a float model in, a checked low-bit ONNX file out."""

import logging
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from halfbyte._support.errors import HalfbyteError
from halfbyte.api.model import CollapseError, Findings, QuantizedModel
from halfbyte.api.opening import Opening
from halfbyte.api.options import Quantize, takes
from halfbyte.data.calibration import Calibration, Sampling
from halfbyte.data.picture_sets import is_picture_set
from halfbyte.format.records import Quantization
from halfbyte.recipes.screening import without_wild_readings
from halfbyte.scoring.sample_set import truth_of
from halfbyte.scoring.user_metric import Metric

if TYPE_CHECKING:
    from halfbyte.recipes.float_model import FloatModel

# A drop is measured on up to this many samples, or this share of too few.
_DROP_SAMPLES = 1024
_DROP_SHARE = 0.5
_CHECKED_BESIDE_DROP = 64  # The drop has just been measured on all of them.

log = logging.getLogger("halfbyte")


@takes(Quantize)
def quantize(asked: Quantize) -> QuantizedModel:
    """Quantize an ONNX file, `timm/NAME` or an `nn.Module`, which is left untouched.

    `data` is a folder of images, a .npy or .npz file, arrays, a DataLoader or any iterable; without
    it, synthetic images are used. The other arguments are the command's options, which
    docs/reference.md describes. Raises `HalfbyteError` on bad input, and `CollapseError` if the
    result no longer resembles the float model. KeyboardInterrupt ends the search of `max_drop` with
    the best model that has met it, if one has.
    """
    opening = Opening(asked, asked.model, asked.data, asked.eval_data)
    calibration, checked_on = _samples(asked, opening)
    with opening.float_model(calibration) as model:
        from halfbyte.recipes.closing_check import write_checked
        from halfbyte.report.facts import model_sections

        if asked.max_drop is not None and opening.metric is None:
            model.tasks.require_metric("--max-drop")
        labelled = opening.metric is None and _labels_fit(asked, model, calibration)
        result, findings = _fit(asked, model, calibration, opening.metric)
        most = None if asked.max_drop is None else _CHECKED_BESIDE_DROP
        checked = write_checked(
            result, model, calibration, asked.progress, checked_on, most, labelled
        )
        if checked.drop:
            findings.setdefault("drop", checked.drop)
        findings["wide"] = list(result.wide)
        findings["task"] = model.tasks.described
        findings |= {"milliseconds": checked.milliseconds, "left_float": checked.left_float}
        quantized = QuantizedModel(checked.content, opening.files, findings)
        facts = quantized.to_onnx, findings, model, calibration, opening.metric, checked_on
        sections = partial(model_sections, asked, *facts, asked.progress)
        # Also of a collapsed model: the report shows where the trouble is.
        if error := opening.write_report("quantize", sections):
            findings["report_error"] = error
    if checked.collapsed_at and not asked.allow_collapse:
        where = f" at {checked.collapsed_at}" if len(model.network.outputs) > 1 else ""
        raise CollapseError(
            f"the quantized model has collapsed{where} (signal-to-noise "
            f"{quantized.distance.snr_db:.1f} dB); use more bits, --method auto or real --data, or "
            "pass --allow-collapse to keep it",
            quantized,
        )
    return quantized


def _samples(asked: Quantize, opening: Opening) -> tuple[Calibration, str]:
    """Return the samples, and what to call those that the file is checked on."""
    auto, count = asked.method == "auto", asked.samples or asked.spent.samples
    sampling = Sampling(count, asked.spent.checked, top_up=auto, labelled=asked.report is not None)
    sampling = replace(sampling, held_back=asked.spent.held_back)
    if asked.max_drop is not None:
        sampling = replace(sampling, held_out=_DROP_SAMPLES, share=_DROP_SHARE, labelled=True)
    calibration = opening.gather(sampling)
    if sampling.held_back and not calibration.held_back:
        log.warning("Not tuning: there are too few samples to judge that by. Give 40 or more.")
    calibration = without_wild_readings(calibration) if auto else calibration
    if not set(calibration.held_out) & set(calibration.fitted):
        made_up = asked.data is None and asked.eval_data is None
        return calibration, f"held-out {'synthetic images' if made_up else 'samples'}"
    if asked.max_drop is not None:
        raise HalfbyteError("--max-drop needs samples to measure on; give more, or --eval-data")
    return calibration, "fitted samples"


def _labels_fit(asked: Quantize, model: "FloatModel", calibration: Calibration) -> bool:
    """Say whether the samples to check on have labels for the task. Raise now if they are wrong.

    Where only the summary would show them, what came with class folders or a loader is left out.
    """
    indices = calibration.judged[:_CHECKED_BESIDE_DROP]
    try:
        if truth_of(calibration, indices, model.tasks) is None:
            return False
        return math.isfinite(model.sample_set(calibration, indices).reference.score)
    except HalfbyteError as error:
        data = asked.data if asked.eval_data is None else asked.eval_data
        in_files = isinstance(data, str | os.PathLike) and is_picture_set(Path(data))
        if asked.max_drop is not None or (in_files and calibration.targets(indices[:1])):
            raise
        log.warning("Ignoring the labels: %s.", error)
        return False


def _fit(
    asked: Quantize, model: "FloatModel", calibration: Calibration, metric: Metric | None
) -> tuple[Quantization, Findings]:
    from halfbyte.recipes.budget import attempts_within, smallest
    from halfbyte.recipes.observation import Observer
    from halfbyte.recipes.plan import Plan
    from halfbyte.recipes.ranking import least_sensitive_first

    plan, progress, findings = Plan.start(model.network, asked), asked.progress, Findings()
    observer = Observer(calibration, model.loss, asked.seed, progress, asked.spent.probed)
    make = partial(Plan.made, calibration=calibration, observer=observer, progress=progress)
    if asked.max_drop is None:
        result = make(plan)
    else:
        samples = model.sample_set(calibration, calibration.held_out, metric)
        order = partial(least_sensitive_first, plan, model, calibration, progress=progress)
        attempts = attempts_within(plan, make, order, samples, asked.max_drop)
        (result, drop, wide), stopped = smallest(attempts)
        findings = Findings(drop=drop, max_drop=asked.max_drop, left_wide=wide, stopped=stopped)
    settings = asked.noted() | ({"weights": round(result.mean_bits, 2)} if asked.max_size else {})
    real = calibration.real and calibration.real + len(calibration.held_back)
    notes = {"float_bytes": model.session.bytes, "real_samples": real}
    return replace(result, notes={"settings": settings, **notes}), findings
