"""Estimate a stock runtime's time for a graph, given which of its values are on 8-bit grids.

Timings would make the file depend on the machine's load, so this is a formula. Its figures are
nanoseconds in ONNX Runtime on one core with VNNI, where float falls furthest behind.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import onnx_ir as ir

from halfbyte.graph.layers import Layer
from halfbyte.graph.network import Network
from halfbyte.graph.placement import selects
from halfbyte.onnxkit.nodes import after_clamp, attribute, is_op, name_of

# In integers and in float: for a product, and for an element of a node's output.
_PRODUCT = 0.0035, 0.012
_DEPTHWISE_PRODUCT = 0.05, 0.05
_SHALLOW_PRODUCT = 0.028, 0.012  # Integer kernels are poor on a few input channels.
_LAYER_ELEMENT, _ELEMENT, _MOVED_ELEMENT = (0.12, 0.1), (0.28, 0.26), (0.05, 0.15)
_CONVERSION = 0.15
_RELAYOUT = 0.4  # Integer and float convolutions want their channels in different places.
_STRANDED_TAP = 1.2  # MaxPool on bytes is fast only in the layout of integer convolutions.
_SHALLOW = 8


class _Step(NamedTuple):
    """It runs in integers if all that it `needs` has a grid. It then takes `stranded` more unless
    the layers before it do too, for which their `sources` need grids."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    needs: frozenset[str]
    times: tuple[float, float]
    is_layer: bool
    sources: frozenset[str]
    stranded: float


class Latency:
    def __init__(self, network: Network) -> None:
        self._sizes = {name: math.prod(shape) for name, shape in network.shapes.items()}
        self._maker: dict[str, _Step] = {}
        self._readers: dict[str, list[_Step]] = defaultdict(list)
        self._stranded: dict[str, list[_Step]] = defaultdict(list)
        layers, clamps = {layer.node: layer for layer in network.layers}, set[ir.Node | None]()
        for node in (node for node in network.graph if node not in clamps):
            ends = [after_clamp(value) for value in node.outputs]
            clamps.update(value.producer() for value in ends)
            step = self._step(node, layers.get(node), ends)
            self._maker |= dict.fromkeys(step.outputs, step)
            for name in step.inputs:
                self._readers[name].append(step)
            for name in step.sources if step.stranded else ():
                self._stranded[name].append(step)

    def _step(self, node: ir.Node, layer: Layer | None, ends: list[ir.Value]) -> _Step:
        inputs, outputs = (
            tuple(name for name in map(name_of, side) if name in self._sizes)
            for side in (node.inputs, ends)
        )
        size, needs = sum(self._sizes[name] for name in outputs), {*inputs, *outputs}
        each = _MOVED_ELEMENT if selects(node) else _ELEMENT
        if layer:
            depth = layer.weight.shape[1]
            product = _SHALLOW_PRODUCT if depth < _SHALLOW else _PRODUCT
            product = _DEPTHWISE_PRODUCT if depth == 1 < layer.groups else product
            each = tuple(a * layer.fan_in + b for a, b in zip(product, _LAYER_ELEMENT, strict=True))  # type: ignore[assignment]
            needs = needs if is_op(node, "Conv") else set(inputs)
        elif is_op(node, "Identity", "Shape"):
            each = 0, 0
        if is_op(node, "HardSigmoid") or (layer and layer.transposed):
            needs = {""}  # It has no integer kernel.
        before = (self._maker[name].sources for name in inputs if name in self._maker)
        sources = frozenset(needs) if layer else frozenset().union(*before)
        taps = math.prod(attribute(node, "kernel_shape")) if is_op(node, "MaxPool") else 0
        times, stranded = (each[0] * size, each[1] * size), _STRANDED_TAP * taps * size
        return _Step(inputs, outputs, frozenset(needs), times, bool(layer), sources, stranded)

    def of(self, coded: Collection[str], around: Iterable[str] | None = None) -> float:
        """Return the time of the whole graph, or of all that depends on these values' grids."""
        around = list(self._sizes if around is None else around)
        steps = self._beside(around).union(*(self._stranded[name] for name in around))
        values = {name for step in steps for name in (*step.inputs, *step.outputs)}
        times = [step.times[not _is_integer(step, coded)] for step in steps]
        times += [
            x.stranded for x in steps if _is_integer(x, coded) and x.sources.difference(coded)
        ]
        return math.fsum(times + [self._crossings(name, coded) for name in values])

    def serves(self, coded: Collection[str], values: Iterable[str]) -> bool:
        """Say whether some integer kernel computes on one of these values."""
        steps = self._beside(values)
        return any(_is_integer(x, coded) and x.needs - set(values) for x in steps) or any(
            x.is_layer and _is_integer(x, coded) for x in steps
        )

    def _beside(self, values: Iterable[str]) -> set[_Step]:
        steps = (x for name in values for x in (self._maker.get(name), *self._readers[name]))
        return set(filter(None, steps))

    def _crossings(self, name: str, coded: Collection[str]) -> float:
        """Return the time that a value takes to pass between integer and float steps."""
        if name not in coded:
            return 0.0
        sides = [*filter(None, [self._maker.get(name)])], self._readers[name]
        floats = ([x for x in side if not _is_integer(x, coded)] for side in sides)
        each = (_CONVERSION + _RELAYOUT * self._near_float_layer(x, coded) for x in floats if x)
        return self._sizes[name] * sum(each)

    def _near_float_layer(self, steps: list[_Step], coded: Collection[str]) -> bool:
        """A float value beside a step shows that the stretch in float is more than one gate."""
        return any(x.is_layer or not all(y in coded for y in x.inputs[:1]) for x in steps)


def _is_integer(step: _Step, coded: Collection[str]) -> bool:
    return all(name in coded for name in step.needs)
