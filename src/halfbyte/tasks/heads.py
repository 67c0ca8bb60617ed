"""Find the scores and the boxes in a detector's outputs.

Any head is taken apart into levels, each a table of [samples, candidates, attributes]:

    YOLOv5, YOLOX   x y w h | objectness | classes
    YOLOv8, 11      x y w h | classes | any mask weights or keypoints
    separate        one output for each of these parts
    raw             any of them before its sigmoids, with an output or a few for each stride
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfbyte.tasks.task import Array, Evidence, sigmoid

_LEAST_CANDIDATES = 16
_SPARSE = 0.1  # Most of a picture is background, so a score's mean is below this.
_SPARSE_LOGIT = -2.5
_UNTRAINED = 2
_ANCHORS = 3
_COCO_WIDTH = _ANCHORS * (5 + 80)
_EDGE_BINS = (32, 64, 68)  # A distribution for each of a box's edges, as in NanoDet and YOLOv8.


@dataclass(frozen=True)
class Field:
    """Attributes `start` to `stop` of one output, which has them along `axis`, once for each of
    `anchors`."""

    output: int
    axis: int
    anchors: int = 1
    start: int = 0
    stop: int | None = None
    logits: bool = False

    def table(self, outputs: Sequence[Array]) -> Array:
        """Return [samples, candidates, attributes]."""
        y = outputs[self.output]
        width = y.shape[self.axis] // self.anchors
        if self.axis == 1:
            y = y.reshape(len(y), self.anchors, width, -1).swapaxes(2, 3)
        return y.reshape(len(y), -1, width)[..., self.start : self.stop]

    def chances(self, outputs: Sequence[Array], rows: Array = slice(None)) -> Array:
        values = self.table(outputs)[:, rows]
        return sigmoid(values) if self.logits else values

    def part(self, start: int, stop: int | None, logits: bool = False) -> Field:
        return replace(self, start=start, stop=stop, logits=logits)


@dataclass(frozen=True)
class Level:
    """A candidate's scores are the product of its `scores` fields. `geometry` has its box first."""

    scores: tuple[Field, ...]
    geometry: tuple[Field, ...]

    def chances(self, outputs: Sequence[Array], rows: Array = slice(None)) -> Array:
        first, *others = (field.chances(outputs, rows) for field in self.scores)
        return first * others[0] if others else first


def find_levels(seen: Evidence, told: bool) -> list[Level] | None:
    """Return the levels, if every output is part of one. If `told`, it surely is a detector."""
    by_count: dict[int, list[Field]] = defaultdict(list)
    for index, y in enumerate(seen.outputs):
        if y.dtype.kind != "f" or len(y) != seen.samples or (axis := _axis(y, seen)) is None:
            return None
        by_count[y[0].size // y.shape[axis]].append(Field(index, axis))
    if max(by_count) < _LEAST_CANDIDATES:
        return None
    outputs = [y[:4].astype(np.float32) for y in seen.outputs]
    pyramid = len(by_count) > 1
    if pyramid and len({y.ndim for y in outputs}) > 1:
        return None
    told = told or (pyramid and seen.pictures is not None and all(map(_is_anchored, outputs)))
    levels = [
        _separate(fields, outputs, told)
        if len(fields) > 1
        else _joined(fields[0], outputs, told, pyramid)
        for fields in by_count.values()
    ]
    return None if None in levels else list(filter(None, levels))


def _is_anchored(y: np.ndarray) -> bool:
    """Say whether the shape alone shows a YOLO head."""
    return y.shape[1] == _ANCHORS if y.ndim == 5 else y.ndim == 4 and _COCO_WIDTH in y.shape[1::2]


def _is_grid(sides: Sequence[int], seen: Evidence) -> bool:
    """Say whether rows and columns are in the input's proportions."""
    if seen.pictures is None:
        return False
    height, width = seen.pictures.shape[2:]
    return sides[0] <= height and abs(sides[0] * width / height - sides[1]) <= 1


def _axis(y: np.ndarray, seen: Evidence) -> int | None:
    """Return the axis of the attributes."""
    if y.ndim == 3 and y.size:
        if len(seen.outputs) == 1 and _is_grid(y.shape[1:], seen):
            return None  # One map.
        first = 1 if y.shape[1] < y.shape[2] else -1
        # At a coarse stride there may be fewer candidates than classes.
        others = [x.shape[1:] for x in seen.outputs if x.ndim == 3 and x.shape != y.shape]
        return -1 if any(4 in (x[1], y.shape[2]) and x[0] == y.shape[1] for x in others) else first
    if y.ndim == 5 or (y.ndim == 4 and y.shape[2:] == (1, 4)):
        return -1
    if y.ndim != 4 or seen.pictures is None or not y.size:
        return None
    for axis, sides in ((1, y.shape[2:]), (-1, y.shape[1:3])):
        if _is_grid(sides, seen) and sides[0] <= seen.pictures.shape[2] / 2:
            return axis
    return None


def _kinds(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Say for each attribute whether it lies in 0..1, and whether it is a sparse score or logit."""
    within = (table.min((0, 1)) >= 0) & (table.max((0, 1)) <= 1)
    means = table.mean((0, 1))
    return within, np.where(within, means < _SPARSE, means < _SPARSE_LOGIT)


def _run(flags: np.ndarray) -> int:
    """Return how many of the first flags are set."""
    return int(np.append(flags, False).argmin())


def _joined(field: Field, outputs: Sequence[np.ndarray], told: bool, pyramid: bool) -> Level | None:
    """Take apart an output that holds all the attributes."""
    table = field.table(outputs)
    (within, sparse), width = _kinds(table), table.shape[2]
    listed = outputs[field.output].ndim == 3
    if width < 5:
        return None
    boxed = not sparse[:2].any() and (told or sparse[4] or not within[:4].all())
    if listed and boxed and (count := _run(within[4:])):
        rest = (field.part(4 + count, None),) if 4 + count < width else ()
        scores: tuple[Field, ...] = (field.part(4, 4 + count),)
        if count > 1 and (table[..., 4] == 1).all():  # YOLOv6 fills the objectness with ones.
            scores = (field.part(5, 4 + count),)
        elif count > 1 and _has_objectness(table[..., 4 : 4 + count], field.axis == -1):
            scores = field.part(4, 5), field.part(5, 4 + count)
        return Level(scores, (field.part(0, 4), *rest))
    if told and not within.all() and np.abs(table).max() < _UNTRAINED:
        within = sparse = np.zeros(width, bool)  # Such logits lie in 0..1 only by chance.
    each = width // _ANCHORS
    if outputs[field.output].ndim == 4 and width % _ANCHORS == 0 and each >= 5:
        repeats = sparse[4::each].all() and not sparse[each : each + 4].any()
        if repeats or (told and not sparse.any()):
            return _with_objectness(replace(field, anchors=_ANCHORS), 4, 0, within[:each])
    # In a head, all the scores have been through a sigmoid or none has. Features are mixed.
    alike = [(within[5:] == within[k]).all() for k in (0, 4)]
    if (sparse[4] and not sparse[:4].any() and (told or alike[1])) or (told and not sparse.any()):
        return _with_objectness(field, 4, 0, within)
    stands_out = sparse[0] or (within[0] and not within[1:5].any() and width > 5)
    if stands_out and not sparse[1:5].any() and (told or alike[0]):
        return _with_objectness(field, 0, 1, within)
    for count, first in ((_run(sparse[::-1]), False), (_run(sparse), True)):
        binned = listed and width - count in _EDGE_BINS
        if count and width - count >= 4 and (pyramid or told or binned):
            start = 0 if first else width - count
            box = field.part(count, None) if first else field.part(0, start)
            return Level((field.part(start, start + count, not within[start]),), (box,))
    return None


def _with_objectness(field: Field, objectness: int, box: int, within: np.ndarray) -> Level:
    scores = [field.part(objectness, objectness + 1, not within[objectness])]
    if len(within) > 5:
        scores.append(field.part(5, None, not within[5:].all()))
    return Level(tuple(scores), (field.part(box, box + 4),))


def _has_objectness(scores: np.ndarray, usually: bool) -> bool:
    """Classes beside an objectness are trained on objects alone, so they speak up everywhere."""
    first, best = np.median(scores[..., 0]), np.median(scores[..., 1:].max(-1))
    return bool(best > 0.005) if usually else bool(best > max(0.02, 5 * first) and first < 0.01)


def _separate(fields: list[Field], outputs: Sequence[np.ndarray], told: bool) -> Level | None:
    """Sort outputs that have the same candidates into scores and geometry."""
    tables = {field: field.table(outputs) for field in fields}
    listed = all(outputs[field.output].ndim == 3 for field in fields)
    scores, box = [], [field for field in fields if tables[field].shape[2] == 4]
    box.sort(key=lambda field: -float(tables[field].mean()))  # Four classes have lower values.
    for field in (field for field in fields if field not in box[:1]):
        within, sparse = _kinds(table := tables[field])
        if within.all() and table.shape[2] > 1 and np.allclose(table.sum(2), 1, atol=1e-2):
            first = table.mean((0, 1)).argmax() == 0  # The background.
            scores.append(field.part(1, None) if first else field.part(0, -1))
        elif within.all() or sparse.mean() > 0.5:
            scores.append(field.part(0, None, not within.all()))
    geometry = [
        x for x in fields if x not in box[:1] and x.output not in (y.output for y in scores)
    ]
    if told and not scores and geometry:
        scores.append(geometry.pop(0).part(0, None, True))
    scores.sort(key=lambda field: (field.table(outputs).shape[2], field.chances(outputs).mean()))
    level = Level(tuple(scores), (*box[:1], *geometry))
    if not 0 < len(scores) <= 2 or sum(tables[x].shape[2] for x in level.geometry) < 4:
        return None
    if len(scores) == 2 and scores[0].table(outputs).shape[2] > 1:
        return None
    return level if told or (listed and box) or level.chances(outputs).mean() < _SPARSE else None
