"""Keep float what a logarithm, root, quotient or normalisation would make large errors of.

A spectrogram spans many decades. On one 8-bit grid its error is small beside the loud values, and
is all there is of the quiet ones, which a logarithm then makes as large as the loud. Gradients do
not show this, so rounding is tried out.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte.data.calibration import Calibration
from halfbyte.graph.executor import Executor
from halfbyte.graph.flow import steep_paths
from halfbyte.graph.layers import Layer
from halfbyte.graph.placement import Quantizer
from halfbyte.onnxkit.nodes import after_clamp, ancestors, name_of
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.settings import Width
from halfbyte.recipes.stages.rounding import nearest_layer

# Errors are shares of a value's variance: of all roundings together, and then of one alone.
_HARMFUL = 4e-3
_HARMFUL_ALONE = _HARMFUL / 16
_AMPLIFIED = 5
_TRIAL_SAMPLES = 8, 64
_TRIAL_ELEMENTS = 1 << 25
_COMPARED_ELEMENTS = 1 << 16
_WHY = "a logarithm, root, quotient or normalisation after it needs more than 8 bits"

Paths = dict[ir.Value, set[Layer]]


def spare_amplified(plan: Plan, calibration: Calibration) -> Plan:
    """Take the grids, and if need be the codes, from whatever is harmfully amplified."""
    network = plan.network
    ends = {name_of(x.input) for x in network.layers if x.node not in network.after_selection}
    ends = (ends | set(network.steady_outputs())) & network.shapes.keys()
    paths = {v: x for v, x in steep_paths(network.graph, plan.layers).items() if v.name in ends}
    if not paths:
        return plan
    # On a grid, a filter bank could give zero, which has no logarithm. Fitted, it could give less.
    banks = {x for layers in paths.values() for x in layers if _is_filter_bank(plan, x)}
    sides = (name_of(value) for x in banks for value in (x.input, after_clamp(x.output)))
    harmful, unroundable = set(filter(None, map(plan.quantizer, sides))), []
    if harmed := _Trial(plan, calibration, paths).harmed(plan.quantizers, plan.layers, _HARMFUL):
        trial = _Trial(plan, calibration, harmed)
        harmful.update(x for x in plan.quantizers if trial.harmed([x], [], _HARMFUL_ALONE))
        unroundable = [x for x in plan.twin_layers if trial.harmed([], x, _HARMFUL_ALONE)]
    spared = plan.layers_beside(harmful)
    plan = plan.left_float(harmful, _WHY).unread_by([x for x in spared if x.node.op_type == "Conv"])
    for layers in unroundable:
        plan = plan.with_float_weights(layers, _WHY)
    chosen = {layer.name for layer in (*banks, *spared)}
    rounded = frozenset(name for names in plan.twins if chosen & set(names) for name in names)
    return replace(
        plan.pinning(rounded),
        rounded=rounded,
        widths={**plan.widths, **dict.fromkeys(rounded, Width(8, 8, kept=True))},
        quantizers=tuple(
            replace(x, bits=8) if rounded & set(x.readers) else x for x in plan.quantizers
        ),
    )


def _is_filter_bank(plan: Plan, layer: Layer) -> bool:
    """Say whether the layer only adds up energies."""
    positive = layer.weight.min() >= 0 and plan.input_summary(layer).least.min() >= 0
    return bool(positive) and layer.groups == 1


class _Trial:
    """Runs some samples as far as the ends of `paths`, with chosen parts rounded to 8 bits."""

    def __init__(self, plan: Plan, calibration: Calibration, paths: Paths) -> None:
        self._plan, self._paths, network = plan, paths, plan.network
        self._executor = Executor(network.model, network.device)
        needed = ancestors(paths)
        self._nodes = [node for node in network.graph if node in needed]
        self._made = {name_of(value) for node in needed for value in node.outputs}
        self._compared = {*paths, *(after_clamp(x.output) for xs in paths.values() for x in xs)}
        size = sum(math.prod(network.shapes.get(name, ())) for name in self._made)
        count = min(max(_TRIAL_ELEMENTS // size, _TRIAL_SAMPLES[0]), _TRIAL_SAMPLES[1])
        batches = network.batches(calibration, calibration.fitted[:count])
        self._batches = list(map(network.tensors, batches))
        self._exact = self._run([], [])

    def harmed(
        self, quantizers: Collection[Quantizer], layers: Collection[Layer], least: float
    ) -> Paths:
        """Return the paths that end with an error over `least`, and far over their first."""
        layers = [layer for layer in layers if layer.output.name in self._made]
        if not layers and not any(self._made.intersection(x.members) for x in quantizers):
            return {}
        errors = {k: _error(y, self._exact[k]) for k, y in self._run(quantizers, layers).items()}
        return {
            end: sources
            for end, sources in self._paths.items()
            if errors[end] > least
            and errors[end] > _AMPLIFIED * max(errors[after_clamp(x.output)] for x in sources)
        }

    def _run(
        self, quantizers: Iterable[Quantizer], layers: Iterable[Layer]
    ) -> dict[ir.Value, Tensor]:
        plan, tensor_of = self._plan, self._plan.network.tensor
        grids = {
            name: plan.summary(x.measured).full_grid(8) for x in quantizers for name in x.members
        }
        parameters = {
            x.name: (tensor_of(nearest_layer(plan, x, 8).weight()), tensor_of(x.bias))
            for x in layers
        }
        kept: dict[str, list[Tensor]] = {name_of(value): [] for value in self._compared}
        ends = set(map(name_of, self._paths))

        def see(name: str, tensor: Tensor) -> Tensor:
            rounded = grids[name].snap(tensor) if name in grids else tensor
            if name in kept:  # An end's own grid comes after the steep operator.
                flat = (tensor if name in ends else rounded).ravel()
                step = len(flat) * len(self._batches) // _COMPARED_ELEMENTS | 1
                kept[name].append(flat[::step].clone())
            return rounded

        for feeds in self._batches:
            self._executor.run(feeds, [], see, self._nodes, parameters)
        return {value: torch.cat(kept[name_of(value)]) for value in self._compared}


def _error(got: Tensor, exact: Tensor) -> float:
    """Return the squared error as a share of the variance. A new NaN counts as infinite."""
    if got.shape != exact.shape:
        return 0.0
    got, exact = (x[exact.isfinite()].double() for x in (got, exact))
    if len(exact) < 2 or not exact.var():
        return 0.0
    return float(((got - exact).square().mean() / exact.var()).nan_to_num(math.inf))
