"""Read mask files as class numbers."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.frames import Frame
from halfbyte.data.layouts import spread
from halfbyte.data.pictures import open_stored, picture_suffixes
from halfbyte.data.samples import Annotation
from halfbyte.data.targets import IGNORED, Target

_WHITE = 255
_PROBED_MASKS = 128
_NOISE = 64  # How far JPEG and smoothing take most pixels from black or white.
_SOFT_LEVELS = 4  # More levels near white than this are a soft edge.
_LOOKALIKES = 4  # A few soft masks have so few levels that they look like class numbers.
_REMEDY = "save the masks as grey or palette PNG files whose values are the class numbers"


class _Mask(NamedTuple):
    """The file itself may show that it is `binary`. `colour` is one that stands for white."""

    levels: np.ndarray
    binary: bool = False
    colour: int | None = None

    @property
    def has_greys(self) -> bool:
        return bool(((self.levels != 0) & (self.levels != _WHITE)).any())


class MaskSet:
    """255 is class 1 in a set of black and white masks, and marks ignored pixels in any other."""

    def __init__(self, paired: dict[Path, Path]) -> None:
        self._paired = paired
        self._colours: dict[int, Path] = {}

    def annotations(self, pictures: Sequence[Path]) -> list[Annotation]:
        if alone := next((x for x in pictures if x not in self._paired), None):
            raise HalfbyteError(
                f"{alone} has no mask; add {alone.stem}.png to the masks, or move the picture out"
            )
        return [partial(self._target, picture) for picture in pictures]

    @cached_property
    def _greys(self) -> Literal["edges", "classes"] | None:
        """What the levels between black and white are, if the set has any."""
        numbered = 0
        for path in spread(list(self._paired.values()), _PROBED_MASKS):
            with suppress(HalfbyteError):  # It is refused if it is used.
                if (mask := _read(path)).has_greys:
                    if mask.binary:
                        return "edges"
                    numbered += 1
            if numbered > _LOOKALIKES:
                break
        return "classes" if numbered else None

    def _is_binary(self, mask: _Mask) -> bool:
        if mask.binary or mask.levels.max() <= 1:
            return mask.binary
        return self._greys == "edges" if mask.has_greys else self._greys != "classes"

    def _target(self, picture: Path, frame: Frame) -> Target:
        mask = _read(path := self._paired[picture])
        (width, height), (rows, columns) = frame.picture_size, mask.levels.shape
        # At another resolution, a side may have been rounded.
        if abs(columns * height - rows * width) >= max(width, height):
            raise HalfbyteError(
                f"mask {path} is {columns}×{rows}, but upright its picture is {width}×{height}; "
                "give a mask of the picture's size"
            )
        if mask.colour is not None:
            self._colours.setdefault(mask.colour, path)
            if len(self._colours) > 1:
                first = next(iter(self._colours.values()))
                raise HalfbyteError(f"masks {first} and {path} differ in colour; {_REMEDY}")
        levels = mask.levels
        if self._is_binary(mask):
            classes = (levels > _WHITE // 2).astype(np.int16)
        else:
            classes = np.where(np.isin(levels, (_WHITE, 65535)), IGNORED, levels.astype(np.int16))
        return Target(frame.mask_to_input(classes), str(path))


def is_two_toned(levels: np.ndarray) -> bool:
    return bool(((levels < _NOISE) | (levels > _WHITE - _NOISE)).mean() > 0.8)


def _read(path: Path) -> _Mask:
    image = open_stored(path)
    if image.mode == "1":
        return _Mask(np.asarray(image.convert("L")), binary=True)
    lossy = picture_suffixes()[path.suffix.lower()] == "JPEG"
    if len(image.getbands()) > 1:
        mask = _one_channel(np.asarray(image.convert("RGBA")), lossy, path)
    else:
        mask = _Mask(np.asarray(image))
    levels = np.unique(mask.levels)
    if (levels % 1).any() or levels[0] < IGNORED or ((levels > 32767) & (levels != 65535)).any():
        raise HalfbyteError(f"mask {path} holds values that are no class numbers; {_REMEDY}")
    if lossy and (0 < levels[-1] < _NOISE or not is_two_toned(mask.levels)):
        raise HalfbyteError(f"JPEG has blurred the classes of mask {path}; {_REMEDY}")
    soft = (levels > _WHITE - _NOISE).sum() > _SOFT_LEVELS and levels[-1] <= _WHITE
    return mask._replace(binary=mask.binary or lossy or bool(soft))


def _one_channel(pixels: np.ndarray, lossy: bool, path: Path) -> _Mask:
    colours, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() < alpha.max():
        if not np.ptp(colours[alpha > 0], axis=0).any():  # It is drawn in the transparency.
            return _Mask(alpha, binary=True)
        colours = colours * (alpha > 0)[..., None]
    red, green, blue = colours.transpose(2, 0, 1).astype(np.int32)
    if max(np.abs(red - green).max(), np.abs(blue - green).max()) <= lossy * _NOISE:
        return _Mask(green)
    packed = red << 16 | green << 8 | blue
    if ((packed != 0) & (packed != packed.max())).any():
        raise HalfbyteError(f"mask {path} has more colours than black and one other; {_REMEDY}")
    return _Mask((packed != 0) * _WHITE, binary=True, colour=int(packed.max()))
