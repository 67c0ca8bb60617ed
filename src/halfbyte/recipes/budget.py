"""`--max-drop`: lower layers from the least sensitive, and stop before the threshold breaks."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.settings import Width
from halfbyte.scoring.evaluator import Drop, unmet
from halfbyte.scoring.sample_set import SampleSet

log = logging.getLogger("halfbyte")


class Attempt(NamedTuple):
    result: Quantization
    drop: Drop
    left_wide: list[str]


def within_drop(
    plan: Plan,
    make: Callable[[Plan], Quantization],
    least_sensitive_first: Callable[[Mapping[str, int]], list[str]],
    samples: SampleSet,
    most: float,
) -> Attempt:
    """Return the attempt with the most layers lowered that loses at most `most` points.

    Each fits every layer, so the number of those that stay at 8 bits is bisected.
    """
    wide = Width(8, max(plan.settings.activations, 8), kept=True)

    def attempt(names: list[str]) -> Attempt:
        result = make(Plan.start(plan.network, plan.settings, dict.fromkeys(names, wide)))
        drop = samples.evaluate(Session(write(result, packed=False), plan.network.threads)).drop()
        log.warning("With %d layers left at 8 bits: %.2f points lost.", len(names), drop["points"])
        return Attempt(result, drop, names)

    if (best := attempt([])).drop["points"] <= most:
        return best
    nearest = best.drop
    order = least_sensitive_first(
        {name: x.weights for name, x in plan.widths.items() if not x.pinned}
    )
    passing, failing = -1, len(order)
    while failing - passing > 1:
        count = (passing + failing) // 2
        if (tried := attempt(order[count:])).drop["points"] <= most:
            best, passing = tried, count
        else:
            nearest, failing = min(nearest, tried.drop, key=lambda drop: drop["points"]), count
    if passing < 0:
        raise unmet(most, "even with every layer at 8 bits", nearest)
    return best
