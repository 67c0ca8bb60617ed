"""`--method auto`: observe once, decide factors, widths and ranges, then fit layer by layer."""

from dataclasses import replace
from functools import partial

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.recipes.observation import Observer
from halfbyte.recipes.plan import Stage
from halfbyte.recipes.stages.activation_widths import allocate_activation_bits
from halfbyte.recipes.stages.amplification import spare_amplified
from halfbyte.recipes.stages.factors import fold_factors
from halfbyte.recipes.stages.fitting import fit_layers, observe_for_fitting
from halfbyte.recipes.stages.placement import place_quantizers, spare_mixed_outputs
from halfbyte.recipes.stages.ranges import search_ranges
from halfbyte.recipes.stages.sharing import round_shared_weights
from halfbyte.recipes.stages.tuning import tune
from halfbyte.recipes.stages.twins import find_twins, tie_twins
from halfbyte.recipes.stages.unexplored import spare_unexplored
from halfbyte.recipes.stages.units import convert_first_inputs, convert_later_inputs
from halfbyte.recipes.stages.weight_widths import allocate_weight_bits
from halfbyte.recipes.stages.widening import widen_costliest


def stages(calibration: Calibration, observer: Observer, progress: Tracker) -> list[Stage]:
    trial = _fitting(calibration, observer, progress)
    if not calibration.held_back:
        return trial
    whole = replace(calibration, fitted=[*calibration.held_back, *calibration.fitted], held_back=[])
    final = _fitting(whole, observer.on(whole), progress)
    return [lambda plan: tune(plan, trial, final, calibration, observer.loss, progress)]


def _fitting(calibration: Calibration, observer: Observer, progress: Tracker) -> list[Stage]:
    return [
        place_quantizers,
        find_twins,
        partial(observe_for_fitting, observer=observer),
        tie_twins,
        spare_mixed_outputs,
        partial(spare_unexplored, calibration=calibration),
        partial(spare_amplified, calibration=calibration),
        convert_first_inputs,
        round_shared_weights,
        fold_factors,
        convert_later_inputs,
        allocate_activation_bits,
        partial(search_ranges, real_samples=calibration.real),
        partial(widen_costliest, noticeable=observer.loss.lead.noticeable),
        allocate_weight_bits,
        partial(fit_layers, calibration=calibration, loss=observer.loss, progress=progress),
    ]
