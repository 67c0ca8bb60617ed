"""Quantize each layer alone, and rank the layers by what that costs."""

from dataclasses import dataclass

from halfbyte.api.opening import Opening
from halfbyte.api.options import Rank, takes
from halfbyte.data.calibration import Sampling
from halfbyte.recipes.settings import FLOAT, Settings
from halfbyte.scoring.evaluator import LayerSensitivity


@dataclass(frozen=True)
class Sensitivity:
    """`layers` runs from the most sensitive to the least. `measure` says what points are."""

    measure: str
    ranked_by: str
    samples: int
    float_score: float
    layers: list[LayerSensitivity]


@takes(Rank)
def sensitivity(asked: Rank) -> Sensitivity:
    """Round one layer's weights and input at a time, with the rest in float, and rank the layers.

    They are ranked by `metric`, else by accuracy if `data` has labels, else by distance from float.
    """
    opening = Opening(asked, asked.model, asked.data)
    calibration = opening.gather(Sampling(asked.samples, held_out=0, labelled=True))
    with opening.float_model(calibration) as model:
        from halfbyte.recipes.observation import Observer
        from halfbyte.recipes.plan import Plan
        from halfbyte.recipes.ranking import input_grids, ranked_layers
        from halfbyte.report.facts import sensitivity_section

        plan = Plan.start(
            model.network, Settings(activations=asked.activations, scales=asked.scales)
        )
        samples = model.sample_set(calibration, calibration.fitted, opening.metric)
        observer = Observer(calibration, model.loss, asked.seed, asked.progress)
        grids = {} if asked.activations == FLOAT else input_grids(plan, observer)
        bits = dict.fromkeys(plan.widths, asked.weights)
        layers, exact = ranked_layers(plan, samples, bits, grids, asked.progress), samples.reference
    method = "Each layer was quantized alone"
    opening.write_report("sensitivity", lambda: sensitivity_section(layers, exact, method))
    return Sensitivity(exact.measure, exact.criterion, exact.samples, exact.score, layers)
