"""Read back what `packing` wrote, in this format or the one before."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from halfbyte.format.packing import PATH_NAME, STREAM_PREFIX, stream_name
from halfbyte.format.trellis import SLOTS, SUBSETS, WIDTHS, Trellis
from halfbyte.onnxkit.nodes import attribute, constant, is_op, name_of, operand, produced_by

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda node, a, b: [a + b],
    "Cast": lambda node, x: [x.astype(ir.DataType(attribute(node, "to")).numpy())],
    "Concat": lambda node, *parts: [np.concatenate(parts, attribute(node, "axis"))],
    "Gather": lambda node, x, index: [np.take(x, index, attribute(node, "axis", 0))],
    "Mul": lambda node, a, b: [a * b],
    "Pad": lambda node, x, pads: [np.concatenate([np.zeros(pads[0], x.dtype), x[: pads[1]]])],
    "Reshape": lambda node, x, shape: [x.reshape(shape)],
    "Split": lambda node, x, sizes: np.split(x, np.cumsum(sizes)[:-1], attribute(node, "axis", 0)),
    "Transpose": lambda node, x: [x.transpose(attribute(node, "perm", None))],
}


class _Symbols(NamedTuple):
    """What a value on its way from the path to a layer would be if no table were looked up."""

    array: np.ndarray
    levels: np.ndarray | None = None
    widest: bool = False


class Unpacker:
    """Does what a runtime's constant folding does to the nodes that `pack` wrote."""

    def __init__(self, graph: ir.Graph) -> None:
        self._folded: dict[ir.Value | None, Any] = {}
        self._symbols: dict[ir.Value | None, _Symbols] = {}
        for node in graph:
            if self._folds(node):
                results = _OPERATORS[node.op_type](node, *map(self.array, node.inputs))
                self._folded.update(zip(node.outputs, results, strict=True))
                self._symbols.update(zip(node.outputs, self._symbols_from(node), strict=False))

    def _folds(self, node: ir.Node) -> bool:
        """The only `Pad` that matters shifts the path by a byte."""
        known = node.op_type in _OPERATORS and all(map(self._is_constant, node.inputs))
        return known and (node.op_type != "Pad" or self._is_shift(node))

    def _is_shift(self, pad: ir.Node) -> bool:
        return len(pad.inputs) == 2 and np.array_equal(self._array(pad, 1), [1, -1])

    def _is_constant(self, value: ir.Value | None) -> bool:
        return value in self._folded or (value is not None and value.const_value is not None)

    def array(self, value: ir.Value | None) -> np.ndarray | None:
        """Return the contents of a value that depends on constants alone, else None."""
        return self._folded[value] if value in self._folded else constant(value)

    def _array(self, node: ir.Node, index: int) -> np.ndarray:
        return np.asarray(self.array(node.inputs[index]))

    def _symbols_from(self, node: ir.Node) -> list[_Symbols]:
        if node.name == PATH_NAME:
            packed = self._array(node, 1).astype(np.uint8)
            return [_Symbols(np.unpackbits(packed, bitorder="little") * np.uint8(SLOTS))]
        source = next((self._symbols[x] for x in node.inputs if x in self._symbols), None)
        if source is None:
            return []
        if is_op(node, "Cast"):
            return [source]
        if is_op(node, "Gather"):
            return [source._replace(levels=self._array(node, 0).reshape(SUBSETS, SLOTS))]
        if is_op(node, "Add"):
            stream = produced_by(node.inputs[0], "Split")
            widest = stream is not None and stream.name == stream_name(WIDTHS[-1], trellis=True)
            return [_Symbols(source.array + self._array(node, 0).view(np.uint8), None, widest)]
        others = map(self.array, node.inputs[1:])
        moved = _OPERATORS[node.op_type](node, source.array, *others)
        return [source._replace(array=array) for array in moved]

    def form(self, value: ir.Value, channels: int, axis: int) -> tuple[np.ndarray, Trellis | None]:
        """Return the stored width of each output channel of a layer's codes, and their trellis.

        The channels lie along this `axis` of the value.
        """
        if value not in self._symbols:
            return self._uniform_widths(value, channels), None
        symbols, levels, widest = self._symbols[value]
        assert levels is not None
        symbols = np.ascontiguousarray(np.moveaxis(symbols, axis, 0))
        first_slots = symbols.reshape(channels, -1)[:, 0] % SLOTS
        widths = np.full(channels, WIDTHS[-1]) if widest else np.frexp(first_slots)[1]
        return widths.astype(np.uint8), Trellis(levels, symbols)

    def _uniform_widths(self, value: ir.Value, channels: int) -> np.ndarray:
        if node := produced_by(value, "Cast", "Transpose"):
            return self._uniform_widths(operand(node, 0), channels)
        if node := produced_by(value, "Gather"):
            return self._uniform_widths(operand(node, 0), channels)[self._array(node, 1)]
        if node := produced_by(value, "Reshape"):
            joined = produced_by(node.inputs[0], "Concat")
            pieces = list(joined.inputs if joined else node.inputs[:1])
            streams = [name_of(produced_by(piece, "Split")) for piece in pieces]
            widths = np.array([int(name.removeprefix(STREAM_PREFIX)) for name in streams], np.uint8)
            sizes = np.array([self._folded[piece].size for piece in pieces])
            return np.repeat(widths, sizes * channels // sizes.sum())
        assert value.const_value is not None
        return np.full(channels, value.const_value.dtype.bitwidth, np.uint8)
