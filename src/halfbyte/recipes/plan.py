"""All that has been decided so far. A stage never changes a plan; it returns a new one."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from importlib import import_module
from typing import Any

from torch import Tensor

from halfbyte._support.frozen import ReadOnly
from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.graph.layers import Layer
from halfbyte.graph.network import Network
from halfbyte.graph.placement import Quantizer
from halfbyte.methods.grid import Grid
from halfbyte.methods.ranges import Summary
from halfbyte.onnxkit.nodes import after_clamp, name_of
from halfbyte.recipes.observation import Observations, Observer
from halfbyte.recipes.settings import Settings, Width
from halfbyte.simulate.recording import grid_record


@dataclass(frozen=True)
class Plan(ReadOnly):
    """Layers and values go by name, since a stage that edits the graph edits a copy of it."""

    network: Network
    settings: Settings
    widths: Mapping[str, Width]  # Of each layer that is to be quantized.
    quantizers: tuple[Quantizer, ...] = ()
    slack: float = 0.05  # The share of latency that wider activations may add.
    wide: tuple[str, ...] = ()  # The activations that it went on.
    twins: tuple[tuple[str, ...], ...] = ()  # Layers in sets that get one record, in fitting order.
    observed: Observations = field(default_factory=Observations)
    rounded: frozenset[str] = frozenset()  # These get their nearest codes, and keep their bias.
    guarded: frozenset[str] = frozenset()  # These are fitted, but held near their trained weights.
    reasons: Mapping[str, str] = field(default_factory=dict)  # Why a layer runs in float.
    unshrinking: float | None = None  # The share of each fit's shrinking to undo, if one is set.
    input_factors: Mapping[str, Tensor] = field(default_factory=dict)
    output_factors: Mapping[str, Tensor] = field(default_factory=dict)
    factor_bytes: int = 0  # What storing the factors takes.
    grids: Mapping[str, ActivationGrid] = field(default_factory=dict)  # By value.
    bits: Mapping[str, Tensor] = field(default_factory=dict)  # By layer and channel.
    coded: frozenset[str] = frozenset()  # The layers that get trellis codes.
    records: Mapping[str, QuantizedLayer] = field(default_factory=dict)

    @classmethod
    def start(
        cls, network: Network, settings: Settings, fixed: Mapping[str, Width] | None = None
    ) -> "Plan":
        """Return the plan that has only its widths: those of `settings`, or else the `fixed`."""
        names = [layer.name for layer in network.layers]
        return cls(network, settings, settings.widths(names, network.end_layers(), fixed or {}))

    def made(self, calibration: Calibration, observer: Observer, progress: Tracker) -> Quantization:
        """Take the plan through the stages of its method."""
        recipe = import_module(f"halfbyte.recipes.{self.settings.method}")
        return self.after(recipe.stages(calibration, observer, progress)).quantization()

    def after(self, stages: Iterable["Stage"]) -> "Plan":
        return reduce(lambda plan, stage: stage(plan), stages, self)

    def quantization(self) -> Quantization:
        records, grids, reasons = dict(self.records), dict(self.grids), dict(self.reasons)
        return Quantization(self.network.model, records, grids, reasons=reasons, wide=self.wide)

    @property
    def layers(self) -> list[Layer]:
        """The layers to quantize, in the order they run."""
        return [layer for layer in self.network.layers if layer.name in self.widths]

    @property
    def twin_layers(self) -> list[list[Layer]]:
        return [list(map(self.network.layer, names)) for names in self.twins]

    def is_movable(self, layer: Layer) -> bool:
        """Say whether allocation may change the layer's widths."""
        return not self.widths[layer.name].pinned and layer.name in self.observed.sensitivities

    def summary(self, value: str) -> Summary:
        return self.observed.summaries[value]

    def input_summary(self, layer: Layer) -> Summary:
        return self.summary(name_of(layer.input))

    def quantizer(self, value: str) -> Quantizer | None:
        return next((x for x in self.quantizers if value in x.members), None)

    def grid_record(self, grid: Grid) -> ActivationGrid:
        return grid_record(grid.in_fixed_point() if self.settings.scales == "fixed-point" else grid)

    def with_observed(self, **changes: Mapping[str, object]) -> "Plan":
        """Return the plan with these entries added to its observations."""
        fields: dict[str, Any] = {
            name: {**getattr(self.observed, name), **new} for name, new in changes.items()
        }
        return replace(self, observed=replace(self.observed, **fields))

    def with_grids(self, grid: Callable[[Quantizer], ActivationGrid]) -> "Plan":
        grids = {x: grid(x) for x in self.quantizers}
        by_value = {name: record for x, record in grids.items() for name in x.members}
        return replace(self, grids={**self.grids, **by_value})

    def layers_beside(self, quantizers: Iterable[Quantizer]) -> list[Layer]:
        """Return the layers that read or write these grids."""
        values = {name for quantizer in quantizers for name in quantizer.members}
        return [x for x in self.layers if {x.input.name, after_clamp(x.output).name} & values]

    def left_float(self, quantizers: Collection[Quantizer], why: str) -> "Plan":
        """Return the plan without these grids."""
        reasons = {layer.name: f"kernel only; {why}" for layer in self.layers_beside(quantizers)}
        left = tuple(x for x in self.quantizers if x not in quantizers)
        return replace(self, quantizers=left, reasons={**self.reasons, **reasons})

    def unread_by(self, layers: Collection[Layer]) -> "Plan":
        """Return the plan in which these layers read no grid. A copy that none reads loses its."""
        names, inputs = {x.name for x in layers}, {name_of(x.input) for x in layers}
        left = []
        for quantizer in self.quantizers:
            readers = tuple(name for name in quantizer.readers if name not in names)
            if readers or not (quantizer.is_copy and inputs.intersection(quantizer.members)):
                left.append(replace(quantizer, readers=readers))
        return replace(self, quantizers=tuple(left))

    def with_float_weights(self, twins: list[Layer], why: str) -> "Plan":
        """Return the plan that leaves a set of twins as it is in the float model."""
        names = tuple(layer.name for layer in twins)
        return replace(
            self.unread_by(twins).pinning(names),
            widths={name: width for name, width in self.widths.items() if name not in names},
            twins=tuple(others for others in self.twins if others != names),
            reasons={**self.reasons, **dict.fromkeys(names, why)},
        )

    def pinning(self, layers: Collection[str]) -> "Plan":
        """Without a sensitivity, a layer keeps its width and takes no channel factors."""
        left = {name: x for name, x in self.observed.sensitivities.items() if name not in layers}
        return replace(self, observed=replace(self.observed, sensitivities=left))


Stage = Callable[[Plan], Plan]
