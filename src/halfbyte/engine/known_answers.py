"""Small graphs that reach every path of every kernel, with their answers from plain NumPy."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from halfbyte.engine.lowering import Lowering
from halfbyte.engine.operations import divide
from halfbyte.engine.plan import Plan
from halfbyte.engine.selection import LEAST_PACKED_WEIGHTS, LEAST_WINOGRAD_INPUTS, WeightCache
from halfbyte.engine.target import BLOCK
from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.onnxkit.nodes import Editor, name_of

_ZERO = 29  # Of every grid.


class Example:
    """A graph that grows node by node. Scales are powers of two, so float32 is exact."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 21})
        self._editor = Editor(self._graph)
        self._network = Quantization(ir.Model(self._graph, ir_version=10))
        self._feeds: dict[str, np.ndarray] = {}
        self._unrounded: dict[ir.Value, np.ndarray] = {}  # In steps of the value's grid.
        self.values: dict[ir.Value, np.ndarray] = {}

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        exact: np.ndarray,
        bits: int = 8,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node whose result is `exact`, on a grid that clips a little of it."""
        scale = 2 ** np.ceil(np.log2(max(np.abs(exact).max(), 1) / 2**bits))
        return self._on_grid(self._editor.op(op_type, *inputs, **attributes), exact, scale, bits)

    def _on_grid(self, value: ir.Value, exact: np.ndarray, scale: float, bits: int) -> ir.Value:
        fields = np.array(scale, np.float32), np.array(_ZERO, np.uint8), np.array(bits, np.uint8)
        self._network.activations[name_of(value)] = ActivationGrid(*fields)
        self._unrounded[value] = (exact / scale).clip(-_ZERO, 2**bits - 1 - _ZERO)
        self.values[value] = scale * np.rint(self._unrounded[value])
        return value

    def input(self, *shape: int, bits: int = 8) -> ir.Value:
        """Add a float input, with ties and values past both ends, and return it quantized."""
        self._graph.inputs.append(fed := ir.val(self._editor.fresh_name()))
        exact = self._rng.integers(-8, 4 * 2**bits + 8, shape) / 4 - _ZERO
        self._feeds[name_of(fed)] = exact.astype(np.float32)
        return self._on_grid(self._editor.op("Identity", fed), exact, 1, bits)

    def weights(self, *shape: int, reach: int, gaps: bool = False) -> np.ndarray:
        """With `gaps`, every third step of four inputs is zero, which cuts panels into runs."""
        codes = self._rng.integers(-reach, reach, shape, np.int8)
        codes[:, gaps & (np.arange(shape[1]) // 4 % 3 == 1)] = 0
        return codes

    def layer(self, source: ir.Value, codes: np.ndarray, stride: int = 1) -> ir.Value:
        """Add a Gemm with float output, or a Conv that pads only the width, to keep it."""
        x, bias = self.values[source], self._rng.integers(-99, 99, len(codes), np.int32)
        if codes.ndim == 2:
            value = self._editor.op("Gemm", source, transB=1)
            self._unrounded[value] = np.einsum("ni,oi->no", x, codes) + bias
        else:
            groups, pads = x.shape[1] // codes.shape[1], [0, codes.shape[3] // 2] * 2
            seen = np.split(windows(x, codes.shape[2:], pads)[:, :, ::stride], groups, 1)
            sums = np.einsum("gncyxij,gocij->ngoyx", seen, np.split(codes, groups), optimize=True)
            exact = sums.reshape(len(x), -1, *sums.shape[3:]) + bias[:, None, None]
            value = self.node("Conv", [source], exact, group=groups, pads=pads, strides=[stride, 1])
        name = self._graph[-1].name = name_of(value)
        bits = np.full(len(codes), 8, np.uint8)
        self._network.layers[name] = QuantizedLayer(codes, bits, np.ones((), np.float32), bias)
        return value

    def plan(self) -> Plan:
        """The outputs are the values that no node reads."""
        self._graph.outputs[:] = [value for value in self._unrounded if not value.uses()]
        (segment,) = divide(self._network, everywhere=True)
        shapes = {name: array.shape for name, array in self._feeds.items()}
        lowered = Lowering(self._network, segment, shapes, WeightCache())
        return Plan(lowered, segment.inputs, segment.outputs, threads=2)

    def is_answered(self) -> bool:
        """Say whether the kernels round every output to a nearest code."""
        got, grids = self.plan().run(self._feeds, None), self._network.activations
        for value in self._graph.outputs:
            answer = got[name_of(value)].astype(float) - _ZERO * (value.name in grids)
            if not (np.abs(answer - self._unrounded[value]) < 0.501).all():
                return False
        return True


def windows(x: np.ndarray, kernel: Sequence[int], pads: Sequence[int], fill: float = 0) -> Any:
    """Return [images, channels, y, x, kernel row, kernel column]."""
    padded = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, kernel, (2, 3))


def every_kernel(count: int, channels: int) -> Example:
    """Each kind of step on `count` positions or tiles, and each layer in one run and in several."""
    example = Example(count)
    values, weights, layer, node = example.values, example.weights, example.layer, example.node
    a, picture = example.input(1, channels, 3, count), example.input(1, 1 + count % 4, 3, count)
    layer(picture, weights(channels, 1 + count % 4, 3, 3, reach=64))
    layer(a, weights(channels, channels, 1, 1, reach=2), stride=3)
    for reach in (8, 128):
        layer(a, weights(channels, channels, 3, 3, reach=reach))
        layer(a, weights(channels, 1, 3, 3, reach=reach))
    inputs = LEAST_WINOGRAD_INPUTS + channels
    flat, tiled = example.input(count, inputs), example.input(1, inputs, 4, 2 * count, bits=6)
    for gaps in (False, True):
        layer(flat, weights(channels, inputs, reach=8, gaps=gaps))
        layer(tiled, weights(channels, inputs, 3, 3, reach=14 if gaps else 1, gaps=gaps))
    layer(example.input(2, inputs, 5, count + 1, bits=6), weights(channels, inputs, 3, 3, reach=8))

    b = layer(a, weights(channels, 1, 1, 3, reach=2))
    total = node("Add", [a, b], values[a] + values[b])  # It and its copy join the layer's step.
    node("Identity", [total], values[total], bits=6)
    x, other = values[a], example.input(1, channels, 1, 1)
    node("GlobalAveragePool", [a], x.mean((2, 3), keepdims=True))
    node("Mul", [a, other], x * values[other])
    node("Add", [a, other], x + values[other])
    node("Concat", [a, total], np.concatenate([x, values[total]], 1), axis=1)
    node("LeakyRelu", [a], np.maximum(x, x / 4), alpha=0.25)
    pool: dict[str, Any] = {"kernel_shape": [2, 3], "pads": [1, 1, 1, 1]}
    seen = windows(x, pool["kernel_shape"], pool["pads"], np.nan)
    node("MaxPool", [a], np.nanmax(seen, (4, 5)), **pool)
    node("AveragePool", [a], np.nanmean(seen, (4, 5)), **pool)
    node("AveragePool", [a], np.nansum(seen, (4, 5)) / 6, count_include_pad=1, **pool)
    return example


def packed_layer(count: int) -> Example:
    """A layer large enough to be packed and shared out, with panels of one run and of several."""
    example, inputs = Example(count), 256
    shape = LEAST_PACKED_WEIGHTS // inputs // 2, inputs
    halves = [example.weights(*shape, reach=8, gaps=gaps) for gaps in (False, True)]
    halves[0][:BLOCK] //= 8  # Only weights this small make one run where sums are int16.
    example.layer(example.input(count, inputs), np.concatenate(halves))
    return example


def examples() -> Iterator[Example]:
    """Every remainder of positions, alone and after a whole group, and of channels."""
    for count in range(1, BLOCK + 2):
        yield every_kernel(count, BLOCK + 2 - count + count % 2 * BLOCK)
    yield from map(packed_layer, range(1, 9))
