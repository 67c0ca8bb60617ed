"""Small graphs that kernels build to be checked, with their answers from plain NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.onnxkit.nodes import Editor, name_of

_ZERO = 29  # Of every grid.


class Example:
    """A graph that grows node by node. Scales are powers of two, so float32 is exact.

    It should give its steps `count` positions or tiles, and `channels` channels.
    """

    def __init__(self, count: int, channels: int) -> None:
        self.count, self.channels, self._rng = count, channels, np.random.default_rng(count)
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 21})
        self._editor = Editor(self._graph)
        self.network = Quantization(ir.Model(self._graph, ir_version=10))
        self.feeds: dict[str, np.ndarray] = {}
        self._unrounded: dict[ir.Value, np.ndarray] = {}  # In steps of the value's grid.
        self.values: dict[ir.Value, np.ndarray] = {}

    def node(
        self, op_type: str, inputs: Sequence[ir.Value], exact: np.ndarray, **attributes: Any
    ) -> ir.Value:
        """Add a node whose result is `exact`, on a grid of `bits` that clips a little of it."""
        bits = attributes.pop("bits", 8)
        scale = 2 ** np.ceil(np.log2(max(np.abs(exact).max(), 1) / 2**bits))
        return self._on_grid(self._editor.op(op_type, *inputs, **attributes), exact, scale, bits)

    def _on_grid(self, value: ir.Value, exact: np.ndarray, scale: float, bits: int) -> ir.Value:
        fields = np.array(scale, np.float32), np.array(_ZERO, np.uint8), np.array(bits, np.uint8)
        self.network.activations[name_of(value)] = ActivationGrid(*fields)
        self._unrounded[value] = (exact / scale).clip(-_ZERO, 2**bits - 1 - _ZERO)
        self.values[value] = scale * np.rint(self._unrounded[value])
        return value

    def input(self, *shape: int, bits: int = 8) -> ir.Value:
        """Add a float input, with ties and values past both ends, and return it quantized."""
        self._graph.inputs.append(fed := ir.val(self._editor.fresh_name()))
        exact = self._rng.integers(-8, 4 * 2**bits + 8, shape) / 4 - _ZERO
        self.feeds[name_of(fed)] = exact.astype(np.float32)
        return self._on_grid(self._editor.op("Identity", fed), exact, 1, bits)

    def image(self) -> ir.Value:
        return self.input(1, self.channels, 3, self.count)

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
        self.network.layers[name] = QuantizedLayer(codes, bits, np.ones((), np.float32), bias)
        return value

    def finish(self) -> None:
        """The outputs are the values that no node reads."""
        self._graph.outputs[:] = [value for value in self._unrounded if not value.uses()]

    def is_answered_by(self, got: Mapping[str, np.ndarray]) -> bool:
        """Say whether every output was rounded to a nearest code."""
        for value in self._graph.outputs:
            answer = got[name_of(value)].astype(float) - _ZERO * (
                value.name in self.network.activations
            )
            if not (np.abs(answer - self._unrounded[value]) < 0.501).all():
                return False
        return True


def windows(x: np.ndarray, kernel: Sequence[int], pads: Sequence[int], fill: float = 0) -> Any:
    """Return [images, channels, y, x, kernel row, kernel column]."""
    padded = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, kernel, (2, 3))
