"""Which activations get a grid, and which layers depart from the usual fit, and why."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
import torch

from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer
from halfbyte.methods.ranges import Summary
from halfbyte.onnxkit.nodes import after_clamp, name_of
from halfbyte.recipes.job import Job
from halfbyte.recipes.observation import Observations
from halfbyte.recipes.settings import FLOAT, Width


@dataclass
class Plan:
    """`twins` holds the layers to quantize, in sets that get one record, in the order to fit them.

    `rounded` layers get their nearest 8-bit codes and keep their bias. `guarded` ones are fitted,
    but held near their trained weights. `reasons` says by name why a layer runs in float.
    """

    points: list[Quantizer]
    twins: list[list[Layer]]
    seen: Observations
    rounded: set[Layer] = field(default_factory=set)
    guarded: set[Layer] = field(default_factory=set)
    reasons: dict[str, str] = field(default_factory=dict)

    def summary(self, value: ir.Value) -> Summary:
        return self.seen.summaries[name_of(value)]

    def point(self, value: ir.Value) -> Quantizer | None:
        return next((point for point in self.points if value in point.members), None)

    def tie(self, values: Iterable[Sequence[ir.Value]]) -> None:
        """Give each set of equal values one grid, and twin layers the same measurements."""
        for equal in values:
            points = list(dict.fromkeys(filter(None, map(self.point, equal))))
            if len(points) > 1 and self._pool([point.measured for point in points]):
                for other in points[1:]:
                    points[0].absorb(other)
                    self.points.remove(other)
        for layers in (layers for layers in self.twins if len(layers) > 1):
            self._pool([layer.input for layer in layers])
            names, found = [layer.name for layer in layers], self.seen.sensitivities
            if measured := [found[name] for name in names if name in found]:
                found |= dict.fromkeys(names, torch.stack(measured).mean(0))

    def _pool(self, values: Sequence[ir.Value]) -> bool:
        distinct = list({id(x): x for x in map(self.summary, values)}.values())
        if len({len(summary.least) for summary in distinct}) > 1:
            return False
        self.seen.summaries |= dict.fromkeys(map(name_of, values), Summary.pooled(distinct))
        return True

    def leave_float(self, points: Collection[Quantizer], why: str) -> list[Layer]:
        """Take away these grids, and return the layers that read or write them."""
        self.points = [point for point in self.points if point not in points]
        values = {value for point in points for value in point.members}
        layers = [x for twins in self.twins for x in twins]
        layers = [x for x in layers if x.input in values or after_clamp(x.output) in values]
        self.reasons |= {layer.name: f"kernel only; {why}" for layer in layers}
        return layers

    def unread(self, layers: Collection[Layer]) -> None:
        """Note that these layers no longer read their grid. A copy that none reads loses it."""
        for point in filter(None, {self.point(layer.input) for layer in layers}):
            point.readers = [layer for layer in point.readers if layer not in layers]
            if point.is_copy and not point.readers:
                self.points.remove(point)

    def keep_weights(self, layers: list[Layer], why: str) -> None:
        """Leave a set of twins as it is in the float model."""
        self.unread(layers)
        self.twins.remove(layers)
        self.pin(layers)
        self.reasons |= {layer.name: why for layer in layers}

    def pin(self, layers: Iterable[Layer]) -> None:
        """Without a sensitivity, a layer keeps its width and takes no channel factors."""
        for layer in layers:
            self.seen.sensitivities.pop(layer.name, None)

    def applied_to(self, job: Job) -> Job:
        """Return the job with the widths that follow from the plan."""
        left = {layer for layers in self.twins for layer in layers}
        widths = {x.name: Width(8, 8, kept=True) for x in self.rounded}
        widths |= {x.name: Width(FLOAT, FLOAT) for x in job.layers if x not in left}
        overrides = {**job.settings.overrides, **widths}
        return replace(job, settings=replace(job.settings, overrides=overrides))
