"""Lay out a layer's codes for the multiplier, and prove that no sum can overflow."""

from dataclasses import dataclass

import numpy as np

from halfbyte._support.jit import kernel
from halfbyte.engine.target import BLOCK, RUN_HEADER, TARGET

_INT16_MOST = 32767
_PAIR_SUMS = TARGET.pair_sums
_WINOGRAD_TOP = 63
# Aᵀ of F(2×2, 3×3), with the halves of the usual G moved into it and the result times 4.
_FOLD = np.array([[2, 1, 1, 0], [0, 1, -1, -2]])


@dataclass(frozen=True)
class Weights:
    """A row of `panels` is a byte offset into `data`, a range of `runs`, and 1 if packed."""

    data: np.ndarray
    panels: np.ndarray
    runs: np.ndarray
    corrections: np.ndarray | None = None
    excess: np.ndarray | int = 0  # What the layout adds to each channel's sum.

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that a step points at, by field."""
        found = {"weights": self.data, "panels": self.panels, "runs": self.runs}
        return found if self.corrections is None else found | {"corrections": self.corrections}


def aligned(size: int) -> np.ndarray:
    """Return `size` zero bytes that start on a cache line."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def whole_blocks(channels: int) -> int:
    return -(-channels // BLOCK) * BLOCK


def by_block(values: np.ndarray, dtype: type) -> np.ndarray:
    """Pad the first axis with zeros to whole blocks."""
    padded: np.ndarray = np.zeros((whole_blocks(len(values)), *values.shape[1:]), dtype)
    padded[: len(values)] = values
    return padded


def depthwise(codes: np.ndarray, dilations: tuple[int, int], pixel: int, top: int) -> Weights:
    """Each block's taps form runs whose sums span at most 65535, so that they add up in uint16.

    A run's data are its starting values and then its taps. `runs` has a row for every tap: kernel
    row, byte offset, and how many taps its run has left.
    """
    taps = by_block(codes.reshape(len(codes), -1), np.int16)
    y, x = np.indices(codes.shape[2:]).reshape(2, -1)
    vectors: list[np.ndarray] = []
    left: list[int] = []
    panels = []
    for block in taps.reshape(-1, BLOCK, len(y)):
        panels.append([2 * BLOCK * len(vectors), len(left), len(left) + len(y), 0])
        while block.size:
            length = int((top * np.abs(block).cumsum(1, np.int64).max(0) <= 65535).sum())
            run, block = block[:, :length], block[:, length:]
            vectors += [-top * run.clip(max=0).sum(1, np.int64), *run.T]
            left += range(length, 0, -1)
    data = aligned(2 * BLOCK * len(vectors))
    data.view(np.uint16)[:] = np.ravel(vectors).astype(np.uint16)
    places = np.tile([y * dilations[0], x * dilations[1] * pixel], len(panels))
    runs = np.stack([*places, left], 1).astype(np.int32)
    excess = -top * taps.clip(max=0).sum(1, np.int64)[: len(codes)]
    return Weights(data, np.array(panels, np.int64), runs, excess=excess)


def direct(
    codes: np.ndarray, groups: int, dilations: tuple[int, int], pixel: int, top: int, packs: bool
) -> Weights:
    """Lay out [outputs, inputs, height, width] for an input of `pixel` bytes a position, with codes
    up to `top`. With `packs`, panels that fit 4 bits are stored in 4."""
    outputs, inputs, height, width = codes.shape
    words = -(-inputs * groups // 4)
    dense = np.zeros((whole_blocks(outputs), height, width, 4 * words), np.int8)
    for group, own in enumerate(np.split(codes, groups)):
        rows = slice(group * len(own), (group + 1) * len(own))
        dense[rows, ..., group * inputs : (group + 1) * inputs] = own.transpose(0, 2, 3, 1)
    y, x, word = np.indices((height, width, words)).reshape(3, -1)
    places = np.stack([y * dilations[0], x * dilations[1] * pixel + 4 * word], 1)
    steps = dense.view(np.int32).reshape(-1, BLOCK, len(places)).transpose(0, 2, 1)
    data, panels, runs, excess = _panels(steps, places, top, packs)
    return Weights(data, panels, runs, excess=excess.ravel()[:outputs])


def winograd(codes: np.ndarray, top: int) -> Weights | None:
    """Lay out U = G·g·Gᵀ with G = [1 0 0; 1 1 1; 1 −1 1; 0 0 1], if all of it fits the types."""
    outputs, inputs = codes.shape[:2]
    if top > _WINOGRAD_TOP or 4 * 9 * 128 * top * inputs >= 2**31:
        return None
    u = np.zeros((3, 3, whole_blocks(outputs), -(-inputs // 4) * 4), np.int16)
    u[..., :outputs, :inputs] = codes.transpose(2, 3, 0, 1)
    for _ in range(2):
        u = np.stack([u[0], u[0] + u[1] + u[2], u[0] - u[1] + u[2], u[2]], 1)
    if u.min() < -128 or u.max() > 127:
        return None
    words = u.astype(np.int8, order="C").view(np.int32).reshape(16, -1, BLOCK, u.shape[3] // 4)
    steps = words.transpose(1, 0, 3, 2).reshape(-1, words.shape[3], BLOCK)
    places = np.arange(words.shape[3])[:, None] * [0, 4]
    data, panels, runs, excess = _panels(steps, places, 4 * top, False)
    offsets = np.full((4, 4, 1), 2 * top)
    offsets[1, 1] = 0
    added = offsets * u.sum(3, dtype=np.int32)
    added += excess.reshape(-1, 16, BLOCK).transpose(1, 0, 2).reshape(added.shape)
    shifts = np.einsum("ai,ijo,bj->abo", _FOLD, added, _FOLD)
    # The kernel writes a tile's outputs from the last to the first.
    corrections = shifts.reshape(4, -1, BLOCK)[::-1].transpose(1, 0, 2).astype(np.int32, order="C")
    return Weights(data, panels, runs, corrections)


def _panels(
    words: np.ndarray, places: np.ndarray, top: int, packs: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """`words` is [panels, steps, BLOCK], four codes in each, and `places` each step's input.

    The last result is what the starting values of partial sums add to each panel's channels.
    """
    steps = np.ascontiguousarray(words).view(np.int8)
    limit = _INT16_MOST // max(top, 1)
    if TARGET.pair_sums and 2 * max(-int(steps.min()), int(steps.max())) > limit:
        # The sum of one pair saturates. Where it might, a second step takes half of each weight.
        first, second = steps[..., ::2].astype(np.int16), steps[..., 1::2]
        over = (np.abs(first + second) > limit).any(2)
        halves = (steps[:, over.any(0)] >> 1) * over[:, over.any(0), None]
        steps = np.concatenate([steps, halves], 1)
        steps[:, np.flatnonzero(over.any(0))] -= halves
        places = np.concatenate([places, places[over.any(0)]])
    data = aligned(2 * steps.size)  # Pages that stay unwritten take no memory.
    panels, excess = np.zeros((len(steps), 4), np.int64), np.zeros((len(steps), BLOCK), np.int64)
    runs = np.empty((steps.shape[0] * steps.shape[1], 3), np.int32)
    size, count = _lay_out(
        steps, np.ascontiguousarray(places), top, packs, data, panels, runs, excess
    )
    return data[:size], panels, runs[:count].copy(), excess


@kernel
def _lay_out(
    steps: np.ndarray,
    places: np.ndarray,
    top: int,
    packs: bool,
    data: np.ndarray,
    panels: np.ndarray,
    runs: np.ndarray,
    excess: np.ndarray,
) -> tuple[int, int]:
    """Drop each panel's all-zero steps, and join the rest into runs of adjacent inputs.

    An int16 lane's sum lies in [−top·Σw⁻, top·Σw⁺]. A run ends before that span passes 65535, and
    its data begin with the starting values that move the span into an int16.
    """
    size = count = header = 0
    span, rise = np.zeros(2 * BLOCK, np.int32), np.zeros(2 * BLOCK, np.int32)
    limit = 65535 // max(top, 1) if _PAIR_SUMS else 2**31 - 1
    for panel in range(len(steps)):
        packed = packs and steps[panel].min() >= -8 and steps[panel].max() <= 7
        panels[panel, 0], panels[panel, 1], panels[panel, 3] = size, count, packed
        for index in range(steps.shape[1] + 1):
            ended, started = index == steps.shape[1], count > panels[panel, 1]
            step, (y, x) = steps[panel, index - ended], places[index - ended]
            worst = alone = np.int32(0)
            for lane in range(2 * BLOCK):
                own = np.int32(abs(np.int32(step[2 * lane])) + abs(np.int32(step[2 * lane + 1])))
                worst, alone = max(worst, np.int32(span[lane] + own)), max(alone, own)
            if not (alone or ended) and (started or index < steps.shape[1] - 1):
                continue
            adjacent = runs[count - 1, 0] == y and runs[count - 1, 1] + 4 * runs[count - 1, 2] == x
            if ended or not (started and adjacent and worst <= limit):
                for lane in range(2 * BLOCK if started and _PAIR_SUMS else 0):
                    start = _INT16_MOST - top * rise[lane]
                    data[header + 2 * lane], data[header + 2 * lane + 1] = start & 255, start >> 8
                    excess[panel, lane // 2] += start
                if ended:
                    break
                span[:], rise[:] = 0, 0
                runs[count, 0], runs[count, 1], runs[count, 2] = y, x, 0
                count, header, size = count + 1, size, size + RUN_HEADER
            runs[count - 1, 2] += 1
            for lane in range(2 * BLOCK):
                a, b = np.int32(step[2 * lane]), np.int32(step[2 * lane + 1])
                span[lane] += abs(a) + abs(b)
                rise[lane] += (abs(a) + abs(b) + a + b) // 2
            out = data[size:]
            if packed:
                for k in range(2 * BLOCK):
                    out[k] = step[k] + 8 + 16 * (step[k + 2 * BLOCK] + 8)
            else:
                for k in range(4 * BLOCK):
                    out[k] = step[k]
            size += BLOCK * (2 if packed else 4)
        panels[panel, 2] = count
    return size, count
