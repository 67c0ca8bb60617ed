"""From a picture to a model's input."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.options import Levels, Size
from halfbyte.data.frames import Frame, Sides
from halfbyte.data.pictures import open_image
from halfbyte.onnxkit.runtime import Input

__all__ = ["Levels", "Preprocessing", "Size", "image_layout", "open_image", "unknown_range"]


MAX_SIDE = 16384

log = logging.getLogger("halfbyte")


def image_layout(spec: Input) -> tuple[int, int | None, int | None, bool] | None:
    """Return channels, height, width and whether channels come last, if `spec` takes images."""
    if len(spec.shape) == 4:
        _, first, second, third = spec.shape
        if first in (1, 3):
            return first, second, third, False
        if third in (1, 3):
            return third, first, second, True
    return None


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, scale pixels to 0..1, then (x − mean) / std. None means not given.

    `resize` is the short side, or height and width to stretch to. `mean` and `std` are in the
    order of the model's channels. With `letterbox` the whole picture is fitted in, and padded.
    """

    mean: Levels | None = None
    std: Levels | None = None
    resize: Size | None = None
    crop: Size | None = None
    bgr: bool | None = None
    interpolation: str | None = None
    letterbox: bool | None = None

    def __post_init__(self) -> None:
        for name in ("mean", "std", "resize", "crop"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _numbers(name, value))
        for name, levels in (("mean", self.mean), ("std", self.std)):
            if levels is not None and (
                np.size(levels) not in (1, 3) or not np.all(np.abs(levels) <= 1)
            ):
                raise HalfbyteError(
                    f"--{name} takes one or three numbers for pixels in 0..1; divide values for "
                    "0..255 by 255, as in 127.5/255"
                )
        if self.std is not None and np.min(self.std) < np.finfo(np.float32).tiny:
            raise HalfbyteError("--std must be above 0; use 1 for pixels in 0..1")
        for name, size in (("resize", self.resize), ("crop", self.crop)):
            if size is not None and not (
                np.size(size) <= 2 and 0 < np.min(size) <= np.max(size) <= MAX_SIDE
            ):
                raise HalfbyteError(f"--{name} takes SIZE or HEIGHT,WIDTH from 1 to {MAX_SIDE}")
        for name in ("bgr", "letterbox"):
            if not isinstance(value := getattr(self, name), int | np.bool_ | None):
                raise HalfbyteError(f"{name} cannot be {value!r}; give True or False")
            object.__setattr__(self, name, None if value is None else bool(value))
        methods = [method.name.lower() for method in Image.Resampling]
        if self.interpolation is not None and str(self.interpolation).lower() not in methods:
            raise HalfbyteError(
                f"there is no interpolation {self.interpolation!r}; use {', '.join(methods)}"
            )

    @classmethod
    def from_hub(cls, config: Mapping[str, Any]) -> Self:
        """Read a timm model's `pretrained_cfg`."""
        crop = config["input_size"][1:]
        scaled = [int(side / config.get("crop_pct", 1)) for side in crop]
        stretch = config.get("crop_mode") == "squash" or crop[0] != crop[1]
        resize = scaled if stretch else scaled[0]
        return cls(config["mean"], config["std"], resize, crop, None, config.get("interpolation"))

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def over(self, defaults: "Preprocessing") -> "Preprocessing":
        """Fill what is not given from `defaults`."""
        if self.crop is not None and self.resize is None:  # The old zoom belongs to the old crop.
            defaults = replace(defaults, resize=None)
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(defaults, **{name: v for name, v in given.items() if v is not None})

    def unzoomed(self) -> "Preprocessing":
        """Return the preprocessing for pictures that were drawn at the final size."""
        return replace(self, resize=None, letterbox=None)

    def knows_range(self, spec: Input) -> bool:
        return spec.dtype == np.uint8 or self.mean is not None or self.std is not None

    def size(self, spec: Input) -> tuple[int, int] | None:
        """Return the height and width of the result, unless they vary with the picture."""
        _, height, width, _ = _layout(spec)
        if self.crop is not None:
            height, width = np.broadcast_to(self.crop, 2).tolist()
        elif not (height and width) and np.size(self.resize or ()) > (0 if self.letterbox else 1):
            height, width = np.broadcast_to(self.resize or 0, 2).tolist()
        return (height, width) if height and width else None

    def frame(self, picture_size: Sides, spec: Input) -> Frame:
        """Return where an upright picture of this width and height lands in the input."""
        size, resized = self.size(spec), None
        if self.letterbox:
            if size is None:
                raise HalfbyteError(
                    f"input {spec} has no fixed size to letterbox to; give --resize SIZE"
                )
            return Frame.letterboxed(picture_size, size[::-1])
        if self.resize is not None:
            sides = np.ravel(self.resize).tolist()
            if len(sides) == 1:
                sides = [side * sides[0] // min(picture_size) for side in picture_size[::-1]]
            if sides[0] * sides[1] > MAX_SIDE**2:
                raise HalfbyteError(f"a picture of {picture_size} is too long to resize; remove it")
            resized = sides[1], sides[0]
        if size is None:
            return Frame(picture_size, resized or picture_size, resized or picture_size, (0, 0))
        return Frame.cropped(picture_size, size[::-1], resized)

    def apply(self, image: Image.Image, spec: Input) -> np.ndarray:
        """Return one sample, without a batch axis."""
        channels, _, _, channels_last = _layout(spec)
        image = open_image(image).convert("RGB" if channels == 3 else "L")
        method = Image.Resampling[(self.interpolation or "bilinear").upper()]
        pixels = np.atleast_3d(np.asarray(self.frame(image.size, spec).pixels(image, method)))
        pixels = self._levelled(pixels[..., :: -1 if self.bgr else 1], spec)
        return np.ascontiguousarray(
            pixels if channels_last else pixels.transpose(2, 0, 1), spec.dtype
        )

    def picture(self, array: np.ndarray, spec: Input) -> Image.Image | None:
        """Return a fed sample, with or without its batch axis, as the RGB picture that it shows."""
        if (layout := image_layout(spec)) is None or array.ndim not in (3, 4) or not array.size:
            return None
        sample = array[0] if array.ndim == 4 else array
        pixels = (sample if layout[3] else sample.transpose(1, 2, 0)).astype(np.float64)
        mean, std = np.array(self.mean or 0), np.array(self.std or 1)
        if not self.knows_range(spec) or max(mean.size, std.size) > layout[0]:
            pixels = (pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)
        elif spec.dtype != np.uint8:
            # Integer levels were rounded down.
            pixels = ((pixels + 0.499 * (spec.dtype.kind != "f")) * std + mean) * 255
        pixels = pixels[..., :: -1 if self.bgr else 1].round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(pixels.repeat(3 // layout[0], 2))

    def _levelled(self, pixels: np.ndarray, spec: Input) -> np.ndarray:
        if not self.knows_range(spec):
            raise unknown_range()
        if spec.dtype == np.uint8:
            self._unused_levels_noted  # noqa: B018
            return pixels
        mean, std = np.array(self.mean or 0, np.float32), np.array(self.std or 1, np.float32)
        if max(mean.size, std.size) > pixels.shape[2]:
            raise HalfbyteError("the model takes one channel; give one --mean and one --std")
        levels = (pixels / np.float32(255) - mean) / std
        if spec.dtype.kind in "iu":
            levels, limits = np.floor(levels + 1e-3), np.iinfo(spec.dtype)
            if std.max() > 1 / 127 or levels.min() < limits.min or levels.max() > limits.max:
                raise HalfbyteError(
                    f"input {spec.name} takes {spec.dtype}, which cannot hold these levels; give "
                    "--std 1/255, with --mean 0 for 0..255 or 0.5 for -128..127"
                )
        return levels

    @cached_property
    def _unused_levels_noted(self) -> None:
        """Bytes cannot hold normalised pixels, so a model that takes them normalises by itself."""
        if np.any(self.mean or 0) or not np.allclose(self.std or 1 / 255, 1 / 255, rtol=1e-2):
            log.warning("Ignoring --mean and --std: the model takes pixels as bytes, 0..255.")


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    whole = name in ("resize", "crop")
    with suppress(TypeError, ValueError, RuntimeError):  # It is not an array.
        array = np.ravel(np.asarray(value))
        if array.size and array.dtype.kind in "iuf" and np.isfinite(array).all():
            if not whole:
                return tuple(array.tolist())
            if not np.any(array % 1):
                return tuple(map(int, array))
    wanted = "whole numbers, such as 224" if whole else "numbers, such as 0.5"
    raise HalfbyteError(f"--{name} cannot be {' '.join(repr(value).split())[:60]}; give {wanted}")


def unknown_range(finding: str = "") -> HalfbyteError:
    return HalfbyteError(
        f"the model's input range is not known{finding}; give --mean and --std (0 and 1 for pixels "
        "in 0..1, 0 and 1/255 for 0..255, 0.485,0.456,0.406 and 0.229,0.224,0.225 for "
        "torchvision's models), or --data with float arrays that are ready to feed"
    )


def _layout(spec: Input) -> tuple[int, int | None, int | None, bool]:
    if (layout := image_layout(spec)) is None:
        raise HalfbyteError(f"input {spec} does not take images; give --data as float arrays")
    return layout
