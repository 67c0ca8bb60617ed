"""One sample, and how arrays, tuples and dicts are taken apart into samples."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.array_targets import BatchTargets, holds_boxes, in_frame, numeric, unpaired
from halfbyte.data.arrays import as_array, loaded
from halfbyte.data.frames import Frame
from halfbyte.data.preprocessing import Preprocessing, image_layout, open_image
from halfbyte.data.targets import Boxes, Target
from halfbyte.onnxkit.batching import Feeds, Rows
from halfbyte.onnxkit.runtime import Input, Runner, fixed_batch

MAX_SAMPLE_VALUES = 1 << 26
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_MASK_KEYS = ("mask", "masks")
_PIXEL_DEPTHS = (1, 3, 4)

Annotation = Callable[[Frame], Target]  # Reads a picture's label file.

log = logging.getLogger("halfbyte")


@dataclass(frozen=True)
class Sample:
    """An array for each model input, whole or as one row of it; or one picture, or its path.

    If the label is a class folder's place in sorted order, it is right only for a model that has
    `classes` classes. `total` is the length of the stream, where that is known, and
    `position` the sample's place in the data. `source` says where the label is written.
    `truth` is any label that is not a class number, as it was given.
    """

    values: Sequence[Any]
    label: int | None = None
    classes: int | None = None
    total: int | None = None
    position: int | None = None
    source: str = "the data"
    truth: Boxes | np.ndarray | Annotation | None = None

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
        return open_image(value if isinstance(value, Image.Image) else Path(value))

    def feeds(self, inputs: Sequence[Input], preprocessing: Preprocessing) -> Feeds:
        """Return the sample as a checked feed. A row gets a first axis of one."""
        picture = self.picture
        arrays = self.values if picture is None else [preprocessing.apply(picture, inputs[0])]
        if len(arrays) != len(inputs):
            raise _unmatched(inputs)
        return {spec.name: _checked(x, spec) for spec, x in zip(inputs, arrays, strict=True)}

    def target(self, inputs: Sequence[Input], preprocessing: Preprocessing) -> Target | None:
        """Return what the model should answer for `feeds`, unless that is a class number."""
        if (truth := self.truth) is None:
            return None
        if (picture := self.picture) is not None:
            frame = preprocessing.frame(picture.size, inputs[0])
            if callable(truth):
                return truth(frame)
            truth = in_frame(truth, frame)
        assert not callable(truth)
        return Target(truth, f"the target of sample {self.name}")


def _row_axes(shape: Sequence[int], spec: Input) -> list[int] | None:
    """Return the order of axes in which this is one row: as it is, or with its channels moved."""
    axes, first = list(range(len(shape))), (spec.shape[:1] or (0,))[0] or 1
    orders = [axes, axes[-1:] + axes[:-1], axes[1:] + axes[:1]] if image_layout(spec) else [axes]
    return next((x for x in orders if spec.takes([first, *(shape[k] for k in x)])), None)


def _is_one_sample(shape: Sequence[int], spec: Input) -> bool:
    return spec.takes(shape) or _row_axes(shape, spec) is not None


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_SAMPLE_VALUES:
        raise HalfbyteError(
            f"a sample of {list(shape)} is over the limit of {MAX_SAMPLE_VALUES:,} values; "
            "use --resize or --crop, or cut it into tiles"
        )


def _checked(array: np.ndarray, spec: Input) -> np.ndarray:
    _check_size(array.shape)
    shaped = array[None] if array.ndim == 2 and image_layout(spec) else array  # Grey.
    if (axes := _row_axes(shaped.shape, spec)) is not None and array.size:
        shaped = shaped.transpose(axes)[None]
    elif not spec.takes(array.shape):
        raise HalfbyteError(
            f"a sample has shape {list(array.shape)} but the model takes {spec}; reshape or "
            "transpose the samples"
        )
    if array.dtype.kind not in ("biuf" if spec.dtype.kind == "f" else "biu"):
        raise HalfbyteError(f"input {spec.name} takes {spec.dtype}, not {array.dtype}; convert it")
    with np.errstate(over="ignore"):
        fed = np.array(shaped, spec.dtype, order="C")  # A copy, since loaders reuse buffers.
    if not np.isfinite(fed).all():
        raise HalfbyteError(f"a sample for {spec.name} holds NaN or infinity; remove or repair it")
    if spec.dtype.kind != "f" and not np.array_equal(fed, shaped):
        raise HalfbyteError(f"a sample for {spec.name} does not fit {spec.dtype}; rescale it")
    return fed


def _unmatched(inputs: Sequence[Input]) -> HalfbyteError:
    names = ", ".join(spec.name for spec in inputs)
    return HalfbyteError(
        f"cannot match the data to the model's inputs; give a .npz or dict with the keys {names}"
    )


def _is_picture(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | Image.Image)


def sample_entries(item: Mapping[Any, Any]) -> list[Any]:
    """Return the entries that may be a model's input. Labels, ids and masks lie beside them."""
    values = [x for key, x in item.items() if str(key).lower() not in _LABEL_KEYS]
    if len(values) == 1:
        return values
    others = (*_LABEL_KEYS, *_MASK_KEYS, "boxes")
    named = (x for key, x in item.items() if str(key).lower() not in others)
    found = [x for x in named if isinstance(x, Image.Image) or len(getattr(x, "shape", ())) > 1]
    kinds = [np.dtype("u1") if _is_picture(x) else as_array(x).dtype for x in found]
    likely = [x for x, kind in zip(found, kinds, strict=True) if kind.kind == "f" or kind == "u1"]
    return likely or found


def _entry(item: Any, keys: Sequence[str], inputs: Sequence[Input]) -> Any:
    """Return the first entry of a dict that has one of these keys and is not an input."""
    if not isinstance(item, Mapping) or len(item) <= len(inputs):
        return None
    names = [spec.name for spec in inputs]
    return next((item[x] for x in item if x not in names and str(x).lower() in keys), None)


def _split(item: Any, inputs: Sequence[Input]) -> tuple[list[Any], Any]:
    """Return the value for each input, and the labels if there are any."""
    if isinstance(item, Mapping):
        names = [spec.name for spec in inputs]
        boxed = holds_boxes(item) and "boxes" not in names
        labels = item if boxed else _entry(item, _LABEL_KEYS, inputs)
        if set(names) <= set(item):
            return [item[name] for name in names], labels
        values = sample_entries(item) if len(inputs) == 1 else []
        if len(values) > 1:
            shapes = [getattr(x, "shape", None) for x in values]
            fits = (
                n is None or any(_is_one_sample(n[k:], inputs[0]) for k in (0, 1)) for n in shapes
            )
            values = [value for value, fit in zip(values, fits, strict=True) if fit]
    else:
        parts = [*item, None] if isinstance(item, list | tuple) else [item, None]
        values, labels = parts[:-1][: len(inputs)], parts[min(len(inputs), len(parts) - 1)]
    if len(values) != len(inputs):
        raise _unmatched(inputs)
    return values, labels


def _class_numbers(labels: Any, count: int) -> Any:
    """Return `labels` as one whole number per sample, or None if they are something else."""
    if (labels := numeric(labels)) is None:
        return None
    labels = labels if labels.shape else np.reshape(labels, 1)
    return labels if labels.dtype.kind in "iu" and labels.shape in ((count,), (count, 1)) else None


def _targets(item: Any, labels: Any, count: int, inputs: Sequence[Input]) -> Any:
    """Return the labels, unless they are missing or class numbers: then a dict's masks."""
    if labels is None or _class_numbers(labels, count) is not None:
        return _entry(item, _MASK_KEYS, inputs)
    return labels


class ArrayBatch:
    """The samples in an array, or in a tuple or dict of arrays. uint8 images are pictures.

    Rows are samples where a trial of the `model` shows that they are. Otherwise a sample is what
    the model takes as one feed. `whole_data` says that the arrays are all that the user gave.
    """

    def __init__(
        self,
        item: Any,
        inputs: Sequence[Input],
        model: Runner | None,
        whole_data: bool = False,
        labelled: bool = False,
    ) -> None:
        values, labels = _split(item, inputs)
        self._arrays, self._inputs = [as_array(value) for value in values], inputs
        first = self._arrays[0]
        self._pixels = len(inputs) == 1 and first.dtype == np.uint8 and image_layout(inputs[0])
        self._group = self._rows_in_a_sample(model, whole_data, labels)
        self._labels = _class_numbers(labels, len(self))
        targets = _targets(item, labels, len(self), inputs)
        # Where rows are grouped, the targets may belong to the rows or to the groups.
        self._by_row = (self._group or 1) > 1 and getattr(targets, "shape", ())[:1] != (len(self),)
        rows = first.shape[0] if self._by_row else len(self)
        self._targets = BatchTargets(targets, rows if self._group else None, labelled)

    def _rows_in_a_sample(self, model: Runner | None, whole_data: bool, labels: Any) -> int | None:
        """Return None if the arrays are one sample as they are."""
        pairs = [(x.shape, spec) for x, spec in zip(self._arrays, self._inputs, strict=True)]
        shape, lengths = pairs[0][0], {shape[:1] for shape, _ in pairs}
        if self._pixels and len(shape) == 3 and (shape[2] in _PIXEL_DEPTHS or shape[0] == 3):
            return None
        ragged = len(lengths) > 1 or () in lengths
        if all(_is_one_sample(*pair) for pair in pairs) and (
            ragged or not all(spec.takes(shape) for shape, spec in pairs)
        ):
            return None
        if ragged:
            raise HalfbyteError("the arrays differ in length or have none; give one row per sample")
        stacked = any(len(shape) > len(spec.shape) for shape, spec in pairs)
        if stacked or self._pixels or model is None or shape[0] < 2:
            return 1
        row = Sample([np.asarray(x[0]) for x in self._arrays]).feeds(self._inputs, Preprocessing())
        rows, fixed = model.rows(row), fixed_batch(self._inputs)
        if rows is Rows.BATCHED or fixed:
            return 1 if rows is Rows.BATCHED else fixed
        if rows is Rows.GROUPED and math.prod(shape) > MAX_SAMPLE_VALUES:
            model.call(row)  # These are surely meant as rows, so say why one does not run.
        if rows is Rows.MIXED and whole_data and not model.is_random:
            log.warning(
                "Running each of the %d rows by itself. In this model they affect each other, so "
                "if they belong together, give a list of feeds or an array with one more axis.",
                shape[0],
            )
        by_row = whole_data or _class_numbers(labels, shape[0]) is not None
        return 1 if rows is Rows.SEPARATE or (rows is Rows.MIXED and by_row) else None

    def __len__(self) -> int:
        return -(-self._arrays[0].shape[0] // self._group) if self._group else 1

    def __getitem__(self, index: int) -> Sample:
        values: list[Any]
        rows: list[int] = []
        if self._group is None:
            _check_size(self._arrays[0].shape)
            values = [loaded(array) for array in self._arrays]
        elif self._group > 1:  # The last group is filled up with its last row.
            last = self._arrays[0].shape[0] - 1
            rows = [min(index * self._group + row, last) for row in range(self._group)]
            values = [loaded(array, rows) for array in self._arrays]
        else:
            values = [np.asarray(array[index]) for array in self._arrays]
        if self._pixels and values[0].ndim in (2, 3):
            pixels = np.atleast_3d(values[0])
            pixels = pixels if pixels.shape[2] in _PIXEL_DEPTHS else pixels.transpose(1, 2, 0)
            if pixels.shape[2] in _PIXEL_DEPTHS:
                values = [Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)]
        label = None if self._labels is None else int(self._labels[index].item())
        truth = self._targets.take(rows if self._by_row else index)
        return Sample(values, label, truth=truth)


def is_unstacked(values: Any, labels: Any) -> bool:
    """Say whether a batch is a list of images, which may differ in size, and a list of labels."""
    listed = isinstance(values, list | tuple) and isinstance(labels, list | tuple)
    return listed and all(_is_picture(x) or hasattr(x, "shape") for x in values)


def unpack(
    item: Any, inputs: Sequence[Input], model: Runner | None, labelled: bool = False
) -> Iterator[Sample]:
    """Yield the samples of one item of an iterable: a sample or a batch, with or without labels."""
    values, labels = _split(item, inputs)
    if len(inputs) == 1 and is_unstacked(values[0], labels):
        if len(labels) != len(values[0]):
            if labelled:
                raise unpaired(len(values[0]), len(labels))
            labels = [None] * len(values[0])
        for pair in zip(values[0], labels, strict=True):
            yield from unpack(pair, inputs, model, labelled)
    elif _is_picture(values[0]):
        number = _class_numbers(labels, 1)
        label = None if number is None else int(number.item())
        truth = BatchTargets(_targets(item, labels, 1, inputs), None, labelled).take(0)
        yield Sample(values[:1], label, truth=truth)
    else:
        batch = ArrayBatch(item, inputs, model, labelled=labelled)
        yield from (batch[index] for index in range(len(batch)))
