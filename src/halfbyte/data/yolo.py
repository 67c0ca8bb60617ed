"""YOLO's labels: a text file for each picture, with a row for each object."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.frames import Frame
from halfbyte.data.layouts import Layout, by_folder, spread
from halfbyte.data.samples import Annotation
from halfbyte.data.targets import Boxes, Target

_NOT_LABELS = ("classes.txt", "labels.txt")
_SLACK = 0.01  # Tools round, so a fraction may be just outside 0..1.
_PROBED_FILES = 64
_FORM = "write 'CLASS X_CENTRE Y_CENTRE WIDTH HEIGHT'"


def find_label_files(pictures: Sequence[Path], layout: Layout) -> dict[Path, Path]:
    """Return the label file of each picture that has one, in `labels/` or else beside it."""
    apart, beside = {}, {}
    for folder, group in by_folder(pictures).items():
        mirrors = [mirror for _, mirror in layout.mirrors(folder, ["labels"])]
        for picture in group:
            name = f"{picture.stem}.txt"
            if mirrors and (file := layout.find(mirrors[0], name)):
                apart[picture] = file
            elif name.lower() not in _NOT_LABELS and (file := layout.find(folder, name)):
                beside[picture] = file
    # Text beside a picture may also be its caption.
    return apart | beside if any(map(_begins_with_numbers, beside.values())) else apart


class LabelSet:
    """The label `files` of pictures. A picture with none has no objects."""

    def __init__(self, files: dict[Path, Path]) -> None:
        self._files = files

    def annotations(self, pictures: Sequence[Path], layout: Layout) -> list[Annotation]:
        for folder, group in by_folder(pictures).items():
            mirrored = any(x.is_dir() for _, x in layout.mirrors(folder, ["labels"]))
            if not (mirrored or any(picture in self._files for picture in group)):
                raise HalfbyteError(
                    f"the pictures in {folder} have no labels, while others do; leave them out, "
                    f"or add an empty {group[0].stem}.txt if they show no objects"
                )
        return [partial(self._target, picture) for picture in pictures]

    @cached_property
    def _holds_poses(self) -> bool:
        """A box with keypoints looks like a polygon, so that only many rows tell them apart."""
        rows: list[np.ndarray] = []
        for path in spread(list(self._files.values()), _PROBED_FILES):
            with suppress(HalfbyteError):  # It is refused if it is used.
                rows += _rows(path).values()
        if len(set(map(len, rows))) != 1:
            return False
        return sum(_frames_its_points(row[1:]) for row in rows) > 0.8 * len(rows)

    def _target(self, picture: Path, frame: Frame) -> Target:
        path, objects = self._files.get(picture), []
        for place, row in (_rows(path) if path else {}).items():
            posed = len(row) > 5 and (_has_visibilities(row[1:]) or self._holds_poses)
            objects.append([row[0], *_corners(row[1:5] if posed else row[1:], place)])
        table = np.array(objects).reshape(-1, 5)
        boxes = Boxes(table[:, 1:] * (frame.picture_size * 2), table[:, 0].astype(np.int64))
        return Target(frame.boxes_to_input(boxes), str(path or picture))


def _begins_with_numbers(path: Path) -> bool:
    with suppress(OSError):
        text = path.read_text("utf-8-sig", "replace")
        return bool(re.search(r"^\s*(-?[\d.]+(e-?\d+)?[ \t,]+){3}-?[\d.]", text, re.MULTILINE))
    return False


def _rows(path: Path) -> dict[str, np.ndarray]:
    """Return the numbers of each line, by the words for where it is."""
    try:
        lines = path.read_text("utf-8-sig").replace(",", " ").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise HalfbyteError(f"cannot read {path} as UTF-8 text; save it as that") from error
    rows = {f"line {k} of {path}": line.split() for k, line in enumerate(lines, 1)}
    return {place: _numbers(fields, place) for place, fields in rows.items() if fields}


def _numbers(fields: list[str], place: str) -> np.ndarray:
    try:
        row = np.array(fields, float)
    except ValueError as error:
        raise HalfbyteError(f"{place} holds more than numbers; {_FORM}") from error
    if len(row) < 5 or not np.isfinite(row).all():
        raise HalfbyteError(f"{place} is not a class and a box; {_FORM}")
    if row[0] % 1 or not 0 <= row[0] < 1e9:
        raise HalfbyteError(f"{place} has the class {fields[0]}; number the classes 0, 1, 2…")
    return row


def _has_visibilities(values: np.ndarray) -> bool:
    """Say whether this is a box and keypoints of x, y and 0, 1 or 2, and cannot be a polygon."""
    flags = values[6::3]
    flagged = len(values) % 3 == 1 and np.isin(flags, (0, 1, 2)).all()
    return bool(flagged and (len(values) % 2 or 2 in flags or not values[4:].any()))


def _frames_its_points(values: np.ndarray) -> bool:
    """Say whether the first four values are a box in the picture, which the others fill."""
    step = 3 if len(values) % 3 == 1 and np.isin(values[6::3], (0, 1, 2)).all() else 2
    if len(values) < 6 or (len(values) - 4) % step:
        return False
    points, centre, size = values[4:].reshape(-1, step)[:, :2], values[:2], values[2:4]
    points = points[points.any(1)]  # One that is not seen is written as zeros.
    inside = (np.abs(points - centre) <= size / 2 + _SLACK).all()
    spread_out = len(points) < 2 or (np.ptp(points, axis=0) > size / 4).any()
    return bool(inside and spread_out and (np.abs(centre - 0.5) + size / 2 <= 0.5 + _SLACK).all())


def _corners(values: np.ndarray, place: str) -> list[float]:
    """Return the left, top, right and bottom of a box or a polygon, as fractions."""
    if len(values) % 2:
        raise HalfbyteError(f"{place} is neither a box nor a polygon; {_FORM}")
    if values.max() > 1 + _SLACK:
        raise HalfbyteError(
            f"{place} holds {values.max():g}, which looks like pixels; divide by the picture's "
            "width and height"
        )
    if values.min() < -_SLACK or (len(values) == 4 and values[2:].min() < 0):
        raise HalfbyteError(f"{place} holds {values.min():g}; give fractions from 0 to 1")
    points = values.reshape(-1, 2)
    if len(points) == 2:
        points = points[0] + points[1] * [[-0.5], [0.5]]
    return [*points.min(0), *points.max(0)]
