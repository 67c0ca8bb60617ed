"""The targets that come with arrays and loaders: arrays of any shape, or dicts of boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.arrays import as_array, loaded
from halfbyte.data.frames import Frame
from halfbyte.data.targets import Boxes

_BOX_KEYS = ("boxes", "labels", "iscrowd")


def holds_boxes(item: Any) -> bool:
    return isinstance(item, Mapping) and "boxes" in item and "labels" in item


def lists_boxes(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(map(holds_boxes, item))


def unpaired(samples: int, targets: int) -> HalfbyteError:
    return HalfbyteError(f"a batch of {samples} samples has {targets} targets; give one for each")


class BatchTargets:
    """The targets of a batch of `rows` rows, or of one sample if that is None.

    Targets that cannot be used are an error if `labelled`, and are passed over otherwise.
    """

    def __init__(self, given: Any, rows: int | None, labelled: bool) -> None:
        self._labelled, self._targets = labelled, numeric(given)
        if holds_boxes(given):
            self._targets = _uncollated(given)
        elif lists_boxes(given):
            self._targets = given
        if self._targets is None:
            return
        listed = isinstance(self._targets, list | tuple)
        length = (len(self._targets),) if listed else self._targets.shape[:1]
        self._whole = not listed and (rows is None or (rows == 1 and length != (1,)))
        if not self._whole and length != (rows or 1,):
            if labelled:
                raise unpaired(rows or 1, length[0] if length else 1)
            self._targets = None

    def take(self, rows: int | Sequence[int]) -> Boxes | np.ndarray | None:
        """Return a copy, since loaders reuse buffers. Several rows may make one sample."""
        if self._targets is None:
            return None
        if isinstance(self._targets, list | tuple):
            return self._boxes(self._targets[rows]) if isinstance(rows, int) else None
        if self._whole:
            array = loaded(self._targets)
        else:
            array = self._targets[rows] if isinstance(rows, int) else loaded(self._targets, rows)
        if self._labelled and not np.isfinite(array).all():
            raise HalfbyteError("a sample's target holds NaN or infinity; remove or repair it")
        return np.array(array)

    def _boxes(self, given: Mapping[str, Any]) -> Boxes | None:
        """Read a target as torchvision's detectors take it."""
        corners, classes, crowd = (numeric(given.get(key)) for key in _BOX_KEYS)
        form = getattr(getattr(given["boxes"], "format", None), "name", "XYXY")
        if corners is not None and classes is not None and form == "XYXY":
            corners, classes = loaded(corners).astype(float), loaded(classes).ravel()
            if corners.shape[-1:] in ((4,), (0,)) and corners.size == 4 * len(classes):
                corners = corners.reshape(-1, 4)
                sides = corners[:, 2:] - corners[:, :2]
                if np.isfinite(sides).all() and (sides >= 0).all() and (classes >= 0).all():
                    marked = crowd is not None and crowd.shape == classes.shape
                    crowd = loaded(crowd) != 0 if marked else None
                    return Boxes(corners, classes.astype(np.int64), crowd=crowd)
        if not self._labelled:
            return None
        raise HalfbyteError(
            "cannot use a sample's boxes; give 'boxes' as rows of left, top, right and bottom in "
            "pixels, and a class number for each in 'labels'"
        )


def numeric(given: Any) -> Any:
    """Return an array of numbers, which may still be in its file. Names and ids give None."""
    if not (hasattr(given, "shape") or isinstance(given, Image.Image) or _is_plain(given)):
        return None
    array = as_array(given)
    return array if array.dtype.kind in "biuf" else None


def _is_plain(given: Any) -> bool:
    """Say whether this is a number, or nested lists of numbers that form an array."""
    if not isinstance(given, list | tuple):
        return isinstance(given, int | float | np.number)
    return all(map(_is_plain, given)) and len({np.shape(part) for part in given}) <= 1


def _uncollated(given: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A loader stacks the dicts of images that have equally many boxes."""
    if len(getattr(given["boxes"], "shape", ())) != 3:
        return [given]
    arrays = {key: loaded(as_array(given[key])) for key in _BOX_KEYS if key in given}
    rows = zip(*map(np.atleast_1d, arrays.values()), strict=False)
    return [dict(zip(arrays, row, strict=True)) for row in rows]


def in_frame(target: Boxes | np.ndarray, frame: Frame) -> Boxes | np.ndarray:
    """Move a picture's boxes, or an integer mask of its size, as the picture is moved."""
    if isinstance(target, Boxes):
        return frame.boxes_to_input(target)
    if frame.changes_nothing or target.dtype.kind == "f":
        return target
    width, height = frame.picture_size
    if target.shape == (height, width, 1):
        return frame.mask_to_input(target[..., 0])[..., None]
    fits = target.shape in ((height, width), (1, height, width))
    return frame.mask_to_input(target) if fits else target
