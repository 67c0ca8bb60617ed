"""Boxes with a score for each class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.targets import Boxes, Target
from halfbyte.tasks import boxes
from halfbyte.tasks.boxes import Coding
from halfbyte.tasks.heads import Level, find_levels
from halfbyte.tasks.task import Array, Columns, Evidence, Outputs, Task, Truth, library, objects

CONFIDENT = 0.25
# The loss counts scores from about here, and an edge that moves by this share of a sure box's size
# as much as a score of 1 that falls to 0.25.
_FAINT = 0.01
_EDGE = 0.1
_RAW_EDGE = 0.25  # Of a number's spread, where boxes cannot be decoded.
_DRAWN_PICTURES, _MOST_DRAWS = 512, 16
_ESTIMATE_ERROR = 0.15  # Of the drop: drawn labels are not real ones.
_LEAST_JUDGED = 10
_COLLAPSED_MAP = 10


class Detections(Task):
    """The metric of all detectors. Without labels, the float model's confident boxes are the truth.

    A box that moves a little loses much against those, and hardly anything against labels. So the
    drop is then estimated: both models are scored on labels that the float one makes likely.
    """

    name, metric, labelled_metric = "detect", "mAP against float", "mAP"
    units: ClassVar = {"mAP against float": "points of mAP (estimated: no labels were given)"}
    count: int | None = None

    def answers(
        self, outputs: Outputs, samples: int, voting: bool = False
    ) -> Sequence[Boxes] | None:
        """Return each sample's boxes in the input's pixels, the best first. `voting` is as for
        `boxes.suppressed`."""
        raise NotImplementedError

    def takes(self, target: Target) -> bool:
        return self.measured and isinstance(target.value, Boxes)

    def compare(
        self, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        if (found := self.answers(got, samples)) is None:
            return {}
        columns = {"found": objects(found)}
        if wanted is not None:
            theirs = found if wanted is got else self.answers(wanted, samples)
            columns["float"] = objects(theirs or ())
            if not truth:
                columns["likely"] = objects(self.answers(wanted, samples, voting=True) or ())
        return columns | ({"truth": objects([*map(self._labels, truth)])} if truth else {})

    def _labels(self, target: Target) -> Boxes:
        assert isinstance(target.value, Boxes)
        if self.count and (last := target.value.classes.max(initial=0)) >= self.count:
            raise HalfbyteError(
                f"{target.source} has class {last}, and the model has {self.count}; number them "
                "as the model does, from 0"
            )
        return target.value

    def points(self, columns: Columns) -> np.ndarray | None:
        return None if self.measured else -100 * columns["loss"]

    def merit(self, columns: Columns) -> float:
        if not self.measured:
            return super().merit(columns)
        if "truth" in columns:
            return self.score(columns)
        draws = range(min(-(-_DRAWN_PICTURES // len(columns["found"])), _MOST_DRAWS))
        truth = [boxes.likely_labels(x, draw) for draw in draws for x in columns["likely"]]
        found = [boxes.above(x, 0.01) for x in columns["found"]] * len(draws)
        return boxes.mean_average_precision(found, truth)

    def score(self, columns: Columns) -> float:
        if not self.measured:
            return self.merit(columns)
        truth = columns["truth"] if "truth" in columns else _confident(columns["float"])
        return boxes.mean_average_precision(columns["found"].tolist(), list(truth))

    def check_labels(self, columns: Columns, source: str) -> None:
        """Confident boxes should lie on labelled ones, and mostly have their class."""
        pairs: list[tuple[int, int]] = []
        count = 0
        for found, truth in zip(_confident(columns["found"], 0.5), columns["truth"], strict=True):
            # A model that is sure of boxes everywhere says nothing about the labels.
            if len(found.classes) <= 3 * len(truth.classes) > 0:
                count += len(found.classes)
                shares = boxes.overlaps(found.corners[:, None], truth.corners)
                met = shares.max(1) > 0.5
                pairs += zip(found.classes[met], truth.classes[shares.argmax(1)[met]], strict=True)
        if count >= 4 * _LEAST_JUDGED and len(pairs) < 0.1 * count and len(columns["found"]) > 8:
            raise HalfbyteError(
                f"the boxes in {source} lie nowhere near those that the model finds; check that "
                "they are for these pictures, and in their format's order"
            )
        if len(pairs) >= _LEAST_JUDGED and (example := _renumbered(pairs)):
            raise HalfbyteError(
                f"the model finds the boxes in {source} but gives them other classes, such as "
                f"{example[0]} for {example[1]}; number them as the model does, in YOLO labels"
            )

    def least_error(self, columns: Columns, drop: float) -> float:
        return _ESTIMATE_ERROR * abs(drop) if "likely" in columns else 0.0

    def has_collapsed(self, columns: Columns) -> bool | None:
        if not self.measured:
            return None
        truth = _confident(columns["float"])
        if sum(len(x.classes) for x in truth) < _LEAST_JUDGED:
            return None
        kept = boxes.mean_average_precision(columns["found"].tolist(), truth)
        return True if kept < _COLLAPSED_MAP else None


def _renumbered(pairs: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """Return a class and its label, if nearly all differ, or if several classes always do.

    COCO's ids have gaps, so the first few of them agree with the numbers from 0 to 79.
    """
    found = Counter(ours for ours, _ in pairs)
    wrong = Counter(pair for pair in pairs if pair[0] != pair[1])
    always = [count for (ours, _), count in wrong.items() if count >= max(0.9 * found[ours], 2)]
    partly = len(always) >= 4 and sum(always) >= 0.15 * len(pairs)
    return wrong.most_common(1)[0][0] if partly or wrong.total() > 0.9 * len(pairs) else None


def _confident(column: np.ndarray, score: float = CONFIDENT) -> list[Boxes]:
    return [boxes.above(x, score) for x in column]


@dataclass(frozen=True, eq=False)
class Detect(Detections):
    """The loss is the KL of each candidate's scores, plus the error of its box relative to the
    box's size, weighted by its best score. It is a mean over the `mass` of scores in a sample.

    `spreads` has those of each level's geometry. Without a `coding`, there is no metric.
    """

    local = thresholded = True
    levels: Sequence[Level]
    coding: Coding | None
    spreads: Sequence[Sequence[float]]
    size: tuple[int, ...]
    count: int = 0
    mass: float = 1.0
    measured: bool = True

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        told = seen.expects_boxes
        size = seen.pictures.shape[2:] if seen.pictures is not None else ()
        if any(seen.selected) or not (size or told) or not (levels := find_levels(seen, told)):
            return None
        outputs = [y[:4].astype(np.float32) for y in seen.outputs]
        coding = _coding(levels[0], outputs, size) if size and len(levels) == 1 else None
        spreads = [[float(x.table(outputs).std()) + 1e-6 for x in own.geometry] for own in levels]
        chances = [level.chances(outputs) for level in levels]
        mass = sum(float(x.max(2).sum(1).mean()) for x in chances)
        return cls(levels, coding, spreads, size, chances[0].shape[2], max(mass, 1), bool(coding))

    def errors(self, got: Sequence[Array], wanted: Sequence[Array]) -> list[Array]:
        arrays, parts = library(got[0]), []
        for level, spreads in zip(self.levels, self.spreads, strict=True):
            rows = _stirring(level, got) | _stirring(level, wanted)
            ours, theirs = (level.chances(x, rows).clip(0) + _FAINT for x in (got, wanted))
            parts.append(2 * (ours**0.5 - theirs**0.5))
            weights = (arrays.amax(theirs, 2)[..., None] - _FAINT).clip(0) ** 0.5 / _EDGE
            for field, spread in zip(level.geometry, spreads, strict=True):
                ours, theirs = (field.table(x)[:, rows] for x in (got, wanted))
                if self.coding and field is level.geometry[0]:
                    parts.append(weights * self.coding.relative_errors(ours, theirs))
                else:
                    share = _RAW_EDGE / spread * (4 / ours.shape[2]) ** 0.5
                    parts.append(weights * share * (ours - theirs))
        return [part / self.mass**0.5 for part in parts]

    def answers(
        self, outputs: Outputs, samples: int, voting: bool = False
    ) -> Sequence[Boxes] | None:
        if self.coding is None:
            return None
        level, found = self.levels[0], []
        for sample in ([y[k : k + 1] for y in outputs] for k in range(samples)):
            table = level.geometry[0].table(sample)[0]
            rows = np.flatnonzero(_stirring(level, sample))
            if self.coding.cells is not None and len(self.coding.cells) != len(table):
                raise HalfbyteError("these boxes need pictures of one size; give --letterbox")
            corners = np.nan_to_num(self.coding.decode(table, rows))
            scores = level.chances(sample, rows)[0].astype(np.float32)
            kept = boxes.suppressed(corners, scores, voting)
            found.append(replace(kept, corners=kept.corners.clip(0)))
        return found


def _coding(level: Level, outputs: Outputs, size: Sequence[int]) -> Coding | None:
    """Only a list of upright boxes can be decoded. One further number is a box's angle."""
    box = level.geometry[0]
    shape, widths = outputs[box.output].shape, [x.table(outputs).shape[2] for x in level.geometry]
    if not (len(shape) == 3 or shape[2:] == (1, 4)) or widths[0] != 4 or widths[1:] == [1]:
        return None
    return Coding.of(box.table(outputs), size, len(level.scores) > 1 or box.stop == 4)


def _stirring(level: Level, outputs: Sequence[Array]) -> Array:
    """Say of each candidate whether it may have a score that counts, in any of the samples."""
    first = level.scores[0].chances(outputs)
    return library(first).amax(first, (0, 2)) > boxes.LEAST_SCORE
