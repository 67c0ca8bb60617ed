"""A class for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.targets import IGNORED, Target
from halfbyte.tasks.signal import channel_axis
from halfbyte.tasks.task import Array, Columns, Evidence, Outputs, Task, Truth, array_of, library

_VOID = 255  # The usual mark of pixels that do not count.
_MOST_CLASSES = 255
_COARSEST = 8  # Input pixels to one of the output's.
_SURE, _SMOOTH = 0.8, 0.85
_SLOPES = 4  # Doubtful pixels to each that is surely inside. A Gaussian peak has twenty.
_TEMPERATURE = 1.5  # As for classes: unseen pictures leave more pixels in doubt.


@dataclass(frozen=True)
class Segment(Task):
    """Scores along `axis`, of which a single one is the foreground's. With no axis, the output is
    the classes themselves. The loss is KL by pixel, and the metric the classes' mean IoU."""

    name, metric, labelled_metric = "segment", "mIoU against float", "mIoU"
    units: ClassVar = {"mIoU against float": "points of mIoU against float (no masks were given)"}
    local = True
    axis: int | None
    count: int
    probabilities: bool

    @classmethod
    def recognise(cls, seen: Evidence) -> Self | None:
        y, told = seen.outputs[0], seen.named or _are_masks(seen)
        if len(seen.outputs) > 1 or len(y) != seen.samples or y.ndim not in (3, 4) or not y.size:
            return None
        covers = seen.pictures is not None and _covers(y, seen.pictures)
        if y.dtype.kind in "iub" or (any(seen.selected) and (y == y.round()).all()):
            small = 0 <= y.min() <= y.max() < _MOST_CLASSES and np.squeeze(y[0]).ndim == 2
            return cls(None, _MOST_CLASSES, False) if small and (told or covers) else None
        if seen.output is None or not (told or covers):
            return None
        maps = _maps(y, axis := channel_axis(y.shape) if y.ndim == 4 else 0)
        count, within = maps.shape[1], y.min() >= 0 and y.max() <= 1
        shares = np.allclose(maps.sum(1), 1, atol=1e-2) if count > 1 else any(seen.sigmoids)
        task = cls(axis, max(count, 2), bool(within and (shares or told or count == 1)))
        if told or (within and shares and count > 1 and not seen.truth):
            return task
        if count > _MOST_CLASSES or (seen.targets is not None and seen.labels is None):
            return None
        return task if task._shows_regions(y[:4].astype(np.float32)) else None

    def _shows_regions(self, y: np.ndarray) -> bool:
        """Regions of sure pixels tell a segmenter's scores from features, depths or heatmaps."""
        maps, chances, masks = _maps(y, self.axis or 0), self._chances(y, 1), self._masks(y)
        if maps.shape[1] == 1:  # A mask has sharp edges, where a peak or a depth has slopes.
            inside, doubtful = (chances[:, 1] > 0.9).mean(), (chances.max(1) < 0.9).mean()
            if doubtful > _SLOPES * inside + 1e-3:
                return False
        elif maps.shape[1] == 2:  # One logit falls as the other rises. Those of a flow do not.
            centred = maps - maps.mean((0, 2, 3), keepdims=True)
            if centred.sum(1).var() > 0.2 * np.diff(centred, axis=1).var():
                return False
        varied = np.ptp(masks) > 0 or self.probabilities
        smooth = (masks[:, 1:] == masks[:, :-1]).mean() > _SMOOTH
        return bool(varied and smooth and chances.max(1).mean() > _SURE)

    def _chances(self, y: Array, temperature: float) -> Array:
        """Return [samples, classes, height, width]."""
        arrays, maps = library(y), _maps(y, self.axis or 0)
        if maps.shape[1] == 1:
            first = 1 - maps if self.probabilities else 0 * maps
            maps = arrays.concatenate([first, maps], 1)
        logits = arrays.log(maps.clip(0) + 1e-7) if self.probabilities else maps.clip(-1e9)
        odds = arrays.exp((logits - arrays.amax(logits, 1)[:, None]) / temperature)
        return odds / odds.sum(1)[:, None]

    def _masks(self, y: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return y.reshape(len(y), *np.squeeze(y[0]).shape).astype(np.int16)
        maps = _maps(y, self.axis)
        chosen = maps.argmax(1) if maps.shape[1] > 1 else maps[:, 0] > self.probabilities / 2
        return chosen.astype(np.int16)

    def errors(self, got: Sequence[Array], wanted: Sequence[Array]) -> list[Array]:
        """KL is half the squared change of 2·√p, to second order."""
        ours, theirs = ((self._chances(x[0], _TEMPERATURE) + 1e-12) ** 0.5 for x in (got, wanted))
        return [2 * (ours - theirs) / len(theirs[0, 0].ravel()) ** 0.5]

    def takes(self, target: Target) -> bool:
        return array_of(target).ndim >= 2

    def compare(
        self, got: Outputs, wanted: Outputs | None, truth: Truth | None, samples: int
    ) -> Columns:
        rights = map(self._mask, truth) if truth else self._masks((wanted or got)[0])
        counts = np.zeros((5, samples, self.count), np.int64)
        for row, (found, right) in enumerate(zip(self._masks(got[0]), rights, strict=True)):
            counted = right != IGNORED
            found, right = resized(found, right.shape)[counted], right[counted]
            met = (found[found + shift == right] for shift in ((0, 1, -1) if truth else (0,)))
            for kind, classes in enumerate((found, right, *met)):
                counts[kind, row] = np.bincount(classes, minlength=self.count)[: self.count]
        ours, theirs, shared, above, below = counts
        either = ours + theirs - shared
        return {"shared": shared, "either": either, "found": ours, "above": above, "below": below}

    def check_labels(self, columns: Columns, source: str) -> None:
        found, shared = columns["found"].sum(0), columns["shared"].sum()
        for way in ("above", "below"):
            met = columns[way].sum(0)
            mostly = (met > 0.7 * found) & (met > 0.01 * found.sum())
            if mostly.sum() > 1 and met.sum() > 4 * shared:
                raise HalfbyteError(
                    f"the classes in {source} are one {way} the model's; number them as the model "
                    "does, from 0"
                )

    def _mask(self, target: Target) -> np.ndarray:
        mask = array_of(target).squeeze()
        if mask.ndim == 3 and self.count in (mask.shape[0], mask.shape[2]):  # One-hot.
            mask = mask.argmax(0 if mask.shape[0] == self.count else 2)
        if mask.ndim != 2:
            raise HalfbyteError(
                f"{target.source} has shape {list(mask.shape)}; give a class number for each pixel"
            )
        mask = np.rint(mask).astype(np.int64)
        if self.count == 2 and np.isin(mask, (0, _VOID)).all():
            return mask // _VOID
        mask[(mask < 0) | (mask == _VOID)] = IGNORED
        if mask.max() >= self.count:
            raise HalfbyteError(
                f"{target.source} has class {mask.max()}, and the model has {self.count} classes; "
                "number them as the model does, from 0"
            )
        return mask

    def merit(self, columns: Columns) -> float:
        shared, either = columns["shared"].sum(0), columns["either"].sum(0)
        return 100 * float((shared[either > 0] / either[either > 0]).mean()) if either.any() else 0

    def answers(self, outputs: Outputs, samples: int) -> Sequence[Any]:
        """Return a class number for each pixel, as int16 [height, width]."""
        return list(self._masks(outputs[0]))


def _maps(y: Array, axis: int) -> Array:
    """Return [samples, channels, height, width]. Axis 0 stands for one channel that has no axis."""
    return library(y).moveaxis(y, axis, 1) if axis else y[:, None]


def resized(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    pairs = zip(mask.shape, shape, strict=True)
    return mask[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in pairs))]


def _covers(y: np.ndarray, pictures: np.ndarray) -> bool:
    """Say whether the output is a map of the input, and not a much coarser one."""
    height, width = pictures.shape[2:]
    sides = _maps(y, channel_axis(y.shape) if y.ndim == 4 else 0).shape[2:]
    fine = min(sides) >= 8 and sides[0] * _COARSEST >= height
    return fine and abs(sides[0] * width / (sides[1] * height) - 1) < 0.1


def _are_masks(seen: Evidence) -> bool:
    values = [x.value for x in seen.truth or () if isinstance(x.value, np.ndarray)]
    if not values or values[0].ndim < 2:
        return False
    if values[0].dtype == np.uint8 and 3 in values[0].shape[::2] and values[0].ndim == 3:
        return False  # A picture.
    return values[0].dtype.kind in "iub" or all(np.isin(x, (0, 1)).all() for x in values)
