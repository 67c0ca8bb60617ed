"""Draw a model's answers into pictures. It needs only Pillow, so the base install can."""

import colorsys
import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from halfbyte._support.text import printable
from halfbyte.data.targets import Boxes

_GOLDEN = 0.618034  # Steps of this share of the hue circle keep any few classes far apart.
_OPACITY = 140
_QUALITY = 88


def colour(number: int) -> tuple[int, ...]:
    """Return a class's colour. All are light enough to carry black text."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb((0.3 + number * _GOLDEN) % 1, 0.65, 1))


def with_boxes(picture: Image.Image, boxes: Boxes, names: Mapping[int, str]) -> Image.Image:
    """The corners are in the picture's pixels. The first box ends up on top."""
    picture = picture.convert("RGB")
    pen, width = ImageDraw.Draw(picture), max(round(max(picture.size) / 300), 2)
    font = ImageFont.load_default(6 * width)
    for row in reversed(range(len(boxes.classes))):
        number = int(boxes.classes[row])
        ends = np.sort(np.nan_to_num(boxes.corners[row]).reshape(2, 2), 0)
        left, top, right, bottom = ends.clip(0, np.subtract(picture.size, 1)).round().flat
        pen.rectangle((left, top, right, bottom), outline=colour(number), width=width)
        name = names.get(number, "")
        label = printable(name) if name and name.isascii() else str(number)  # The font is Latin.
        label += "" if boxes.scores is None else f" {boxes.scores[row]:.2f}"
        length, height = pen.textlength(label, font) + 2 * width, 7 * width
        x, y = max(min(left, picture.width - length), 0), max(top - height, 0)
        pen.rectangle((x, y, x + length, y + height), colour(number))
        pen.text((x + width, y), label, "black", font)
    return picture


def with_mask(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Tint each class but 0, the background. `mask` covers the picture at any resolution."""
    classes = Image.fromarray(np.where(mask > 0, (mask - 1) % 255 + 1, 0).astype(np.uint8))
    classes.putpalette([x for k in range(256) for x in (*colour(k), k and _OPACITY)], "RGBA")
    tint = classes.resize(picture.size, Image.Resampling.NEAREST).convert("RGBA")
    return Image.alpha_composite(picture.convert("RGBA"), tint).convert("RGB")


def from_pixels(pixels: np.ndarray, bgr: bool | None) -> Image.Image:
    """Return uint8 [height, width, channels] as a picture: in colour if it has three or more."""
    if pixels.shape[2] < 3:
        return Image.fromarray(pixels[..., 0])
    return Image.fromarray(pixels[..., [2, 1, 0] if bgr else [0, 1, 2]])


def encoded(picture: Image.Image, suffix: str) -> bytes:
    """Return the content of a .png or .jpg file."""
    picture.save(file := io.BytesIO(), "PNG" if suffix == ".png" else "JPEG", quality=_QUALITY)
    return file.getvalue()
