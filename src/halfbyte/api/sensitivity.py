"""Quantize each layer alone, and rank the layers by what that costs."""

from dataclasses import dataclass, field

from halfbyte.api.opening import Opening
from halfbyte.api.options import Rank, takes
from halfbyte.data.calibration import Sampling
from halfbyte.recipes.settings import FLOAT, Settings
from halfbyte.scoring.estimate import LayerEstimate
from halfbyte.scoring.evaluator import LayerSensitivity


@dataclass(frozen=True)
class Sensitivity:
    """`layers` runs from the most sensitive to the least. `measure` says what points are.

    They were measured on all `samples`. Any that were only `estimated` follow, in the same order.
    """

    measure: str
    ranked_by: str
    samples: int
    float_score: float
    layers: list[LayerSensitivity]
    estimated: list[LayerEstimate] = field(default_factory=list)


@takes(Rank)
def sensitivity(asked: Rank) -> Sensitivity:
    """Round one layer's weights and input at a time, with the rest in float, and rank the layers.

    They are ranked by `metric`, else by accuracy if `data` has labels, else by distance from float.
    Where measuring all would be slow, only those farthest from float are measured, unless `exact`
    or `metric` is given.
    """
    opening = Opening(asked, asked.model, asked.data)
    calibration = opening.gather(Sampling(asked.samples, held_out=0, labelled=True))
    with opening.float_model(calibration) as model:
        from halfbyte.recipes.observation import Observer
        from halfbyte.recipes.plan import Plan
        from halfbyte.recipes.ranking import input_grids, ranked_layers
        from halfbyte.recipes.shortlist import is_slow_to_measure, worst_layers
        from halfbyte.report.facts import sensitivity_section

        settings = Settings(
            weights=asked.weights,
            activations=asked.activations,
            scales=asked.scales,
            seed=asked.seed,
        )
        plan, progress = Plan.start(model.network, settings), asked.progress
        samples = model.sample_set(calibration, calibration.fitted, opening.metric)
        observer = Observer(calibration, model.loss, asked.seed, progress)
        grids = {} if asked.activations == FLOAT else input_grids(plan, observer)
        rest: list[LayerEstimate] = []
        # A user's metric may weigh what the task's loss does not, so it cannot be estimated.
        if asked.exact or opening.metric or not is_slow_to_measure(plan, len(calibration.fitted)):
            bits = dict.fromkeys(plan.widths, asked.weights)
            layers = ranked_layers(plan, samples, bits, grids, progress)
        else:
            layers, rest = worst_layers(plan, model.loss, calibration, samples, grids, progress)
    method, exact = "Each layer was quantized alone", samples.reference
    opening.write_report("sensitivity", lambda: sensitivity_section(layers, exact, method, rest))
    return Sensitivity(exact.measure, exact.criterion, exact.samples, exact.score, layers, rest)
