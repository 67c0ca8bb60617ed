"""A detector that makes its own choice of boxes, with NMS or TopK in its graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from halfbyte.data.targets import Boxes
from halfbyte.tasks.boxes import MOST_BOXES
from halfbyte.tasks.detect import Detections
from halfbyte.tasks.task import Evidence, Outputs


@dataclass(frozen=True)
class DetectList(Detections):
    """The outputs at `parts`, side by side, are a table with a row for each box. It has four
    corners from column `box`, a `chance`, and perhaps a class in `label`.

    Rows cannot be paired with the float model's, so the fit serves the layers before the choice.
    """

    parts: Sequence[int]
    box: int
    chance: int
    label: int | None
    units_of_box: tuple[int, ...]

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        wide = [y for y in seen.outputs if y.ndim > 1 and y.shape[-1] in (4, 5, 6, 7)]
        if not (any(seen.selected) and wide and wide[0].size and seen.pictures is not None):
            return None
        shape = wide[0].shape[:-1]
        parts = [k for k, y in enumerate(seen.outputs) if shape in (y.shape, y.shape[:-1])]
        table = _table([seen.outputs[k] for k in parts], shape).reshape(np.prod(shape), -1)
        whole, columns = (table == table.round()).all(0), range(table.shape[1])
        rising = [(table[:, k + 2] >= table[:, k]).mean() > 0.98 for k in columns[:-2]]
        starts = columns[
            int(len(columns) == 7 and whole[0]) : -3
        ]  # It may begin with a row number.
        box = next(
            (k for k in starts if all(rising[k : k + 2]) and not whole[k : k + 4].all()), None
        )
        others = [k for k in columns if box is not None and not box <= k < box + 4]
        chances = [
            k for k in others if not whole[k] and 0 <= min(table[:, k]) <= max(table[:, k]) <= 1
        ]
        if box is None or not chances:
            return None
        label = max((k for k in others if whole[k] and k), default=None)
        fractions = np.abs(table[:, box : box + 4]).max() < 2
        units = seen.pictures.shape[:1:-1] if fractions else (1, 1)
        return cls(parts, box, chances[0], label, units * 2)

    def answers(self, outputs: Outputs, samples: int, voting: bool = False) -> Sequence[Boxes]:
        parts = [outputs[k] for k in self.parts]
        table = _table(parts, max(parts, key=np.ndim).shape[:-1])
        found = []
        for rows in np.split(table.reshape(-1, table.shape[-1]), samples):
            rows = rows[np.argsort(-rows[:, self.chance], kind="stable")[:MOST_BOXES]]
            rows = rows[rows[:, self.chance] > 0]  # Lists of a fixed length are padded.
            classes = 0 * rows[:, 0] if self.label is None else rows[:, self.label]
            corners = rows[:, self.box : self.box + 4] * self.units_of_box
            found.append(Boxes(corners, classes.astype(np.int64), rows[:, self.chance]))
        return found


def _table(parts: Outputs, shape: tuple[int, ...]) -> np.ndarray:
    return np.concatenate([y[..., None] if y.shape == shape else y for y in parts], -1, dtype=float)
