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

    Empty lists show no layout, and are taken to be corners in pixels, the score and the class.
    Rows cannot be paired with the float model's, so the fit serves the layers before the choice.
    """

    parts: Sequence[int]
    box: int
    chance: int
    label: int | None
    units_of_box: tuple[int, ...]

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        wide = [y for y in seen.outputs if y.ndim > 1 and y.shape[-1] >= 4]
        if not (any(seen.selected) and wide and seen.pictures is not None):
            return None
        shape = min(wide, key=lambda y: y.shape[-1]).shape[:-1]
        parts = [k for k, y in enumerate(seen.outputs) if shape in (y.shape, y.shape[:-1])]
        own = [seen.outputs[k] for k in parts]
        if any(y.dtype.kind != "f" and y.shape not in (shape, (*shape, 1)) for y in own):
            return None  # The best few classes.
        table = _table(own, shape)
        rows = table.reshape(-1, table.shape[-1])
        rows = rows[(rows > 0).any(1), : 7 if rows.shape[1] == 7 else 6]
        if not len(rows):
            usual = seen.expects_boxes and own[0].shape[-1] >= 4 and rows.shape[1] in (5, 6)
            return cls(parts, 0, 4, 5 if rows.shape[1] > 5 else None, (1,) * 4) if usual else None
        if (columns := _columns(rows)) is None:
            return None
        fractions = np.abs(rows[:, columns[0] :][:, :4]).max() < 2
        return cls(parts, *columns, (seen.pictures.shape[:1:-1] if fractions else (1, 1)) * 2)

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


def _columns(rows: np.ndarray) -> tuple[int, int, int | None] | None:
    """Return the columns at which the box starts, of the score, and of any class."""
    whole = np.all(rows == rows.round(), axis=0)
    within = (rows.min(0) >= 0) & (rows.max(0) <= 1)
    rising = (rows[:, 2:] >= rows[:, :-2]).mean(0) > 0.98
    columns = range(int(len(whole) == 7 and whole[0]), len(whole))  # Seven begin with the sample.
    for box in sorted(columns[:-3], key=lambda k: whole[k : k + 4].sum()):
        others = [k for k in columns if not box <= k < box + 4]
        chances = [k for k in others if within[k] and not whole[k]]
        if rising[box : box + 2].all() and chances:
            return box, chances[0], max((k for k in others if whole[k]), default=None)
    return None


def _table(parts: Outputs, shape: tuple[int, ...]) -> np.ndarray:
    return np.concatenate([y[..., None] if y.shape == shape else y for y in parts], -1, dtype=float)
