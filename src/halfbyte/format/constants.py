"""Constants other than weight codes in their smallest exact form, which runtimes undo at load."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from halfbyte.format.records import QuantizedLayer
from halfbyte.onnxkit.nodes import Editor, constant, is_op, name_of, operand

MARK = "halfbyte.c"  # Begins the name of each node that gives a constant back.
POOL_BYTES = 160  # The most that a pool's own nodes and tensors take.
_FORM_BYTES = 160  # Likewise for one step of `_smallest`.
_HALF_OCTAVES = 15  # float16 holds 2^15, and not 2^16.
# Units go in steps of 2^16, so that most layers share one: that of scales from 2^-13 to 2^3.
_UNIT_STEP, _USUAL_TOP = 16, 3
_LEAST_HALF = np.finfo(np.float16).smallest_subnormal


def contents(array: np.ndarray) -> Hashable:
    """Return a short key that only equal arrays share."""
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()


def _unit(vector: np.ndarray) -> float:
    """Return the power of two in which a vector's values lie within float16's range."""
    if vector.dtype.kind == "i":
        return 2.0**_HALF_OCTAVES
    top = math.log2(np.abs(vector).max(initial=0, where=np.isfinite(vector)) or 1)
    steps = math.ceil((top - _USUAL_TOP) / _UNIT_STEP)
    return 2.0 ** (steps * _UNIT_STEP + _USUAL_TOP - _HALF_OCTAVES)


def in_half_precision(vector: np.ndarray) -> np.ndarray:
    """Round scales or int32 biases to float16 times a unit, so that each is stored in two bytes.

    That leaves 11 significant bits, and fewer to a scale under 2^-13 of the largest. None becomes
    zero.
    """
    exact, unit = vector.astype(np.float64), _unit(vector)
    with np.errstate(over="ignore", invalid="ignore"):
        halves = np.maximum(np.abs(exact / unit).astype(np.float16), _LEAST_HALF)
        return (np.sign(exact) * halves * unit).astype(vector.dtype)


def has_coded_output(layer: QuantizedLayer) -> bool:
    """Say whether a layer surely writes to an 8-bit grid, as an integer convolution does. Beside
    that grid's step, what half precision takes from its scales and biases is nothing."""
    return layer.integer and layer.codes.ndim > 2


class Compactor:
    """Replaces a graph's initializers by smaller ones, and the nodes that give them back."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._marked = editor, 0

    def pool(self, values: Iterable[ir.Value]) -> None:
        """Join the vectors that are in half precision into few tensors, with a Split for each."""
        pools: dict[Hashable, dict[ir.Value, np.ndarray]] = {}
        for value in values:
            vector = np.asarray(constant(value))
            # OpenVINO refuses a scale of one value that comes from a Split.
            if vector.size > 1 and np.array_equal(in_half_precision(vector), vector):
                key = vector.dtype, vector.shape[1:], _unit(vector)
                pools.setdefault(key, {})[value] = vector
        for pool in pools.values():
            joined, editor = np.concatenate(list(pool.values())), self._editor
            if joined.nbytes // 2 <= POOL_BYTES:
                continue
            unit = _unit(joined)
            whole = editor.constant((joined.astype(np.float64) / unit).astype(np.float16))
            whole = editor.op("Cast", whole, to=ir.DataType.FLOAT)
            whole = editor.op("Mul", whole, editor.shared_constant(np.float32(unit)))
            if joined.dtype == np.int32:
                whole = editor.op("Cast", whole, to=ir.DataType.INT32)
            sizes = editor.integers([len(vector) for vector in pool.values()])
            self._replace(pool, editor.node("Split", whole, sizes, outputs=len(pool)))

    def shrink(self, values: Iterable[ir.Value]) -> None:
        """Store equal constants once, and each in its smallest form."""
        firsts: dict[Hashable, ir.Value] = {}
        for value in values:
            array = np.asarray(constant(value))
            outer = value.is_graph_input() or value.is_graph_output()
            if outer or not value.uses() or array.dtype.kind not in "biuf":
                continue
            if (first := firsts.setdefault(contents(array), value)) is not value:
                value.replace_all_uses_with(first)
        for value in firsts.values():
            array = np.asarray(constant(value))
            if (core := _without_repeats(array)).nbytes + _FORM_BYTES < array.nbytes:
                shape = self._editor.integers(array.shape)
                self._replace([value], self._editor.node("Expand", self._smallest(core), shape))
            elif node := self._smallest(array).producer():
                self._replace([value], node)

    def _smallest(self, array: np.ndarray) -> ir.Value:
        if array.nbytes > 2 * _FORM_BYTES:
            if terms := _outer_terms(array):
                return self._editor.op("Add", *map(self._smallest, terms))
            if (narrow := _narrowed(array)) is not None:
                kind = ir.DataType.from_numpy(array.dtype)
                return self._editor.op("Cast", self._editor.constant(narrow), to=kind)
        return self._editor.constant(array)

    def _replace(self, values: Iterable[ir.Value], node: ir.Node) -> None:
        node.name, self._marked = f"{MARK}{self._marked}", self._marked + 1
        for old, new in zip(values, node.outputs, strict=True):
            old.replace_all_uses_with(new)


def _is_same(array: np.ndarray, other: np.ndarray) -> bool:
    """Compare bits, after broadcasting: −0 is not 0. A few values go first, as most differ."""
    kind = f"u{array.itemsize}"
    a, b = np.broadcast_arrays(array.view(kind), other.view(kind))
    return bool((a.flat[-64:] == b.flat[-64:]).all() and (a == b).all())


def _first(array: np.ndarray, axis: int) -> np.ndarray:
    return array.take([0], axis)


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """Return the smallest array that broadcasts to this one."""
    for axis in range(array.ndim if array.size else 0):
        if _is_same(array, first := _first(array, axis)):
            array = first
    return array


def _outer_terms(array: np.ndarray) -> list[np.ndarray] | None:
    """Return two far smaller arrays that add up to this one, as rows and columns do to a grid."""
    if array.dtype not in (np.float32, np.int32, np.int64):  # What every runtime can add.
        return None
    for axis in np.argsort(array.shape)[::-1].tolist():
        if array.shape[axis] > 2:
            with np.errstate(all="ignore"):
                terms = [first := _first(array, axis), _without_repeats(array - first)]
                smaller = 2 * (sum(x.nbytes for x in terms) + _FORM_BYTES) < array.nbytes
                if smaller and _is_same(array, terms[0] + terms[1]):
                    return terms
    return None


def _narrowed(array: np.ndarray) -> np.ndarray | None:
    """Floats stay floats: OpenVINO takes a Cast from integers for dequantization, and keeps it."""
    kinds: dict[str, Any] = {"f": [np.float16], "i": [np.int8, np.uint8, np.int16, np.int32]}
    for kind in kinds.get(array.dtype.kind, ()):
        if np.dtype(kind).itemsize < array.itemsize:
            with np.errstate(all="ignore"):
                narrow = array.astype(kind)
            if _is_same(array, narrow.astype(array.dtype)) and not np.isnan(narrow).any():
                return narrow
    return None


def restore_constants(editor: Editor, folded: Callable[[ir.Value], np.ndarray | None]) -> None:
    """Undo a `Compactor`. `folded` gives the contents of what depends on constants alone."""

    def array(value: ir.Value) -> np.ndarray:
        if (found := folded(value)) is None:
            raise ValueError("a stored constant cannot be computed")
        return found

    for node in list(editor.graph):
        if name_of(node).startswith(MARK) and is_op(node, "Add", "Cast", "Expand", "Split"):
            for value in node.outputs:
                if is_op(node, "Expand"):
                    whole = np.broadcast_to(array(operand(node, 0)), array(operand(node, 1)))
                else:
                    whole = array(value)
                value.replace_all_uses_with(editor.constant(np.array(whole, order="C")))
