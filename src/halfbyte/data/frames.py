"""Where a picture lands in a model's input, for its pixels, boxes and masks alike."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from halfbyte.data.targets import IGNORED, Boxes

Sides = tuple[int, int]  # Width and height, as in Pillow.

_PADDING = (114, 114, 114)


@dataclass(frozen=True)
class Frame:
    """The upright picture is `resized`, and its top left is put at `corner` of the input.

    With no `corner`, it is scaled once more, to just cover the input, and centred.
    """

    picture_size: Sides
    input_size: Sides
    resized: Sides
    corner: tuple[int, int] | None

    @classmethod
    def letterboxed(cls, picture: Sides, size: Sides) -> Self:
        scale = min(size[0] / picture[0], size[1] / picture[1])
        width, height = (max(1, round(side * scale)) for side in picture)
        return cls(
            picture, size, (width, height), ((size[0] - width) // 2, (size[1] - height) // 2)
        )

    @classmethod
    def cropped(cls, picture: Sides, size: Sides, resized: Sides | None) -> Self:
        if resized is None or resized[0] < size[0] or resized[1] < size[1]:
            return cls(picture, size, resized or picture, None)
        corner = round((size[0] - resized[0]) / 2), round((size[1] - resized[1]) / 2)
        return cls(picture, size, resized, corner)

    @property
    def changes_nothing(self) -> bool:
        return self.picture_size == self.resized == self.input_size

    def pixels(self, picture: Image.Image, method: Image.Resampling) -> Image.Image:
        if self.resized != picture.size:
            picture = picture.resize(self.resized, method)
        if self.corner is None:
            return ImageOps.fit(picture, self.input_size, method)
        canvas = Image.new(picture.mode, self.input_size, _PADDING[: len(picture.getbands())])
        canvas.paste(picture, self.corner)
        return canvas

    def to_input(self, corners: np.ndarray) -> np.ndarray:
        """Move rows of left, top, right and bottom. They stay within the picture and the input."""
        scale, shift = np.tile(self._placement(), 2)
        inside = np.clip(corners, 0, self.picture_size * 2)
        return np.clip(inside * scale + shift, 0, self.input_size * 2)

    def to_picture(self, corners: np.ndarray) -> np.ndarray:
        scale, shift = np.tile(self._placement(), 2)
        return np.clip((corners - shift) / scale, 0, self.picture_size * 2)

    def boxes_to_input(self, boxes: Boxes) -> Boxes:
        """Move labelled boxes, and drop those of which nothing is left."""
        corners = self.to_input(boxes.corners)
        seen = (corners[:, 2:] > corners[:, :2]).all(1)
        crowd = None if boxes.crowd is None else boxes.crowd[seen]
        return Boxes(corners[seen], boxes.classes[seen], crowd=crowd)

    def mask_to_input(self, mask: np.ndarray) -> np.ndarray:
        """`mask` covers the picture at any resolution. Padding is IGNORED."""
        scale, shift = self._placement()
        return _nearest(mask, self.input_size, shift, scale * self.picture_size)

    def mask_to_picture(self, mask: np.ndarray) -> np.ndarray:
        """`mask` covers the input at any resolution. What was cropped away is IGNORED."""
        scale, shift = self._placement()
        return _nearest(mask, self.picture_size, -shift / scale, self.input_size / scale)

    def _placement(self) -> np.ndarray:
        """Return rows of scale and shift, for x and y: input = picture · scale + shift."""
        extent = np.array(self.resized, float)
        if self.corner is None:
            extent *= max(self.input_size / extent)
        shift = self.corner or (self.input_size - extent) / 2
        return np.array([extent / self.picture_size, shift])


def _nearest(mask: np.ndarray, size: Sides, start: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Return `size` pixels, among which the last two axes of `mask` span `extent` from `start`."""
    columns, rows = (
        np.floor((np.arange(size[k]) + 0.5 - start[k]) * mask.shape[-1 - k] / extent[k]).astype(int)
        for k in (0, 1)
    )
    result = mask.take(rows, -2, mode="clip").take(columns, -1, mode="clip")
    result = result.astype(np.promote_types(mask.dtype, np.int16), copy=False)
    result[..., (rows < 0) | (rows >= mask.shape[-2]), :] = IGNORED
    result[..., (columns < 0) | (columns >= mask.shape[-1])] = IGNORED
    return result
