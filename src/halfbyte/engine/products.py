"""The multiplier: rows of activations times one panel of weights, into int32 sums.

A panel holds `BLOCK` output channels, in steps of four inputs. Its runs say which inputs: each is
(kernel row, byte offset, steps), and is short enough that partial sums cannot overflow.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from halfbyte.engine.linking import helper, routine
from halfbyte.engine.steps import SUM_BYTES
from halfbyte.engine.target import BLOCK, RUN_HEADER, TARGET
from halfbyte.engine.vectors import (
    I32,
    I64,
    PARTIAL,
    emit_dot,
    emit_total,
    emit_weights,
    emitted,
    load,
    peek,
    read,
    splat,
    spread,
    store,
    widen,
    write,
)

ROWS = TARGET.rows


def _multiplier(rows: int, packed: bool) -> Any:
    """Return a routine that works on groups of `rows`, with all partial sums in registers."""
    starts_type, partials_type = (
        types.UniTuple(types.int64, rows),
        types.UniTuple(PARTIAL, 2 * rows),
    )
    step_bytes = BLOCK * (2 if packed else 4)

    def gathered(builder: Any, kind: Any, values: list[Any]) -> Any:
        result = kind(None)
        for index, value in enumerate(values):
            result = builder.insert_value(result, value, index)
        return result

    @intrinsic
    def row_starts(_: Any, table: Any) -> Any:
        def emit(b: Any, kind: Any, at: Any) -> Any:
            return gathered(b, kind, [read(b, I64, b.add(at, I64(8 * r))) for r in range(rows)])

        return emitted(starts_type, (types.int64,), emit)

    @intrinsic
    def start_run(_: Any, header: Any) -> Any:
        def emit(b: Any, kind: Any, at: Any) -> Any:
            places = (b.add(at, I64(half * RUN_HEADER // 2)) for half in range(2))
            halves = [
                read(b, kind.element, x) if RUN_HEADER else kind.element(None) for x in places
            ]
            return gathered(b, kind, halves * rows)

        return emitted(partials_type, (types.int64,), emit)

    @intrinsic
    def take_step(_: Any, partials: Any, starts: Any, offset: Any, weights: Any) -> Any:
        def emit(b: Any, kind: Any, old: Any, start: Any, moved: Any, at: Any) -> Any:
            halves = emit_weights(b, at, packed)
            new: list[Any] = []
            for row in range(rows):
                four = read(b, I32, b.add(b.extract_value(start, row), moved))
                codes = spread(b, four, TARGET.lanes)
                for half in halves:
                    new += [emit_dot(b, b.extract_value(old, len(new)), codes, half)]
            return gathered(b, kind, new)

        return emitted(partials_type, (partials, starts, types.int64, types.int64), emit)

    def flusher(adds: bool) -> Any:
        @intrinsic
        def flush(_: Any, partials: Any, sums: Any) -> Any:
            def emit(b: Any, _: Any, values: Any, start: Any) -> None:
                for index in range(2 * rows):
                    total = emit_total(b, b.extract_value(values, index))
                    at = b.add(start, I64(index * SUM_BYTES // 2))
                    write(b, at, b.add(total, read(b, total.type, at)) if adds else total)

            return emitted(types.void, (partials, types.int64), emit)

        return flush

    set_sums, add_to_sums = flusher(False), flusher(True)

    @helper
    def take_run(starts: Any, run: int, shift: int, pitch: int, weights: int) -> Any:
        offset = shift + peek(run, np.int32) * pitch + peek(run + 4, np.int32)
        stop = offset + 4 * peek(run + 8, np.int32)
        partials, weights = start_run(weights), weights + RUN_HEADER
        while True:
            partials = take_step(partials, starts, offset, weights)
            offset, weights = offset + 4, weights + step_bytes
            if offset >= stop:
                break
        return partials, weights

    def multiply(
        table: int, count: int, shift: int, pitch: int, panel: int, first: int, last: int, sums: int
    ) -> None:
        for row in range(0, count, rows):
            starts, out = row_starts(table + 8 * row), sums + row * SUM_BYTES
            partials, weights = take_run(starts, first, shift, pitch, panel)
            set_sums(partials, out)
            run = first + 12
            while run < last:
                partials, weights = take_run(starts, run, shift, pitch, weights)
                add_to_sums(partials, out)
                run += 12

    # Cached kernels share routines by name, whichever process compiled them.
    multiply.__qualname__ += f"_{rows}_{step_bytes}"
    return routine(multiply)


_many, _four, _one = (_multiplier(rows, False) for rows in (ROWS, 4, 1))
_four_packed, _one_packed = (_multiplier(rows, True) for rows in (4, 1))


@routine
def multiply(step: Any, panel: int, table: int, count: int, shift: int, sums: int) -> None:
    """Set `sums` for the `count` rows whose addresses are in `table`, each moved by `shift`.

    Both must have room for a whole last group of rows, and the table must be filled that far.
    """
    entry, pitch = step.panels + 32 * panel, step.source.row
    weights, packed = step.weights + peek(entry, np.int64), peek(entry + 24, np.int64)
    first = step.runs + 12 * peek(entry + 8, np.int64)
    last = step.runs + 12 * peek(entry + 16, np.int64)
    group = 4 if packed else ROWS
    rest = count % group if count % group <= (1 if packed else 4) else 0
    most = count - rest
    if packed:
        _four_packed(table, most, shift, pitch, weights, first, last, sums)
    else:
        _many(table, most, shift, pitch, weights, first, last, sums)
    table, sums = table + 8 * most, sums + most * SUM_BYTES
    if rest > 1:
        _four(table, rest, shift, pitch, weights, first, last, sums)
    elif rest and packed:
        _one_packed(table, rest, shift, pitch, weights, first, last, sums)
    elif rest:
        _one(table, rest, shift, pitch, weights, first, last, sums)


@helper
def _tap(address: int, weights: Any) -> Any:
    return widen(load(address, np.uint8), np.uint16) * weights


@routine
def multiply_depthwise(step: Any, block: int, table: int, count: int, sums: int) -> None:
    """Like `multiply`, where each channel reads only its own input. See `weights.depthwise`."""
    entry, pitch = step.panels + 32 * block, step.source.row
    panel = step.weights + peek(entry, np.int64)
    first = step.runs + 12 * peek(entry + 8, np.int64)
    last = step.runs + 12 * peek(entry + 16, np.int64)
    for row in range(0, count, 4):
        p, q = peek(table + 8 * row, np.int64), peek(table + 8 * row + 8, np.int64)
        r, s = peek(table + 8 * row + 16, np.int64), peek(table + 8 * row + 24, np.int64)
        e = f = g = h = splat(np.int32(0))
        tap, address = first, panel
        while tap < last:
            a = b = c = d = load(address, np.uint16)
            stop, address = tap + 12 * peek(tap + 8, np.int32), address + 2 * BLOCK
            while True:
                at = block * BLOCK + peek(tap, np.int32) * pitch + peek(tap + 4, np.int32)
                weights = load(address, np.uint16)
                a, b = a + _tap(p + at, weights), b + _tap(q + at, weights)
                c, d = c + _tap(r + at, weights), d + _tap(s + at, weights)
                tap, address = tap + 12, address + 2 * BLOCK
                if tap >= stop:
                    break
            e, f = e + widen(a, np.int32), f + widen(b, np.int32)
            g, h = g + widen(c, np.int32), h + widen(d, np.int32)
        out = sums + row * SUM_BYTES
        store(out, e)
        store(out + SUM_BYTES, f)
        store(out + 2 * SUM_BYTES, g)
        store(out + 3 * SUM_BYTES, h)
