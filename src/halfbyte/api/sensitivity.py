"""Quantize each layer alone, and rank the layers by what that costs."""

from dataclasses import dataclass
from typing import Any

from halfbyte._support.errors import HalfbyteError, needs_extra
from halfbyte._support.files import PathLike
from halfbyte._support.memory import reusing_memory
from halfbyte._support.progress import Tracker, untracked
from halfbyte.api.reports import prepare_report, write_report
from halfbyte.api.sources import check_data, input_files, open_model
from halfbyte.data.calibration import Sampling, gather
from halfbyte.data.preprocessing import Levels, Preprocessing, Size
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.settings import Settings, check_count
from halfbyte.scoring.evaluator import LayerSensitivity
from halfbyte.scoring.user_metric import load_metric


@dataclass(frozen=True)
class Sensitivity:
    """`layers` runs from the most sensitive to the least. `measure` says what points are."""

    measure: str
    ranked_by: str
    samples: int
    float_score: float
    layers: list[LayerSensitivity]


@reusing_memory()
def sensitivity(
    model: Any,
    data: Any,
    *,
    weights: int = 4,
    activations: int = 8,
    scales: str = "channel",
    samples: int = 128,
    metric: Any = None,
    report: PathLike | None = None,
    mean: Levels | None = None,
    std: Levels | None = None,
    resize: Size | None = None,
    crop: Size | None = None,
    bgr: bool | None = None,
    seed: int = 0,
    device: str = "cpu",
    threads: int | None = None,
    progress: Tracker = untracked,
) -> Sensitivity:
    """Round one layer's weights and input at a time, with the rest in float, and rank the layers.

    They are ranked by `metric`, else by accuracy if `data` has labels, else by distance from float.
    """
    given = dict(locals())
    settings = Settings(weights, activations, "nearest", scales=scales, seed=seed)
    check_count("--samples", samples)
    check_count("--threads", threads)
    if data is None:
        raise HalfbyteError("sensitivity is measured on real samples; give --data")
    check_data(data)
    metric, named = load_metric(metric), metric
    source, data = open_model(model, Preprocessing(mean, std, resize, crop, bgr), data)
    sources = (*source.files, *input_files(data, metric=named))
    command = prepare_report(report, sources, sensitivity, given)
    reference = Session(source.proto, threads)
    wanted = Sampling(samples, held_out=0, labelled=True)
    calibration = gather(reference, data, None, source.preprocessing, wanted, seed, progress)

    with needs_extra():
        from halfbyte.graph.device import torch_settings
        from halfbyte.graph.network import Network
        from halfbyte.recipes.job import Job
        from halfbyte.recipes.ranking import ranked_layers
        from halfbyte.recipes.verification import check_conversion

    with torch_settings(device, threads) as place:
        job = Job(
            Network(source.proto, calibration.samples[0], place), calibration, settings, progress
        )
        check_conversion(job, reference, source.module)
        evaluator = job.evaluator(calibration.fitted, reference, metric)
        layers = ranked_layers(job, evaluator, dict.fromkeys(job.widths, weights), activations)
    if report is not None:
        from halfbyte.report.facts import sensitivity_page

        write_report(report, lambda: sensitivity_page(layers, evaluator, command))
    return Sensitivity(
        evaluator.measure, evaluator.criterion, evaluator.samples, evaluator.reference.score, layers
    )
