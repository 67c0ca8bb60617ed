"""`--method nearest`: min-max ranges, and every weight to its nearest code."""

from functools import partial

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.recipes.observation import Observer
from halfbyte.recipes.plan import Stage
from halfbyte.recipes.stages.placement import place_quantizers
from halfbyte.recipes.stages.ranges import span_ranges
from halfbyte.recipes.stages.rounding import round_to_nearest


def stages(calibration: Calibration, observer: Observer, progress: Tracker) -> list[Stage]:
    return [place_quantizers, partial(span_ranges, observer=observer), round_to_nearest]
