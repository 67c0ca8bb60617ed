"""From a detector's four numbers to boxes, and from boxes to COCO's mean average precision."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfbyte.data.targets import Boxes
from halfbyte.tasks.task import Array, library

LEAST_SCORE = 0.001
MOST_BOXES = 100
_MOST_CANDIDATES = 3000
_SUPPRESSED = 0.65
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16))
# An edge of a labelled box lies about this share of the box's size from that of a detection with a
# score of 1, and of 0.
_EDGE_ERRORS = 0.03, 0.1


@dataclass(frozen=True, eq=False)
class Coding:
    """How four numbers give a box: as `corners`, or else as a centre and a size, in `units` of x
    and y. With `cells`, rows of column, row and stride, they are YOLOX's offsets and log-sizes."""

    corners: bool = False
    units: tuple[int, int] = (1, 1)
    y_first: bool = False
    cells: np.ndarray | None = None

    @classmethod
    def of(cls, table: np.ndarray, size: Sequence[int], objectness: bool) -> Coding | None:
        """Return the coding of [samples, candidates, 4], unless it needs anchors of its own."""
        height, width = size
        middle, spread = np.median(table[..., :2]), table[..., :2].std()
        in_pixels = middle > min(3, min(size) / 8)
        inside = (np.abs(table - 0.5) < 0.8).mean() > 0.98
        fractions = inside and abs(middle - 0.5) < 0.2 and spread > 0.15
        corners = (table[..., 2:] >= table[..., :2]).mean() > 0.98
        placed = in_pixels or (fractions and corners)
        cells = _cells(size, table.shape[1]) if objectness and not placed else None
        if cells is not None:
            # Offsets may also lie in 0..1, but fractions follow their cells across the picture.
            places = (cells[:, :2] + 0.5) * cells[:, 2:] / (width, height)
            if not fractions or np.abs(table[..., :2] - places).mean() > 0.2:
                return cls(cells=cells)
        if not (in_pixels or fractions):
            return None
        # Candidates go row by row, so y changes less from one to the next than x does.
        across, down = np.abs(np.diff(table[..., :2].mean(0), axis=0)).mean(0)
        units = (1, 1) if in_pixels else (width, height)
        return cls(bool(corners), units, bool(corners and down > 3 * across))

    def decode(self, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the corners, in the input's pixels, of these rows of [candidates, 4]."""
        first, second = table[rows, :2].astype(np.float64), table[rows, 2:].astype(np.float64)
        if self.cells is not None:
            places, strides = self.cells[rows, :2], self.cells[rows, 2:]
            first, second = (first + places) * strides, np.exp(second.clip(max=20)) * strides
        ends = (first, second) if self.corners else (first - second / 2, first + second / 2)
        return np.hstack([x[:, :: -1 if self.y_first else 1] * self.units for x in ends])

    def relative_errors(self, got: Array, wanted: Array) -> Array:
        """Return the changes of [..., 4] as shares of each box's size."""
        arrays, change = library(got), got - wanted
        if self.cells is not None:
            sizes = arrays.exp(wanted[..., 2:].clip(-1, 20))
            return arrays.concatenate([change[..., :2] / sizes, change[..., 2:] / 2], -1)
        sizes = wanted[..., 2:] - wanted[..., :2] if self.corners else wanted[..., 2:]
        sizes = abs(sizes) + 1 / max(self.units)
        # A change of size moves each edge by half.
        return change / arrays.concatenate([sizes, sizes * (1 if self.corners else 2)], -1)


def _cells(size: Sequence[int], count: int) -> np.ndarray | None:
    """Return the column, row and stride of each cell of a usual pyramid that has so many."""
    for strides in _PYRAMIDS:
        shapes = {stride: tuple(-(-side // stride) for side in size) for stride in strides}
        if sum(rows * columns for rows, columns in shapes.values()) == count:
            cells = [(x, y, own) for own, shape in shapes.items() for y, x in np.ndindex(shape)]
            return np.array(cells, np.float32)
    return None


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of corners that broadcast against each other."""
    ends = np.minimum(first[..., 2:], second[..., 2:]), np.maximum(first[..., :2], second[..., :2])
    shared, ours, theirs = (
        sides[..., 0] * sides[..., 1]
        for sides in (
            (ends[0] - ends[1]).clip(0),
            first[..., 2:] - first[..., :2],
            second[..., 2:] - second[..., :2],
        )
    )
    return shared / (ours + theirs - shared + 1e-12)


def suppressed(corners: np.ndarray, scores: np.ndarray, voting: bool = False) -> Boxes:
    """Return the best boxes that overlap no better one of their class, from [boxes, classes].

    With `voting`, each is the mean by score of those that it stands for.
    """
    rows, classes = np.nonzero(scores > LEAST_SCORE)
    order = np.argsort(-scores[rows, classes], kind="stable")[:_MOST_CANDIDATES]
    corners, scores, classes = corners[rows[order]], scores[rows, classes][order], classes[order]
    alive, kept = np.ones(len(order), bool), list[int]()
    while len(kept) < MOST_BOXES and alive.any():
        kept.append(best := int(alive.argmax()))
        rivals = np.flatnonzero(alive & (classes == classes[best]))
        group = rivals[(overlaps(corners[rivals], corners[best]) > _SUPPRESSED) | (rivals == best)]
        alive[group] = False
        if voting:
            corners[best] = scores[group] @ corners[group] / scores[group].sum()
    return Boxes(corners[kept], classes[kept], scores[kept])


def above(boxes: Boxes, score: float) -> Boxes:
    assert boxes.scores is not None
    kept = boxes.scores >= score
    return Boxes(boxes.corners[kept], boxes.classes[kept], boxes.scores[kept])


def likely_labels(found: Boxes, draw: int) -> Boxes:
    """Draw labels such as a picture with these detections may have. Each is real with the chance
    that its score gives, and its edges are then a little off."""
    assert found.scores is not None
    rng = np.random.default_rng([draw, zlib.crc32(found.corners.tobytes())])
    real = rng.random(len(found.scores)) < found.scores
    corners, errors = found.corners[real], np.interp(1 - found.scores[real], (0, 1), _EDGE_ERRORS)
    sizes = np.tile(corners[:, 2:] - corners[:, :2], 2)
    moves = rng.standard_normal(corners.shape) * errors[:, None] * sizes
    return Boxes(corners + moves, found.classes[real])


def mean_average_precision(found: Sequence[Boxes], truth: Sequence[Boxes]) -> float:
    """Return COCO's mAP over IoUs of 0.5 to 0.95, in percent. With nothing to find, it is 100."""
    from faster_coco_eval import COCO, COCOeval_faster

    classes = np.unique(np.concatenate([x.classes for x in truth]))
    if not len(classes):
        return 100.0

    def collection(pictures: Sequence[Boxes]) -> COCO:
        entries: list[dict[str, object]] = []
        for image, x in enumerate(pictures):
            boxes = np.hstack([x.corners[:, :2], x.corners[:, 2:] - x.corners[:, :2]])
            others = (np.zeros(len(boxes)) if y is None else y for y in (x.scores, x.crowd))
            rows = zip(*(y.tolist() for y in (boxes, x.classes, *others)), strict=True)
            entries += (
                {"id": number, "image_id": image, "category_id": label, "bbox": box, "area": 1.0}
                | {"score": score, "iscrowd": int(crowd)}
                for number, (box, label, score, crowd) in enumerate(rows, len(entries) + 1)
            )
        names = {"images": range(len(pictures)), "categories": classes.tolist()}
        lists = {key: [{"id": number} for number in numbers] for key, numbers in names.items()}
        return COCO(lists | {"annotations": entries})

    judge = COCOeval_faster(collection(truth), collection(found), "bbox")
    for name in ("areaRng", "areaRngLbl"):  # Only boxes of all sizes together.
        del getattr(judge.params, name)[1:]
    judge.params.maxDets = [MOST_BOXES]
    judge.evaluate()
    judge.accumulate()
    precisions = np.asarray(judge.eval["precision"])
    return 100 * float(precisions[precisions >= 0].mean()) if (precisions >= 0).any() else 100.0
