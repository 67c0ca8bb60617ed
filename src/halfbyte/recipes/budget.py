"""`--max-drop`: find the smallest file that loses no more than the user allows."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from halfbyte._support.text import decimals
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.settings import Width
from halfbyte.scoring.evaluator import Drop, unmet
from halfbyte.scoring.sample_set import SampleSet

# Where 8-bit weights are not enough, wider activations may add these shares of latency.
_MORE_SLACK = 0.25, 2.0
_CLOSE_ENOUGH = 0.02  # A share of the weights that is not worth another try.

log = logging.getLogger("halfbyte")


class Attempt(NamedTuple):
    result: Quantization
    drop: Drop
    left_wide: list[str]


def smallest(attempts: Iterator[Attempt]) -> tuple[Attempt, str]:
    """Return the last of `attempts_within`, and why the search ended."""
    best = None
    try:
        for met in attempts:
            best = met
    except KeyboardInterrupt:
        if best is None:
            raise
        log.warning("Stopping: checking the best so far.")
        return best, "interrupted"
    assert best is not None
    return best, "finished"


def attempts_within(
    plan: Plan,
    make: Callable[[Plan], Quantization],
    least_sensitive_first: Callable[[Mapping[str, int]], list[str]],
    samples: SampleSet,
    most: float,
) -> Iterator[Attempt]:
    """Yield ever smaller attempts that lose at most `most` points, the first as early as may be.

    Each fits every layer, so the number of those that stay at 8 bits is bisected.
    """
    wide, drops = Width(8, max(plan.settings.activations, 8), kept=True), []

    def attempt(names: list[str], slack: float) -> Attempt | None:
        start = Plan.start(plan.network, plan.settings, dict.fromkeys(names, wide))
        result = make(replace(start, slack=slack))
        drop = samples.evaluate(Session(write(result, packed=False), plan.network.threads)).drop()
        wider = f" and {len(result.wide)} activations float" if result.wide else ""
        lost = f"{drop['points']:.{decimals(drop['points'])}f}"
        log.warning("With %d layers left at 8 bits%s: %s points lost.", len(names), wider, lost)
        drops.append(drop)
        return Attempt(result, drop, names) if drop["points"] <= most else None

    if met := attempt([], plan.slack):
        yield met
        return
    bits = {name: x.weights for name, x in plan.widths.items() if not x.pinned and x.weights < 8}
    slacks = (plan.slack, *(_MORE_SLACK if plan.settings.may_widen else ()))
    for slack in slacks[not bits :]:
        if met := attempt(list(bits), slack):
            break
    if not met:
        nearest = min(drops, key=lambda drop: drop["points"])
        raise unmet(most, "even with every layer at 8 bits", nearest)
    yield met
    order = least_sensitive_first(bits) if bits else []
    sizes = [0, *accumulate(plan.network.layer(name).weight.size for name in order)]
    # With more slack than at first, every layer may be lowered after all.
    passing, failing = 0, len(order) + (slack > plan.slack)
    while failing - passing > 1:
        if sizes[failing - 1] - sizes[passing] < _CLOSE_ENOUGH * sizes[-1]:
            break
        if met := attempt(order[(count := (passing + failing) // 2) :], slack):
            yield met
        passing, failing = (count, failing) if met else (passing, count)
