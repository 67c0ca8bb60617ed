"""Weight codes of any width as ONNX constants that runtimes unpack to int8 when they load.

A uniform layer of 4 or 8 bits is one tensor. All other channels of the model share streams, so that
the unpacking nodes are stored once and not once per layer. `unpacking` reads them back.
"""

from collections import defaultdict
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from halfbyte.format.records import QuantizedLayer
from halfbyte.format.trellis import SLOTS, SUBSETS, Trellis, along_path, slots_of, subsets_along
from halfbyte.onnxkit.nodes import Editor

STREAM_PREFIX = "halfbyte.bits"
PATH_NAME = f"{STREAM_PREFIX}.path"
LONG_PLANE = 1 << 19  # A longer one is unpacked by whole bytes, in half the time and memory.
# Each number of bits as planes, the most significant first.
_PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}


def stream_name(width: int, trellis: bool) -> str:
    return f"{STREAM_PREFIX}{width}{'t' if trellis else ''}"


def pack(editor: Editor, layers: Mapping[str, QuantizedLayer]) -> dict[str, ir.Value]:
    """Add the layers' codes to the graph, and return the int8 value of each."""
    uniform = {name: layer for name, layer in layers.items() if layer.trellis is None}
    coded = {name: layer for name, layer in layers.items() if layer.trellis is not None}
    return _pack_uniform(editor, uniform) | _pack_coded(editor, coded)


def _pack_uniform(editor: Editor, layers: Mapping[str, QuantizedLayer]) -> dict[str, ir.Value]:
    values, streams = {}, _Streams(editor, trellis=False)
    for name, layer in layers.items():
        if (widths := np.unique(layer.bits).tolist()) in ([4], [8]):
            values[name] = _plane(editor, layer.codes, widths[0])
        else:
            streams.add_rows(name, layer.codes, layer.bits)
    return values | {x: _assembled(editor, layers[x], own) for x, own in streams.pieces().items()}


def _pack_coded(editor: Editor, layers: Mapping[str, QuantizedLayer]) -> dict[str, ir.Value]:
    """Layers of one width and one table are looked up together. A mixed layer goes alone."""
    batches: dict[object, dict[str, Trellis]] = defaultdict(dict)
    mixed = {name for name, layer in layers.items() if layer.bits.min() < layer.bits.max()}
    for name, layer in layers.items():
        assert layer.trellis is not None
        assert np.array_equal(layer.trellis.codes(), layer.codes), "codes have left their trellis"
        key = name if name in mixed else (int(layer.bits[0]), layer.trellis.levels.tobytes())
        batches[key][name] = layer.trellis
    by_first = {next(iter(batch)): batch for batch in batches.values()}

    values, streams = {}, _Streams(editor, trellis=True)
    for first, batch in by_first.items():
        if first in mixed:
            streams.add_rows(first, batch[first].slots, layers[first].bits)
        else:
            slots = np.concatenate([along_path(trellis.slots) for trellis in batch.values()])
            streams.add(first, slots, int(layers[first].bits[0]))
    pieces = streams.pieces()
    paths = [np.concatenate([x.path for x in batch.values()]) for batch in by_first.values()]
    for (first, batch), subsets in zip(by_first.items(), _subsets(editor, paths), strict=False):
        levels, layer = batch[first].levels, layers[first]
        if first in mixed:
            terms = (
                _assembled(editor, layer, pieces[first]),
                _channels_first(editor, subsets, layer),
            )
            values[first] = _looked_up(editor, levels, *terms)
        else:
            joined = _looked_up(editor, levels, pieces[first][0], subsets)
            parts = _split(editor, joined, [layers[name].codes.size for name in batch])
            for name, part in zip(batch, parts, strict=True):
                values[name] = _channels_first(editor, part, layers[name])
    return values


class _Streams:
    """Gathers values by width, and packs those of one width end to end."""

    def __init__(self, editor: Editor, trellis: bool) -> None:
        self._editor, self._trellis = editor, trellis
        self._parts: dict[int, dict[str, np.ndarray]] = defaultdict(dict)

    def add(self, owner: str, values: np.ndarray, width: int) -> None:
        self._parts[width][owner] = values.ravel().view(np.int8)

    def add_rows(self, owner: str, values: np.ndarray, bits: np.ndarray) -> None:
        for width in np.unique(bits).tolist():
            self.add(owner, values[bits == width], width)

    def pieces(self) -> dict[str, list[ir.Value]]:
        """Return each owner's unpacked values, in order of rising width."""
        pieces, trellis = defaultdict(list), self._trellis
        for width, parts in sorted(self._parts.items()):
            least = slots_of(width).start if trellis else -(2 ** (width - 1))
            values, sizes = _joined(list(parts.values()), least)
            stream = _stream(self._editor, values, width - trellis, least)
            name = stream_name(width, trellis)
            for owner, piece in zip(parts, _split(self._editor, stream, sizes, name), strict=False):
                pieces[owner].append(piece)
        return pieces


def _joined(parts: list[np.ndarray], fill: int) -> tuple[np.ndarray, list[int]]:
    """Return the parts end to end and their sizes, with one more if the last byte needs it."""
    if padding := -sum(map(len, parts)) % 8:
        parts = [*parts, np.full(padding, fill, parts[0].dtype)]
    return np.concatenate(parts), list(map(len, parts))


def _split(editor: Editor, value: ir.Value, sizes: list[int], name: str = "") -> list[ir.Value]:
    if len(sizes) == 1 and not name:
        return [value]
    split = editor.node("Split", value, editor.integers(sizes), outputs=len(sizes))
    split.name = name
    return list(split.outputs)


def _stream(editor: Editor, values: np.ndarray, bits: int, least: int) -> ir.Value:
    """Pack values that lie within 2^bits of `least`, and return them unpacked."""
    if bits == 8:
        return _plane(editor, values, bits)
    above, shift, total = values.view(np.uint8) - np.uint8(least % 256), bits, None
    for size in _PLANES[bits]:
        shift -= size
        fields = above >> shift & (2**size - 1)
        if size == 4:
            plane = _plane(editor, fields.view(np.int8) - 8, size)
            for _ in range(shift):  # OpenVINO takes a Mul for dequantization, and stops folding.
                plane = editor.op("Add", plane, plane)
            least += 8 << shift
        else:
            plane, least = _narrow_plane(editor, fields, size, 1 << shift, least), 0
        total = plane if total is None else editor.op("Add", total, plane)
    assert total is not None
    return editor.op("Add", total, editor.shared_constant(np.int8(least))) if least else total


def _plane(editor: Editor, codes: np.ndarray, size: int) -> ir.Value:
    if size == 8:
        return editor.constant(codes)
    return editor.op("Cast", editor.constant(codes.astype(ml_dtypes.int4)), to=ir.DataType.INT8)


def _narrow_plane(editor: Editor, fields: np.ndarray, size: int, unit: int, least: int) -> ir.Value:
    """Pack fields of 1 or 2 bits, lowest first, and return least + unit × field of each."""
    shifts = np.arange(0, 4, size, dtype=np.uint8)
    halves = fields.reshape(-1, len(shifts)) @ (1 << shifts)
    # A table unpacks each half byte. Shifts would do, but OpenVINO does not fold them.
    by_half = (np.arange(16)[:, None] >> shifts) % 2**size * unit + least
    table, packed = editor.shared_constant(by_half.astype(np.int8)), halves.astype(ml_dtypes.uint4)
    if len(fields) > LONG_PLANE:
        pairs = np.stack(np.divmod(np.arange(256), 16)[::-1], 1).astype(ml_dtypes.uint4)
        table = editor.op("Gather", table, _indices(editor, editor.shared_constant(pairs)))
        packed = halves[::2] | halves[1::2] << 4
    return _flat(editor, editor.op("Gather", table, _indices(editor, editor.constant(packed))))


def _subsets(editor: Editor, paths: list[np.ndarray]) -> list[ir.Value]:
    """Pack the paths, and return 32 × the subset at each of their bits, wrapped into an int8.

    Each byte and the one before it index a table of their eight subsets. A subset is a sum over
    bits, so that table is built from one for each of the four half bytes.
    """
    if not paths:
        return []
    halves = np.arange(16) << np.array([4, 0, 12, 8])[:, None]
    windows = (halves[..., None] >> np.arange(16) & 1).astype(np.int8)
    terms = subsets_along(windows)[..., 8:]
    sums = editor.constant(terms[3])
    for axis in (2, 1, 0):
        term = terms[axis].reshape(16, *[1] * (3 - axis), 8)
        sums = editor.op("Add", editor.constant(term), sums)
    wrapped = editor.constant((np.arange(4 * SUBSETS) * SLOTS).astype(np.int8))
    by_pair = editor.op("Reshape", sums, editor.integers([-1, 8]))
    table = editor.op("Gather", wrapped, _indices(editor, by_pair))

    path, sizes = _joined(paths, 0)
    own = _indices(editor, editor.constant(np.packbits(path, bitorder="little")))
    before = editor.op("Pad", own, editor.integers([1, -1]))
    pairs = editor.op("Add", editor.op("Mul", before, editor.constant(np.int32(256))), own)
    subsets = editor.node("Gather", table, pairs)
    subsets.name = PATH_NAME
    return _split(editor, _flat(editor, subsets.outputs[0]), sizes)


def _looked_up(editor: Editor, levels: np.ndarray, slots: ir.Value, subsets: ir.Value) -> ir.Value:
    """The upper subsets' indices are negative, and so count from the table's end."""
    table = editor.shared_constant(levels.reshape(SUBSETS * SLOTS))
    return editor.op("Gather", table, _indices(editor, editor.op("Add", slots, subsets)))


def _channels_first(editor: Editor, flat: ir.Value, layer: QuantizedLayer) -> ir.Value:
    """With a Transpose last, OpenVINO would move it past the scales and run the layer in float."""
    shape = layer.codes.shape
    by_input = editor.op("Reshape", flat, editor.integers([-1, shape[0]]))
    return editor.op("Reshape", editor.op("Transpose", by_input), editor.integers([-1, *shape[1:]]))


def _assembled(editor: Editor, layer: QuantizedLayer, pieces: list[ir.Value]) -> ir.Value:
    shape = editor.integers([-1, *layer.codes.shape[1:]])
    if len(pieces) == 1:
        return editor.op("Reshape", pieces[0], shape)
    by_width = editor.op("Reshape", editor.op("Concat", *pieces, axis=0), shape)
    place = np.argsort(np.argsort(layer.bits, kind="stable"))
    narrow = editor.constant(place.astype(np.min_scalar_type(place.max())))
    return editor.op("Gather", by_width, _indices(editor, narrow))


def _indices(editor: Editor, value: ir.Value) -> ir.Value:
    """Gather takes nothing narrower than int32. A value is cast only once."""
    casts = (node.outputs[0] for node in value.consumers() if node.op_type == "Cast")
    return next(casts, None) or editor.op("Cast", value, to=ir.DataType.INT32)


def _flat(editor: Editor, value: ir.Value) -> ir.Value:
    return editor.op("Reshape", value, editor.integers([-1]))
