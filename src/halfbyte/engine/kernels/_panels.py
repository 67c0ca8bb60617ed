"""Lay out weights for the multiplier, and prove that no partial sum can overflow.

A panel holds one block of output channels. A step is four inputs for each of those, and a run is a
stretch of steps whose inputs are adjacent. Only instruction sets that sum in int16 have `start`.

    step      channel 0: w₀ w₁ w₂ w₃ │ channel 1: w₀ w₁ w₂ w₃ │ …
    weights   start │ step │ step │ … ║ start │ step │ …
    runs      (input row, byte offset, steps) for each run, in int32
    panels    (offset in weights, first run, end of runs, packed) for each panel, in int64

A packed step stores weight + 8, with its second half in the high 4 bits of its first.
"""

from typing import Any, NamedTuple

import numpy as np

from halfbyte._support.jit import kernel
from halfbyte.engine.isa import InstructionSet
from halfbyte.engine.linking import helper
from halfbyte.engine.tensors import aligned
from halfbyte.engine.vectors import peek

RUN_BYTES = 12
_INT16_MOST = 32767


class Weights(NamedTuple):
    arrays: dict[str, np.ndarray]  # By the field of the step that points at each.
    excess: Any  # What the layout adds to each channel's sum.


@helper
def find_panel(step: Any, index: int) -> tuple[int, int, int, int]:
    """Return a row of `panels`, with addresses in place of its offsets."""
    entry = step.panels + 32 * index
    first = step.runs + RUN_BYTES * peek(entry + 8, np.int64)
    last = step.runs + RUN_BYTES * peek(entry + 16, np.int64)
    return step.weights + peek(entry, np.int64), first, last, peek(entry + 24, np.int64)


def as_panels(
    isa: InstructionSet, words: np.ndarray, places: np.ndarray, top: int, packs: bool
) -> Weights:
    """`words` is [panels, steps, block], four codes in each, and `places` each step's input, whose
    codes go up to `top`. With `packs`, the panels that fit 4 bits are packed."""
    steps = np.ascontiguousarray(words).view(np.int8)
    limit = _INT16_MOST // max(top, 1)
    if isa.pair_sums and 2 * max(-int(steps.min()), int(steps.max())) > limit:
        # The sum of one pair saturates. Where it might, a second step takes half of each weight.
        first, second = steps[..., ::2].astype(np.int16), steps[..., 1::2]
        over = (np.abs(first + second) > limit).any(2)
        halves = (steps[:, over.any(0)] >> 1) * over[:, over.any(0), None]
        steps = np.concatenate([steps, halves], 1)
        steps[:, np.flatnonzero(over.any(0))] -= halves
        places = np.concatenate([places, places[over.any(0)]])
    data = aligned(2 * steps.size)  # Pages that stay unwritten take no memory.
    panels = np.zeros((len(steps), 4), np.int64)
    if packs:
        panels[:, 3] = (steps.min((1, 2)) >= -8) & (steps.max((1, 2)) <= 7)
    excess = np.zeros((len(steps), isa.block), np.int64)
    runs = np.empty((steps.shape[0] * steps.shape[1], 3), np.int32)
    given, filled = (steps, np.ascontiguousarray(places)), (data, panels, runs, excess)
    size, count = kernel(_cut_into_runs, isa.name)(isa, given, top, filled)
    return Weights({"weights": data[:size], "panels": panels, "runs": runs[:count].copy()}, excess)


def _cut_into_runs(isa: Any, given: Any, top: int, filled: Any) -> tuple[int, int]:
    """Drop each panel's all-zero steps, and join the rest into runs of adjacent inputs.

    An int16 lane's sum lies in [−top·Σw⁻, top·Σw⁺]. A run ends before that span passes 65535, and
    its data begin with the starting values that move the span into an int16.
    """
    (steps, places), (data, panels, runs, excess) = given, filled
    size = count = header = 0
    span, rise = np.zeros(2 * isa.block, np.int32), np.zeros(2 * isa.block, np.int32)
    limit = 65535 // max(top, 1) if isa.pair_sums else 2**31 - 1
    for panel in range(len(steps)):
        panels[panel, 0], panels[panel, 1], packed = size, count, panels[panel, 3]
        for index in range(steps.shape[1] + 1):
            ended, started = index == steps.shape[1], count > panels[panel, 1]
            step, (y, x) = steps[panel, index - ended], places[index - ended]
            worst = alone = np.int32(0)
            for lane in range(2 * isa.block):
                own = np.int32(abs(np.int32(step[2 * lane])) + abs(np.int32(step[2 * lane + 1])))
                worst, alone = max(worst, np.int32(span[lane] + own)), max(alone, own)
            if not (alone or ended) and (started or index < steps.shape[1] - 1):
                continue
            adjacent = runs[count - 1, 0] == y and runs[count - 1, 1] + 4 * runs[count - 1, 2] == x
            if ended or not (started and adjacent and worst <= limit):
                for lane in range(2 * isa.block if started and isa.pair_sums else 0):
                    start = _INT16_MOST - top * rise[lane]
                    data[header + 2 * lane], data[header + 2 * lane + 1] = start & 255, start >> 8
                    excess[panel, lane // 2] += start
                if ended:
                    break
                span[:], rise[:] = 0, 0
                runs[count, 0], runs[count, 1], runs[count, 2] = y, x, 0
                count, header, size = count + 1, size, size + 4 * isa.block * isa.pair_sums
            runs[count - 1, 2] += 1
            for lane in range(2 * isa.block):
                a, b = np.int32(step[2 * lane]), np.int32(step[2 * lane + 1])
                span[lane] += abs(a) + abs(b)
                rise[lane] += (abs(a) + abs(b) + a + b) // 2
            out = data[size:]
            if packed:
                for k in range(2 * isa.block):
                    out[k] = step[k] + 8 + 16 * (step[k + 2 * isa.block] + 8)
            else:
                for k in range(4 * isa.block):
                    out[k] = step[k]
            size += isa.block * (2 if packed else 4)
        panels[panel, 2] = count
    return size, count
