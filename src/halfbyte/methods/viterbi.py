"""Round one input's weights together, along the trellis of `format.trellis`."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from halfbyte._support.jit import kernel
from halfbyte.format.trellis import SLOTS, STATES, SUBSETS, WIDTHS, slots_of, subsets_along

FREE = -1
REACH = 128  # No level lies further from zero.
_BARRED = np.float32(1e30)
# A window is a path's last nine bits, the newest lowest, and a state its last eight.
_WINDOWS = np.arange(2 * STATES)[:, None] >> np.arange(8, -1, -1) & 1
SUBSET_OF_WINDOW = np.ascontiguousarray(subsets_along(_WINDOWS)[:, -1])


@intrinsic
def _advance(context: Any, costs: Any, errors: Any, choices: Any, row: Any) -> Any:
    """Take all states one step, as vectors. State s is reached by the windows s and s + 256:

    costs[s] = min(costs[window >> 1] + errors[row, subset of the window]), and bit s of
    choices[row] says whether the second won.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def place(index: int, kind: Any, row: Any = None) -> Any:
            data = context.make_array(signature.args[index])(context, builder, values[index]).data
            start = builder.bitcast(data, kind.as_pointer())
            return start if row is None else builder.gep(start, [row])

        def picked(vector: Any, lanes: np.ndarray) -> Any:
            indices = ir.VectorType(ir.IntType(32), STATES)(lanes.tolist())
            return builder.shuffle_vector(vector, vector, indices)

        state = place(0, ir.VectorType(ir.FloatType(), STATES))
        old = builder.load(state, align=4)
        own = builder.load(place(1, ir.VectorType(ir.FloatType(), SUBSETS), values[3]), align=4)
        first, second = (
            builder.fadd(picked(old, windows >> 1), picked(own, SUBSET_OF_WINDOW[windows]))
            for windows in np.arange(2 * STATES).reshape(2, -1)
        )
        won, bits = builder.fcmp_ordered("<", second, first), ir.IntType(STATES)
        builder.store(builder.select(won, second, first), state, align=4)
        builder.store(builder.bitcast(won, bits), place(2, bits, values[3]), align=1)
        return context.get_dummy_value()

    return types.void(costs, errors, choices, types.intp), generate


@kernel
def best_path(errors: np.ndarray, ends: np.ndarray, windows: np.ndarray) -> None:
    """Fill `windows` with the path of least total `errors` [rows, subset].

    `ends` has the path's first and last state. One that is `FREE` is chosen, and filled in.
    """
    costs = np.full(STATES, _BARRED if ends[0] != FREE else np.float32(0))
    costs[ends[0]] = 0
    choices = np.empty((len(errors), STATES // 8), np.uint8)
    for row in range(len(errors)):
        _advance(costs, errors, choices, row)
    state = ends[1] = costs.argmin() if ends[1] == FREE else ends[1]
    for row in range(len(errors) - 1, -1, -1):
        windows[row] = state + STATES * (choices[row, state >> 3] >> (state & 7) & 1)
        state = windows[row] >> 1
    ends[0] = state


@kernel
def round_block(
    ideal: np.ndarray,
    carried: np.ndarray,
    feedback: np.ndarray,
    weights: np.ndarray,
    nearest: np.ndarray,
    widths: np.ndarray,
    places: np.ndarray,
    states: np.ndarray,
    codes: np.ndarray,
    symbols: np.ndarray,
) -> None:
    """Round a block from its last input to its first, with feedback. Arrays are [inputs, groups,
    outputs], and `feedback` is [groups, inputs, inputs].

    `nearest[width, 2·(x + REACH)]` has the nearest level of each subset, and then the slots of
    those. An input's path leads from `states[place]` to `states[place + 1]`.
    """
    inputs, groups, outputs = ideal.shape
    rows = groups * outputs
    errors = np.empty((rows, SUBSETS), np.float32)
    bins, windows = np.empty(rows, np.int64), np.empty(rows, np.int64)
    for k in range(inputs - 1, -1, -1):
        wanted, weight = (ideal[k] + carried[k]).ravel(), weights[k].ravel()
        code, symbol = codes[k].reshape(rows), symbols[k].reshape(rows)
        for row in range(rows):
            x = wanted[row]
            bins[row] = int(2 * (min(max(x, -REACH), REACH - 1) + REACH))
            levels = nearest[widths[row], bins[row], 0]
            for subset in range(SUBSETS):
                errors[row, subset] = weight[row] * (x - levels[subset]) * (x - levels[subset])
        best_path(errors, states[places[k] : places[k] + 2], windows)
        for row in range(rows):
            code[row], slot = nearest[widths[row], bins[row], :, SUBSET_OF_WINDOW[windows[row]]]
            symbol[row] = slot + SLOTS * (windows[row] & 1)
        error = ideal[k] - codes[k]
        for group, j in np.ndindex(groups, k):
            share, carry, own = feedback[group, k, j], carried[j, group], error[group]
            for row in range(outputs):
                carry[row] += own[row] * share


def nearest_levels(levels: np.ndarray) -> np.ndarray:
    """Return `round_block`'s table. Levels are whole, so the nearest changes only at halves."""
    x = (np.arange(4 * REACH) + 0.5) / 2 - REACH
    table = np.zeros((WIDTHS.stop, len(x), 2, SUBSETS), np.float32)
    for width in WIDTHS:
        own = slots_of(width)
        slots = own.start + np.abs(x[:, None, None] - levels[:, own]).argmin(2)
        table[width] = np.stack([levels[np.arange(SUBSETS), slots], slots], 1)
    return table
