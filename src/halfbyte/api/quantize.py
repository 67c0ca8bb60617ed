"""The main job: a float model in, a checked low-bit ONNX file out."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib import import_module
from typing import Any

from halfbyte._support.errors import HalfbyteError, needs_extra
from halfbyte._support.files import PathLike
from halfbyte._support.memory import reusing_memory
from halfbyte._support.progress import Tracker, untracked
from halfbyte.api.model import CollapseError, QuantizedModel
from halfbyte.api.reports import prepare_report, write_report
from halfbyte.api.sources import check_data, input_files, open_model
from halfbyte.data.calibration import Sampling, gather
from halfbyte.data.preprocessing import Levels, Preprocessing, Size
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.settings import Settings, check_amount, check_count
from halfbyte.scoring.user_metric import load_metric

# A drop is measured on up to this many samples, or this share of too few.
_DROP_SAMPLES = 1024
_DROP_SHARE = 0.5
_CHECKED_BESIDE_DROP = 64  # The drop has just been measured on all of them.


@reusing_memory()
def quantize(
    model: Any,
    data: Any = None,
    *,
    weights: int = 4,
    activations: int = 8,
    method: str = "auto",
    samples: int = 256,
    keep: Mapping[str, int] | None = None,
    scales: str = "channel",
    max_size: float | None = None,
    max_drop: float | None = None,
    metric: Any = None,
    eval_data: Any = None,
    report: PathLike | None = None,
    mean: Levels | None = None,
    std: Levels | None = None,
    resize: Size | None = None,
    crop: Size | None = None,
    bgr: bool | None = None,
    full_range: bool = False,
    clipping: bool = True,
    allocation: bool = True,
    correction: bool = True,
    allow_collapse: bool = False,
    seed: int = 0,
    device: str = "cpu",
    threads: int | None = None,
    progress: Tracker = untracked,
) -> QuantizedModel:
    """Quantize an ONNX file, `timm/NAME` or an `nn.Module`, which is left untouched.

    `data` is a folder of images, a .npy or .npz file, arrays, a DataLoader or any iterable; without
    it, synthetic images are used. The other arguments are the command's options, which
    docs/reference.md describes. Raises `HalfbyteError` on bad input, and `CollapseError` if the
    result no longer resembles the float model.
    """
    given = dict(locals())
    settings = Settings(weights, activations, method, keep or {}, full_range, clipping, allocation,
                        correction, seed, scales, max_size)  # fmt: skip
    check_count("--samples", samples)
    check_count("--threads", threads)
    _check_budget(max_drop, max_size, real=data is not None or eval_data is not None)
    if metric is not None and max_drop is None and report is None:
        raise HalfbyteError("--metric serves --max-drop and --report; add one, or use evaluate")
    check_data(data, eval_data)
    metric, named = load_metric(metric), metric
    source, data = open_model(model, Preprocessing(mean, std, resize, crop, bgr), data)
    sources = (*source.files, *input_files(data, eval_data, metric=named))
    command = prepare_report(report, sources, quantize, given)
    reference = Session(source.proto, threads)
    wanted = Sampling(samples, top_up=method == "auto", labelled=report is not None)
    if max_drop is not None:
        wanted = replace(wanted, held_out=_DROP_SAMPLES, share=_DROP_SHARE, labelled=True)
    calibration = gather(reference, data, eval_data, source.preprocessing, wanted, seed, progress)
    overlap = bool(set(calibration.held_out) & set(calibration.fitted))
    if max_drop is not None and overlap:
        raise HalfbyteError("--max-drop needs samples to measure on; give more, or --eval-data")

    with needs_extra():  # Imported last: they take seconds, and bad input should fail at once.
        from halfbyte.graph.device import torch_settings
        from halfbyte.graph.network import Network
        from halfbyte.recipes.budget import within_drop
        from halfbyte.recipes.job import Job
        from halfbyte.recipes.screening import without_wild_readings
        from halfbyte.recipes.verification import check_conversion, write_checked

    if method == "auto":
        calibration = without_wild_readings(calibration)
    findings: dict[str, Any] = {}
    observed: dict[object, Any] | None = None if max_drop is None else {}
    with torch_settings(device, threads) as place:
        recipe = import_module(f"halfbyte.recipes.{method}")

        def new_job(settings: Settings) -> Job:  # A recipe changes the graph that it works on.
            network = Network(source.proto, calibration.samples[0], place)
            return Job(network, calibration, settings, progress, observed)

        job = new_job(settings)
        check_conversion(job, reference, source.module)
        result: Quantization
        if max_drop is None:
            result = recipe.run(job)
        else:
            result, drop, wide = within_drop(
                job, lambda tried: recipe.run(new_job(tried)), reference, metric, max_drop
            )
            findings = {"drop": asdict(drop), "max_drop": max_drop, "left_wide": wide}
        result.notes = {
            "settings": settings.noted(),
            "float_bytes": reference.bytes,
            "real_samples": calibration.real,
        }
        if max_size is not None:
            result.notes["settings"]["weights"] = round(result.mean_bits, 2)
        kind = "synthetic images" if data is None and eval_data is None else "samples"
        checked_on = "fitted samples" if overlap else f"held-out {kind}"
        most = None if max_drop is None else _CHECKED_BESIDE_DROP
        content, checks = write_checked(result, job, reference, source.module, checked_on, most)
        quantized = QuantizedModel(content, sources, findings | checks)
        if report is not None:  # Also of a collapsed model: it shows where the trouble is.
            from halfbyte.report.facts import model_page

            def page() -> bytes:
                untouched = new_job(settings)
                return model_page(quantized, untouched, reference, metric, checked_on, command)

            quantized.findings.update(write_report(report, page))

    if quantized.notes["collapsed"] and not allow_collapse:
        where = f" at {checks['collapsed_at']}" if len(reference.selected) > 1 else ""
        raise CollapseError(
            f"the quantized model has collapsed{where} (signal-to-noise "
            f"{quantized.distance.snr_db:.1f} dB); use more bits, --method auto or real --data, or "
            "pass --allow-collapse to keep it",
            quantized,
        )
    return quantized


def _check_budget(max_drop: float | None, max_size: float | None, real: bool) -> None:
    check_amount("--max-drop", max_drop)
    if max_drop is None:
        return
    if max_size is not None:
        raise HalfbyteError("--max-size and --max-drop are two budgets; give one")
    elif not real:
        raise HalfbyteError("--max-drop is measured on real samples; give --data or --eval-data")
