"""`--effort high`: tune the whole model on the task's loss. Held-back samples decide what stays."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.graph.network import Network
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.plan import Plan, Stage
from halfbyte.simulate.distillation import Distillation, Teacher
from halfbyte.simulate.simulation import Simulation
from halfbyte.tasks import Tasks

_UNSHRINKING = 0.5, 1.0, 0.75
_MOST_MISSES = 2
_ROUNDS, _LONGEST_BATCH = 6, 4
# A round is a pass over the samples, or this many products. Storing a value costs as much as 150.
_ROUND_PRODUCTS, _PRODUCTS_PER_VALUE = 1e12, 150
_LEAST_ROUND = 32


def tune(
    start: Plan,
    trial: Sequence[Stage],
    final: Sequence[Stage],
    calibration: Calibration,
    loss: Tasks,
    progress: Tracker,
) -> Plan:
    """Fit again with other shares of shrinking, then follow gradients. Each goes on while it gains.

    The `trial` stages end in a fit without the held-back samples. Unless gradients gain on that,
    the `final` ones fit on all samples, with the share that did best.
    """
    plan = start.after(trial)
    teacher = Teacher(plan.network, loss)
    if teacher.tasks.parts:
        judge = _Judge(plan, teacher, calibration)
        shares = _UNSHRINKING if plan.settings.scales == "channel" else ()
        judge.follow(trial[-1](replace(plan, records={}, unshrinking=share)) for share in shares)
        judge.follow(_distilled(plan := judge.best, teacher, calibration, progress))
        if judge.best is not plan:
            return judge.best
    return replace(start, unshrinking=plan.unshrinking).after(final)


class _Judge:
    """Keeps the `best` plan on the held-back samples. It must beat the start of its series by more
    than the standard error, since any change draws the rounding noise afresh."""

    def __init__(self, plan: Plan, teacher: Teacher, calibration: Calibration) -> None:
        self._teacher, self._calibration = teacher, calibration
        self.best, self._losses = plan, self._judged(plan)

    def follow(self, series: Iterable[Plan]) -> None:
        """Judge plans until too many in a row are worse than the best."""
        start, misses = self._losses, 0
        for plan in series:
            gains = start - (losses := self._judged(plan))
            better = losses.mean() < self._losses.mean()
            if better and gains.mean() > gains.std(ddof=1) / math.sqrt(len(gains)):
                self.best, self._losses = plan, losses
            if (misses := 0 if better else misses + 1) == _MOST_MISSES:
                return

    def _judged(self, plan: Plan) -> np.ndarray:
        teacher, network, losses = self._teacher, plan.network, []
        student = Simulation(plan.quantization(), network.device)
        for index in self._calibration.held_back:
            for feeds in map(network.tensors, network.batches(self._calibration, [index])):
                got = list(student(feeds, teacher.names).values())
                losses.append(float(teacher.tasks.divergence(got, teacher.answers(feeds))))
        return np.array(losses)


def _distilled(
    plan: Plan, teacher: Teacher, calibration: Calibration, progress: Tracker
) -> Iterator[Plan]:
    """Yield the plan after each round of gradient steps."""
    network, fixed = plan.network, plan.rounded | plan.guarded
    pairs = {x.name: x for x in plan.layers if x.node not in network.after_selection}
    if not (mutable := pairs.keys() - fixed):
        return
    batch = network.fixed_batch or min(network.batch, _LONGEST_BATCH)
    stretches, seed = plan.settings.scales != "fixed-point", plan.settings.seed
    distillation = Distillation(
        teacher, plan.quantization(), pairs, mutable, stretches, calibration, batch, seed
    )
    affordable = min(int(_ROUND_PRODUCTS / _products(network)), len(calibration.fitted))
    steps, descent = -(-max(affordable, _LEAST_ROUND) // batch), distillation.begin()
    for _ in progress(range(_ROUNDS), "Tuning"):
        descent = distillation.advance(descent, steps)
        tuned = distillation.moved(descent, descent.direction)
        yield replace(plan, records=tuned.layers, grids=tuned.activations)


def _products(network: Network) -> float:
    """Return about what one sample costs."""
    sizes = {name: math.prod(shape) for name, shape in network.shapes.items()}
    products = sum(sizes.get(name_of(x.output), 0) * x.fan_in for x in network.layers)
    return 1 + products + _PRODUCTS_PER_VALUE * sum(sizes.values())
