"""`--effort high`: tune the whole model on the task's loss. Held-back samples decide what stays."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from halfbyte._support.heap import trimming
from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.graph.executor import Tensors
from halfbyte.graph.network import Network
from halfbyte.onnxkit.nodes import ancestors, clamp_bounds, name_of
from halfbyte.recipes.plan import Plan, Stage
from halfbyte.simulate.distillation import Distillation, Teacher
from halfbyte.simulate.simulation import Simulation
from halfbyte.tasks import Tasks

_UNSHRINKING = 0.5, 1.0, 0.75
_MOST_MISSES = 2
_ROUNDS, _EXAMPLES, _LONGEST_BATCH = 6, 16, 4
# A round is a pass over the samples, or this many products. Storing a value costs as much as 150.
_ROUND_PRODUCTS, _PRODUCTS_PER_VALUE = 1e12, 150
_LEAST_ROUND = 32


def tune(
    plan: Plan, refit: Stage, calibration: Calibration, loss: Tasks, progress: Tracker
) -> Plan:
    """Fit again with less shrinking, then follow gradients. Each goes on while it gains."""
    teacher = Teacher(plan.network, loss)
    if not (calibration.held_back and teacher.tasks.parts):
        return plan
    judge = _Judge(plan, teacher, calibration)
    shares = _UNSHRINKING if plan.settings.scales == "channel" else ()
    judge.follow(refit(replace(plan, records={}, unshrinking=share)) for share in shares)
    judge.follow(_distilled(judge.best, teacher, calibration, progress))
    return judge.best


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
        student = Simulation(plan.quantization(), plan.network.device)
        samples = _batches(plan.network, self._calibration, self._calibration.held_back, 1)
        return np.array([float(self._teacher.loss(student, feeds)) for feeds in samples])


def _distilled(
    plan: Plan, teacher: Teacher, calibration: Calibration, progress: Tracker
) -> Iterator[Plan]:
    """Yield the plan after each round of gradient steps."""
    network, fixed = plan.network, plan.rounded | plan.guarded
    layers = [
        x for x in plan.layers if x.name not in fixed and x.node not in network.after_selection
    ]
    if not layers:
        return
    examples = _batches(network, calibration, calibration.fitted[:_EXAMPLES], 1)
    stretches = plan.settings.scales != "fixed-point"
    distillation = Distillation(
        teacher, plan.quantization(), layers, _free_values(plan), stretches, examples
    )
    rng, size = np.random.default_rng(plan.settings.seed), min(network.batch, _LONGEST_BATCH)
    count = max(
        min(int(_ROUND_PRODUCTS / _products(network)), len(calibration.fitted)), _LEAST_ROUND
    )
    for _ in range(_ROUNDS):
        order = np.resize(rng.permutation(calibration.fitted), count).tolist()
        batches = trimming(_batches(network, calibration, order, size))
        tuned = distillation.descend(progress(batches, "Tuning", -(-count // size)))
        yield replace(plan, records=tuned.layers, grids=tuned.activations)


def _free_values(plan: Plan) -> set[str]:
    """Return the values whose range may move: those between layers.

    An input may lie exactly on its grid, and an output's extremes are often the answer. A grid that
    outgrew a Clip before it would cost a layer its integer kernel.
    """
    nodes, free = {layer.node for layer in plan.layers}, set[str]()
    for quantizer in plan.quantizers:
        first = plan.network.value(quantizer.members[0])
        bounds = clamp_bounds(first.producer()) or (0, math.inf)
        if quantizer.feeds_layers and bounds == (0, math.inf) and nodes & ancestors([first]):
            free.update(quantizer.members)
    return free


def _products(network: Network) -> float:
    """Return about what one sample costs."""
    sizes = {name: math.prod(shape) for name, shape in network.shapes.items()}
    products = sum(sizes.get(name_of(x.output), 0) * x.fan_in for x in network.layers)
    return 1 + products + _PRODUCTS_PER_VALUE * sum(sizes.values())


def _batches(
    network: Network, calibration: Calibration, indices: list[int], size: int
) -> Iterator[Tensors]:
    for start in range(0, len(indices), size):
        yield from map(network.tensors, network.batches(calibration, indices[start : start + size]))
