"""One sample, and how arrays, tuples and dicts are taken apart into samples."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from halfbyte.data.preprocessing import Preprocessing, image_layout, open_image
from halfbyte.errors import HalfbyteError
from halfbyte.runtime import Feeds, Input

LABEL_KEYS = ("labels", "label", "y", "targets", "target")
MAX_SAMPLE_VALUES = 1 << 26
_PIXEL_DEPTHS = (1, 3, 4)


@dataclass(frozen=True)
class Sample:
    """An array for each model input, without a batch axis; or one picture, or its path.

    If the label is a class folder's place in sorted order, it is right only for a model that has
    `classes` classes. `total` is the length of the stream, where that is known, and
    `position` the sample's place in the data.
    """

    values: Sequence[Any]
    label: int | None = None
    classes: int | None = None
    total: int | None = None
    position: int | None = None

    @property
    def name(self) -> str | int:
        """The picture's path, or else the position."""
        named = self.values and isinstance(self.values[0], str | os.PathLike)
        return os.fspath(self.values[0]) if named else self.position or 0

    @property
    def picture(self) -> Image.Image | None:
        value = self.values[0]
        if isinstance(value, np.ndarray):
            return None
        return value if isinstance(value, Image.Image) else open_image(Path(value))

    def feeds(self, inputs: Sequence[Input], preprocessing: Preprocessing) -> Feeds:
        """Return the sample as a checked batch of one."""
        picture = self.picture
        arrays = self.values if picture is None else [preprocessing.apply(picture, inputs[0])]
        if len(arrays) != len(inputs):
            raise _unmatched(inputs)
        return {spec.name: _checked(x, spec)[None] for spec, x in zip(inputs, arrays, strict=True)}


def _fits(shape: Sequence[int], spec: Input) -> bool:
    pairs = zip(shape, spec.shape[1:], strict=False)
    return len(shape) == len(spec.shape) - 1 and all(wanted in (got, None) for got, wanted in pairs)


def _axes(shape: Sequence[int], spec: Input) -> list[int] | None:
    """Return the order of axes in which a sample fits: as it is, or with its channels moved."""
    axes = list(range(len(shape)))
    orders = [axes, axes[-1:] + axes[:-1], axes[1:] + axes[:1]] if image_layout(spec) else [axes]
    return next((order for order in orders if _fits([shape[k] for k in order], spec)), None)


def _checked(array: np.ndarray, spec: Input) -> np.ndarray:
    if array.size > MAX_SAMPLE_VALUES:
        raise HalfbyteError(
            f"a sample of {list(array.shape)} is over the limit of {MAX_SAMPLE_VALUES:,} values; "
            "use --resize or --crop, or cut it into tiles"
        )
    shaped = array[None] if array.ndim == 2 and image_layout(spec) else array  # Grey.
    if (axes := _axes(shaped.shape, spec)) is None or not array.size:
        raise HalfbyteError(
            f"a sample has shape {list(array.shape)} but the model takes {spec}, batch first; "
            "reshape or transpose the samples"
        )
    if array.dtype.kind not in ("biuf" if spec.dtype.kind == "f" else "biu"):
        raise HalfbyteError(f"input {spec.name} takes {spec.dtype}, not {array.dtype}; convert it")
    with np.errstate(over="ignore"):
        array = np.array(shaped.transpose(axes), spec.dtype, order="C")  # Loaders reuse buffers.
    if not np.isfinite(array).all():
        raise HalfbyteError(f"a sample for {spec.name} holds NaN or infinity; remove or repair it")
    return array


def _unmatched(inputs: Sequence[Input]) -> HalfbyteError:
    names = ", ".join(spec.name for spec in inputs)
    return HalfbyteError(
        f"cannot match the data to the model's inputs; give a .npz or dict with the keys {names}"
    )


def as_array(value: Any) -> Any:
    """Return a torch tensor or a list as an array, and anything with a shape as it is."""
    if hasattr(value, "detach"):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return value if hasattr(value, "shape") else np.asarray(value)


def _split(item: Any, inputs: Sequence[Input]) -> tuple[list[Any], Any]:
    """Return the value for each input, and the labels if there are any."""
    if isinstance(item, Mapping):
        names = [spec.name for spec in inputs]
        label = next((key for key in item if key not in names and key.lower() in LABEL_KEYS), None)
        if not set(names) <= set(item):
            names = [key for key in item if key != label]
            if len(names) > 1:  # File names, ids and the like may lie beside the samples.
                names = [key for key in names if len(getattr(item[key], "shape", ())) > 1]
            if len(names) != 1:
                raise _unmatched(inputs)
        values, labels = [item[name] for name in names], None if label is None else item[label]
    else:
        parts = [*item, None] if isinstance(item, list | tuple) else [item, None]
        values, labels = parts[:-1][: len(inputs)], parts[min(len(inputs), len(parts) - 1)]
    if len(values) != len(inputs):
        raise _unmatched(inputs)
    return values, labels


def _class_numbers(labels: Any, count: int) -> Any:
    """Return `labels` as one whole number per sample, or None if they are something else."""
    if not (hasattr(labels, "shape") or isinstance(labels, int)):
        return None
    labels = as_array(labels)
    labels = labels if labels.shape else np.reshape(labels, 1)
    return labels if labels.dtype.kind in "iu" and labels.shape in ((count,), (count, 1)) else None


class ArrayBatch:
    """The samples in an array, or in a tuple or dict of arrays. uint8 images are pictures."""

    def __init__(self, item: Any, inputs: Sequence[Input]) -> None:
        values, labels = _split(item, inputs)
        self._arrays = [as_array(value) for value in values]
        shape, spec = self._arrays[0].shape, inputs[0]
        self._pixels = len(inputs) == 1 and self._arrays[0].dtype == np.uint8 and image_layout(spec)
        one_picture = (
            self._pixels and len(shape) == 3 and (shape[2] in _PIXEL_DEPTHS or shape[0] == 3)
        )
        if one_picture or _axes(shape, spec) is not None:
            self._arrays = [
                np.array([[x[i] for i in range(x.shape[0])]]) if x.shape else np.reshape(x, 1)
                for x in self._arrays
            ]
        lengths = {array.shape[:1] for array in self._arrays}
        if len(lengths) > 1 or () in lengths:
            raise HalfbyteError("the arrays differ in length or have none; give one row per sample")
        self._labels = _class_numbers(labels, len(self))

    def __len__(self) -> int:
        return int(self._arrays[0].shape[0])

    def __getitem__(self, index: int) -> Sample:
        values: list[Any] = [np.asarray(array[index]) for array in self._arrays]
        if self._pixels and values[0].ndim in (2, 3):
            pixels = np.atleast_3d(values[0])
            pixels = pixels if pixels.shape[2] in _PIXEL_DEPTHS else pixels.transpose(1, 2, 0)
            if pixels.shape[2] in _PIXEL_DEPTHS:
                values = [Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)]
        return Sample(values, None if self._labels is None else int(self._labels[index].item()))


def unpack(item: Any, inputs: Sequence[Input]) -> Iterator[Sample]:
    """Yield the samples of one item of an iterable: a sample or a batch, with or without labels."""
    values, labels = _split(item, inputs)
    if isinstance(values[0], str | os.PathLike | Image.Image):
        label = _class_numbers(labels, 1)
        yield Sample(values[:1], None if label is None else int(label.item()))
    else:
        batch = ArrayBatch(item, inputs)
        yield from (batch[index] for index in range(len(batch)))
