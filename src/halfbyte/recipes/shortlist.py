"""Find a deep network's most sensitive layers, without measuring every layer on every sample."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.format.records import ActivationGrid
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.estimation import estimated_losses
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.ranking import in_order, tried_alone
from halfbyte.scoring.estimate import LayerEstimate
from halfbyte.scoring.evaluator import BatchResult, Evaluation, LayerSensitivity
from halfbyte.scoring.sample_set import SampleSet
from halfbyte.tasks import Tasks

_ESTIMATED_SAMPLES = 24
# The estimate can be off by a factor of five, so many layers contend. In each round, this many run
# beside the first, on this share of the samples.
_ROUNDS = ((19, 1 / 16), (9, 1 / 5), (4, 1))
# A few more are measured if they seem to have this share of the least loss among those that were.
_CLOSE, _MOST_CLOSE = 0.9, 3
_QUICK_PRODUCTS = 4e12  # About a minute on one core.


def is_slow_to_measure(plan: Plan, samples: int) -> bool:
    """Each layer's trial runs that layer and all later ones, on every sample."""
    network = plan.network
    products = sum(
        trials * layer.fan_in * math.prod(network.shapes.get(name_of(layer.output), ()))
        for trials, layer in enumerate(plan.layers, 1)
    )
    work = products * samples / (network.fixed_batch or 1)
    return len(plan.layers) > 1 + _ROUNDS[0][0] and work > _QUICK_PRODUCTS


def worst_layers(
    plan: Plan,
    loss: Tasks,
    calibration: Calibration,
    samples: SampleSet,
    grids: Mapping[str, ActivationGrid],
    progress: Tracker,
) -> tuple[list[LayerSensitivity], list[LayerEstimate]]:
    """Return the layers with the greatest loss, measured on all samples, and the rest estimated.

    Gradients pick the contenders. The first of them shows which samples are hard, and most of any
    layer's loss lies on those. The others start there, and only the worst go on to easier ones.
    """
    network, everything = plan.network, range(len(samples.batches))
    results: dict[str, dict[int, BatchResult]] = defaultdict(dict)

    def mean_loss(name: str, batches: Iterable[int]) -> float:
        found = [results[name][index] for index in batches]
        return float(Evaluation(samples.reference.tasks, found).distances.mean())

    def measure(names: Sequence[str], batches: Sequence[int]) -> dict[str, float]:
        bits = dict.fromkeys(names, plan.settings.weights)
        if new := [k for k in batches if any(k not in results[name] for name in names)]:
            for name, found in tried_alone(plan, samples, bits, grids, progress, new):
                results[name] |= zip(new, found, strict=True)
        return {name: mean_loss(name, batches) for name in names}

    few = list(network.batches(calibration, calibration.fitted[:_ESTIMATED_SAMPLES]))
    rounds = [estimated_losses(plan, loss, few, grids, progress)]
    unreached = [name for name in plan.widths if name not in rounds[0]]
    first, *others = _greatest(rounds[0]) + unreached
    measured = measure([first], everything)
    hardest = sorted(everything, key=lambda index: mean_loss(first, [index]), reverse=True)
    for count, share in _ROUNDS:
        racing = others[:count] + [x for x in others[count:] if x in unreached and x not in results]
        rounds.append(measure(racing, hardest[: math.ceil(share * len(hardest))]))
        others = _greatest(rounds[-1])
    measured |= rounds.pop()
    likely, least = _completed(measured, rounds), min(measured.values())
    close = [x for x in _greatest(likely) if x not in measured and likely[x] > _CLOSE * least]
    measured |= measure(close[:_MOST_CLOSE], everything)

    likely, most = _completed(measured, rounds), max(measured.values()) or 1
    rest = (name for name in _greatest(likely) if name not in measured)
    shares = [LayerEstimate(x, network.layer(x).weight.size, likely[x] / most) for x in rest]
    whole = ((x, samples.evaluation([results[x][k] for k in everything])) for x in measured)
    return in_order(plan, whole), shares


def _greatest(losses: dict[str, float]) -> list[str]:
    return sorted(losses, key=losses.__getitem__, reverse=True)


def _completed(losses: dict[str, float], rounds: list[dict[str, float]]) -> dict[str, float]:
    """Add each other layer's loss from its last round, scaled as those that went on were."""
    for rough in reversed(rounds):
        ratio = statistics.median([losses[x] / rough[x] for x in losses if rough.get(x)] or [1])
        losses = {name: ratio * value for name, value in rough.items()} | losses
    return losses
