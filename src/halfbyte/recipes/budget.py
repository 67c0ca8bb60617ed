"""`--max-drop`: lower layers from the least sensitive, and stop before the threshold breaks."""

import logging
from collections.abc import Callable
from dataclasses import replace

from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.job import Job
from halfbyte.recipes.ranking import least_sensitive_first
from halfbyte.recipes.settings import Settings, Width
from halfbyte.scoring.evaluator import Drop
from halfbyte.scoring.user_metric import Metric

log = logging.getLogger("halfbyte")


def within_drop(
    job: Job,
    attempt: Callable[[Settings], Quantization],
    reference: Session,
    metric: Metric | None,
    most: float,
) -> tuple[Quantization, Drop, list[str]]:
    """Return the result with the most layers lowered that loses at most `most` points, its drop,
    and the layers that stay at 8 bits. Each attempt fits every layer, so the count is bisected."""
    settings, calibration = job.settings, job.calibration
    evaluator = job.evaluator(calibration.held_out, reference, metric)
    wide = Width(8, max(settings.activations, 8), kept=True)

    def trial(names: list[str]) -> tuple[Quantization, Drop, list[str]]:
        result = attempt(replace(settings, overrides=dict.fromkeys(names, wide)))
        drop = evaluator.drop(evaluator.sit(Session(write(result, packed=False), job.threads)))
        log.warning("With %d layers left at 8 bits: %.2f points lost.", len(names), drop.points)
        return result, drop, names

    if (best := trial([]))[1].points <= most:
        return best
    nearest = best[1]
    lowered = {name: x.weights for name, x in job.widths.items() if not x.pinned}
    order = least_sensitive_first(job, reference, lowered)
    passing, failing = -1, len(order)
    while failing - passing > 1:
        count = (passing + failing) // 2
        if (tried := trial(order[count:]))[1].points <= most:
            best, passing = tried, count
        else:
            nearest, failing = min(nearest, tried[1], key=lambda drop: drop.points), count
    if passing < 0:
        raise nearest.refusal(most, "even with every layer at 8 bits")
    return best
