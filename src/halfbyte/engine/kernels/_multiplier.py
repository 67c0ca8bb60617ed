"""The multiplier: rows of activations times one panel of weights, into int32 sums.

Numba compiles a function anew for each constant that it is given, so `rows`, `packed` and `adds`
are known here when code is emitted, and all partial sums stay in registers.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from halfbyte.engine import vectors
from halfbyte.engine.kernels._panels import RUN_BYTES, find_panel
from halfbyte.engine.linking import helper, routine
from halfbyte.engine.vectors import I8, I32, I64, Vector, emitted, filled, peek, read, vector, write


def _gathered(builder: Any, kind: Any, values: list[Any]) -> Any:
    result = kind(None)
    for index, value in enumerate(values):
        result = builder.insert_value(result, value, index)
    return result


@intrinsic(prefer_literal=True)
def _row_starts(_: Any, table: Any, rows: Any) -> Any:
    def emit(b: Any, kind: Any, at: Any, _: Any) -> Any:
        return _gathered(b, kind, [read(b, I64, b.add(at, I64(8 * r))) for r in range(kind.count)])

    return emitted(types.UniTuple(types.int64, rows.literal_value), (types.int64, rows), emit)


@intrinsic
def _start_run(_: Any, isa: Any, starts: Any, header: Any) -> Any:
    """Return two registers for each row: zeros, or the run's starting values."""
    pairs, lanes = isa.set.pair_sums, isa.set.lanes
    register = Vector(types.int16, 2 * lanes) if pairs else Vector(types.int32, lanes)

    def emit(b: Any, kind: Any, _: Any, __: Any, at: Any) -> Any:
        places = at, b.add(at, I64(4 * lanes))
        halves = [read(b, kind.element, x) if pairs else kind.element(None) for x in places]
        return _gathered(b, kind, halves * starts.count)

    return emitted(types.UniTuple(register, 2 * starts.count), (isa, starts, types.int64), emit)


@intrinsic(prefer_literal=True)
def _take_step(
    _: Any, isa: Any, packed: Any, partials: Any, starts: Any, offset: Any, weights: Any
) -> Any:
    register = vector(I8, 4 * isa.set.lanes)

    def emit(b: Any, kind: Any, _: Any, __: Any, old: Any, start: Any, moved: Any, at: Any) -> Any:
        vectors.prefetch(b, b.add(at, I64(2048)))
        first = read(b, register, at)
        if packed.literal_value:
            nibbles = b.and_(first, filled(register, 15)), b.lshr(first, filled(register, 4))
            halves = [b.sub(half, filled(register, 8)) for half in nibbles]
        else:
            halves = [first, read(b, register, b.add(at, I64(register.count)))]
        new: list[Any] = []
        for row in range(starts.count):
            four = read(b, I32, b.add(b.extract_value(start, row), moved))
            codes = b.bitcast(vectors.spread(b, four, isa.set.lanes), register)
            for half in halves:
                new += [isa.set.dot(b, b.extract_value(old, len(new)), codes, half)]
        return _gathered(b, kind, new)

    return emitted(partials, (isa, packed, partials, starts, types.int64, types.int64), emit)


@intrinsic(prefer_literal=True)
def _flush(_: Any, isa: Any, adds: Any, partials: Any, sums: Any) -> Any:
    def emit(b: Any, kind: Any, _: Any, __: Any, values: Any, start: Any) -> None:
        for index in range(partials.count):
            total, at = b.extract_value(values, index), b.add(start, I64(index * 4 * isa.set.lanes))
            total = isa.set.total(b, total) if isa.set.pair_sums else total
            write(b, at, b.add(total, read(b, total.type, at)) if adds.literal_value else total)

    return emitted(types.void, (isa, adds, partials, types.int64), emit)


@helper
def _take_run(
    isa: Any, packed: bool, starts: Any, run: int, shift: int, pitch: int, weights: int
) -> Any:
    offset = shift + peek(run, np.int32) * pitch + peek(run + 4, np.int32)
    stop = offset + 4 * peek(run + 8, np.int32)
    partials, weights = _start_run(isa, starts, weights), weights + 4 * isa.block * isa.pair_sums
    while True:
        partials = _take_step(isa, packed, partials, starts, offset, weights)
        offset, weights = offset + 4, weights + isa.block * (2 if packed else 4)
        if offset >= stop:
            break
    return partials, weights


@routine
def in_groups(
    isa: Any, rows: int, packed: bool, panel: Any, table: int, count: int, sums: int
) -> None:
    data, first, last, shift, pitch = panel
    for row in range(0, count, rows):
        starts, out = _row_starts(table + 8 * row, rows), sums + row * 4 * isa.block
        partials, weights = _take_run(isa, packed, starts, first, shift, pitch, data)
        _flush(isa, False, partials, out)
        run = first + RUN_BYTES
        while run < last:
            partials, weights = _take_run(isa, packed, starts, run, shift, pitch, weights)
            _flush(isa, True, partials, out)
            run += RUN_BYTES


@routine
def multiply(
    isa: Any, step: Any, index: int, table: int, count: int, shift: int, sums: int
) -> None:
    """Set `sums` for the `count` rows whose addresses are in `table`, each moved by `shift`.

    Both must have room for a whole last group of rows, and the table must be filled that far.
    """
    data, first, last, packed = find_panel(step, index)
    panel, group = (data, first, last, shift, step.source.row), 4 if packed else isa.rows
    rest = count % group if count % group <= (1 if packed else 4) else 0
    most = count - rest
    if packed:
        in_groups(isa, 4, True, panel, table, most, sums)
    else:
        in_groups(isa, isa.rows, False, panel, table, most, sums)
    table, sums = table + 8 * most, sums + most * 4 * isa.block
    if rest > 1:
        in_groups(isa, 4, False, panel, table, rest, sums)
    elif rest and packed:
        in_groups(isa, 1, True, panel, table, rest, sums)
    elif rest:
        in_groups(isa, 1, False, panel, table, rest, sums)
