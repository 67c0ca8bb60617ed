"""Choose the range of each activation's grid."""

from dataclasses import replace

import torch

from halfbyte.format.records import ActivationGrid
from halfbyte.graph.channels import useful_range
from halfbyte.graph.placement import Quantizer
from halfbyte.methods.grid import Grid
from halfbyte.methods.ranges import search_range
from halfbyte.onnxkit.nodes import clamp_bounds
from halfbyte.recipes.observation import Observer, Watch
from halfbyte.recipes.plan import Plan
from halfbyte.simulate.recording import grid_record

# Room above the largest value seen, where what will really come may be larger.
_HEADROOM = 1.25
_ENOUGH_SAMPLES = 32


def span_ranges(plan: Plan, observer: Observer) -> Plan:
    """Span the least and the greatest value seen."""
    if not plan.quantizers:
        return plan
    seen = observer.observe(plan.network, {x.measured: Watch(None) for x in plan.quantizers})
    return plan.with_grids(lambda x: plan.grid_record(seen.summaries[x.measured].full_grid(x.bits)))


def search_ranges(plan: Plan, real_samples: int) -> Plan:
    """Clip where that lowers the cost at the output."""
    return plan.with_grids(lambda x: _searched(plan, x, real_samples >= _ENOUGH_SAMPLES))


def _searched(plan: Plan, quantizer: Quantizer, well_sampled: bool) -> ActivationGrid:
    summary, bits = plan.summary(quantizer.measured), quantizer.bits
    if not (summary.least.any() or summary.most.any()):
        # Any grid holds zero. The finest would leave the next layer no weights beside its bias.
        return plan.grid_record(replace(summary, most=summary.most + 1).full_grid(bits))
    # What leads only to the outputs is not clipped: the extremes there are often the answer.
    grid = search_range(summary, bits)[0] if quantizer.feeds_layers else summary.full_grid(bits)
    if quantizer.feeds_layers and (bits < 8 or well_sampled):
        if plan.settings.scales == "fixed-point":
            options = grid.in_fixed_point(), grid.in_fixed_point(finer=True)
            grid = min(options, key=lambda option: float(summary.costs(option)))
        return grid_record(grid)
    ends = torch.stack([grid.low, grid.high]) * grid.scale * _HEADROOM
    first, measured = map(plan.network.value, (quantizer.members[0], quantizer.measured))
    for bounds in (clamp_bounds(first.producer()), useful_range(measured)):
        ends = ends.clamp(*bounds) if bounds else ends
    return plan.grid_record(Grid.spanning(ends[0], ends[1], bits))
