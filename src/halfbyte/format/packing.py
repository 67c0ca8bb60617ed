"""Weight codes of any width as ONNX constants that runtimes unpack to int8 when they load.

A layer of uniform 4 or 8 bits is one tensor. All other channels of the model share one stream per
width, so that the unpacking nodes are stored once and not once per layer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from halfbyte.format.records import QuantizedLayer
from halfbyte.onnxkit.nodes import Editor, attribute, constant, name_of, operand, produced_by

STREAM_PREFIX = "halfbyte.bits"
# Each width as bit planes, the most significant first.
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1), 8: (8,)}


def overhead(widths: Sequence[np.ndarray]) -> int:
    """Return a close upper bound on the bytes that `pack` adds to the codes themselves, for layers
    with these bits by channel."""
    empty = np.zeros(0, np.float32)
    layers = {
        str(index): QuantizedLayer(np.zeros((len(bits), 8, 1, 1), np.int8), bits, empty, empty)
        for index, bits in enumerate(widths)
    }
    graph = ir.Graph([], [], nodes=[])
    pack(Editor(graph), layers)
    for node in graph:
        node.name = node.name if node.op_type == "Split" else None
    proto = ir.to_proto(graph)
    del proto.value_info[:]
    # Real layers have longer sizes, and shapes that they do not share.
    return proto.ByteSize() - sum(x.weight_bytes for x in layers.values()) + 16 * len(layers)


def pack(editor: Editor, layers: Mapping[str, QuantizedLayer]) -> dict[str, ir.Value]:
    """Add the layers' codes to the graph, and return the int8 value of each."""
    values: dict[str, ir.Value] = {}
    streams: dict[int, dict[str, np.ndarray]] = {}
    for name, layer in layers.items():
        widths = np.unique(layer.bits).tolist()
        if widths in ([4], [8]):
            values[name] = _plane(editor, layer.codes, widths[0])
        else:
            for width in widths:
                streams.setdefault(width, {})[name] = layer.codes[layer.bits == width].ravel()
    pieces: dict[str, list[ir.Value]] = {}
    for width, parts in sorted(streams.items()):
        for name, piece in zip(parts, _stream(editor, list(parts.values()), width), strict=False):
            pieces.setdefault(name, []).append(piece)
    for name, own in pieces.items():
        values[name] = _assemble(editor, layers[name], own)
    return values


def _stream(editor: Editor, parts: list[np.ndarray], width: int) -> list[ir.Value]:
    """Pack `parts` end to end, and return their unpacked values."""
    if padding := -sum(map(len, parts)) % 8:
        parts = [*parts, np.zeros(padding, np.int8)]
    codes = np.concatenate(parts)
    top, *rest = _PLANES[width]
    shift = width - top
    if top == 2:  # Planes of 1 and 2 bits are unsigned.
        value = _plane(editor, (codes >> shift) + 2, top)
        value = editor.op("Add", value, editor.shared_constant(np.int8(-2)))
    else:
        value = _plane(editor, codes >> shift, top)
    for size in rest:
        shift -= size
        for _ in range(size):  # OpenVINO takes a Mul here for dequantization, and stops folding.
            value = editor.op("Add", value, value)
        value = editor.op("Add", value, _plane(editor, (codes >> shift) & (2**size - 1), size))
    sizes = editor.constant(np.array([len(part) for part in parts], np.int64))
    split = editor.node("Split", value, sizes, outputs=len(parts))
    split.name = f"{STREAM_PREFIX}{width}"
    return list(split.outputs)


def _plane(editor: Editor, codes: np.ndarray, size: int) -> ir.Value:
    if size == 8:
        return editor.constant(codes)
    if size == 4:
        return editor.op("Cast", editor.constant(codes.astype(ml_dtypes.int4)), to=ir.DataType.INT8)
    # A table unpacks each byte. Shifts would be smaller, but OpenVINO does not fold them.
    shifts = np.arange(0, 8, size, dtype=np.uint8)
    fields = codes.astype(np.uint8).reshape(-1, len(shifts))
    packed = editor.constant(fields @ (1 << shifts))
    table = ((np.arange(256)[:, None] >> shifts) % 2**size).astype(ml_dtypes.int4)
    unpacked = editor.op(
        "Gather",
        editor.op("Cast", editor.shared_constant(table), to=ir.DataType.INT8),
        editor.op("Cast", packed, to=ir.DataType.INT32),
    )
    return editor.op("Reshape", unpacked, editor.shared_constant(np.array([-1], np.int64)))


def _assemble(editor: Editor, layer: QuantizedLayer, pieces: list[ir.Value]) -> ir.Value:
    shape = editor.shared_constant(np.array(layer.codes.shape, np.int64))
    if len(pieces) == 1:
        return editor.op("Reshape", pieces[0], shape)
    by_width = editor.op("Reshape", editor.op("Concat", *pieces, axis=0), shape)
    place = np.argsort(np.argsort(layer.bits, kind="stable"))
    narrow = editor.constant(place.astype(np.min_scalar_type(place.max())))
    index = editor.op("Cast", narrow, to=ir.DataType.INT32)
    return editor.op("Gather", by_width, index)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda node, a, b: [a + b],
    "Cast": lambda node, x: [x.astype(ir.DataType(attribute(node, "to")).numpy())],
    "Concat": lambda node, *parts: [np.concatenate(parts, attribute(node, "axis"))],
    "Gather": lambda node, x, index: [np.take(x, index, attribute(node, "axis", 0))],
    "Mul": lambda node, a, b: [a * b],
    "Reshape": lambda node, x, shape: [x.reshape(shape)],
    "Split": lambda node, x, sizes: np.split(x, np.cumsum(sizes)[:-1], attribute(node, "axis", 0)),
    "Transpose": lambda node, x: [x.transpose(attribute(node, "perm"))],
}


class Unpacker:
    """Does what a runtime's constant folding does to the nodes that `pack` wrote."""

    def __init__(self, graph: ir.Graph) -> None:
        self._folded: dict[ir.Value | None, np.ndarray] = {}
        for node in graph:
            if node.op_type in _OPERATORS and all(map(self._is_constant, node.inputs)):
                results = _OPERATORS[node.op_type](node, *map(self.array, node.inputs))
                self._folded.update(zip(node.outputs, results, strict=True))

    def _is_constant(self, value: ir.Value | None) -> bool:
        return value in self._folded or (value is not None and value.const_value is not None)

    def array(self, value: ir.Value | None) -> np.ndarray | None:
        """Return the contents of a value that depends on constants alone, else None."""
        return self._folded[value] if value in self._folded else constant(value)

    def widths(self, value: ir.Value, channels: int) -> np.ndarray:
        """Return the stored width of each output channel of a layer's codes."""
        if node := produced_by(value, "Cast", "Transpose"):
            return self.widths(operand(node, 0), channels)
        if node := produced_by(value, "Gather"):
            return self.widths(operand(node, 0), channels)[self.array(node.inputs[1])]
        if node := produced_by(value, "Reshape"):
            joined = produced_by(node.inputs[0], "Concat")
            pieces = list(joined.inputs if joined else node.inputs[:1])
            streams = [name_of(produced_by(piece, "Split")) for piece in pieces]
            widths = np.array([int(name.removeprefix(STREAM_PREFIX)) for name in streams], np.uint8)
            sizes = np.array([self._folded[piece].size for piece in pieces])
            return np.repeat(widths, sizes * channels // sizes.sum())
        assert value.const_value is not None
        return np.full(channels, value.const_value.dtype.bitwidth, np.uint8)
