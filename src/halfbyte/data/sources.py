"""Turn whatever the user has into a stream of samples."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.array_targets import lists_boxes
from halfbyte.data.arrays import StoredArray, as_array, loaded, open_arrays
from halfbyte.data.picture_sets import PictureSet, is_picture_set
from halfbyte.data.pictures import is_image
from halfbyte.data.samples import ArrayBatch, Sample, unpack
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.runtime import Input, Runner

_ARRAY_SUFFIXES = (".npy", ".npz")
_PEEKED_ITEMS = 8
_PEEKED_ROWS = 64


def check_path(path: Path) -> None:
    if not path.exists():
        raise HalfbyteError(f"{path} does not exist; check the path to the data")
    if is_picture_set(path):
        PictureSet(path)
    elif path.suffix.lower() not in _ARRAY_SUFFIXES and not is_image(path):
        raise HalfbyteError(
            f"cannot use {path} as data; give a folder of images, a .npy, a .npz or a COCO .json"
        )


def _opened(data: Any, stack: ExitStack) -> Any:
    """Return an array file as arrays by name, one image as a list, and a folder as its set."""
    if isinstance(data, tuple) and len(data) == 2 and lists_boxes(data[1]):
        return list(zip(*data, strict=True)) if len(data[0]) == len(data[1]) else [data]
    if not isinstance(data, str | os.PathLike):
        return data
    path = Path(data)
    if is_picture_set(path):
        return PictureSet(path)
    check_path(path)
    return [path] if is_image(path) else open_arrays(path, stack)


def read_samples(
    data: Any,
    model: Runner | Sequence[Input],
    *,
    limit: int | None = None,
    seed: int = 0,
    labelled: bool = False,
    try_labels: bool = False,
) -> Iterator[Sample]:
    """Yield the samples of `data`. A folder's labels are read only if `labelled`, or with
    `try_labels`, which leaves out a list of classes that it cannot use.

    With a `limit`, folders, arrays and lists give a seeded random subset, since they are often
    sorted by class, and other iterables give their first samples. Given only a model's inputs,
    every row is taken for a sample.
    """
    runner, inputs = (model, model.inputs) if isinstance(model, Runner) else (None, model)

    def subset(count: int, fetch: Callable[[int], Iterable[Sample]]) -> Iterator[Sample]:
        chosen = np.random.default_rng(seed).permutation(count)[:limit]
        found = ((sample, index) for index in sorted(chosen.tolist()) for sample in fetch(index))
        return (replace(sample, total=len(chosen), position=index) for sample, index in found)

    with ExitStack() as stack:
        data = _opened(data, stack)
        if isinstance(data, PictureSet):
            read = data.reader(labelled or try_labels, needed=labelled)
            samples = subset(len(data.pictures), lambda i: [read(i)])
        elif _is_one_batch(data, len(inputs)):
            batch = ArrayBatch(data, inputs, runner, whole_data=True, labelled=labelled)
            samples = subset(len(batch), lambda i: [batch[i]])
        elif isinstance(data, Sequence) or _is_dataset(data):
            samples = subset(len(data), lambda i: unpack(data[i], inputs, runner, labelled))
        elif isinstance(data, Iterable):
            found = (x for item in data for x in unpack(item, inputs, runner, labelled))
            samples = (replace(sample, position=index) for index, sample in enumerate(found))
        else:
            raise HalfbyteError(
                f"cannot use a {type(data).__name__} as data; give a path, arrays or an iterable"
            )
        if (first := next(samples, None)) is None:
            raise HalfbyteError("the data holds no samples; give at least one")
        yield from itertools.islice(itertools.chain([first], samples), limit)


def _is_dataset(data: Any) -> bool:
    return (
        not isinstance(data, Iterable) and hasattr(data, "__getitem__") and hasattr(data, "__len__")
    )


def _is_one_batch(data: Any, inputs: int) -> bool:
    """Say whether `data` is one set of arrays, and not a sequence of samples or batches."""
    if isinstance(data, tuple) and data and all(hasattr(part, "shape") for part in data):
        first, last = data[0].shape, data[-1].shape
        targets = first[:1] == last[:1] and (len(last) == 1 or first != last)
        return len(data) == inputs or (len(data) == inputs + 1 and targets)
    return isinstance(data, Mapping) or hasattr(data, "shape")


def peek(data: Any, inputs: int) -> tuple[list[Any], bool, Any]:
    """Return some items of `data`, whether it is one set of arrays, and data that holds them all.

    A list is in memory anyway, so all of its items are returned.
    """
    with ExitStack() as stack:
        source = _opened(data, stack)
        if isinstance(source, PictureSet):
            return list(source.pictures[:_PEEKED_ITEMS]), False, data
        if _is_one_batch(source, inputs):
            if isinstance(source, Mapping):
                return [{key: _first_rows(x) for key, x in source.items()}], True, data
            parts = source if isinstance(source, tuple) else [source]
            return [[_first_rows(part) for part in parts]], True, data
        if _is_dataset(source):
            step = max(len(source) // _PEEKED_ITEMS, 1)
            return [source[index] for index in range(0, len(source), step)], False, data
        if isinstance(source, list | tuple) or not isinstance(source, Iterable):
            return list(source) if isinstance(source, list | tuple) else [], False, data
        # Loaders reuse their buffers.
        items = [copy.deepcopy(item) for item in itertools.islice(source, _PEEKED_ITEMS)]
        return items, False, itertools.chain(items, data) if isinstance(data, Iterator) else data


def _first_rows(array: Any) -> Any:
    if not hasattr(array, "shape") or not array.shape:
        return loaded(array) if isinstance(array, StoredArray) else array
    if isinstance(array, StoredArray):
        return loaded(array, range(min(array.shape[0], _PEEKED_ROWS)))
    return as_array(array[:_PEEKED_ROWS])


def sample_files(data: Any) -> list[Path]:
    """Return the files that `data` names: itself, a folder's pictures and labels, or a list's."""
    if isinstance(data, str | os.PathLike):
        path = Path(data).absolute()
        return PictureSet(path).files() if is_picture_set(path) else [path]
    items = data if isinstance(data, list | tuple) else ()
    parts = (item[0] if isinstance(item, list | tuple) and item else item for item in items)
    return [Path(part).absolute() for part in parts if isinstance(part, str | os.PathLike)]


def batches(samples: Iterable[Feeds], size: int) -> Iterator[Feeds]:
    """Join neighbouring samples of equal shape into batches of at most `size`."""
    for _, alike in itertools.groupby(samples, lambda feeds: [x.shape for x in feeds.values()]):
        while group := list(itertools.islice(alike, size)):
            if len(group) == 1:  # It need not have a first axis to join along.
                yield group[0]
            else:
                yield {name: np.concatenate([feeds[name] for feeds in group]) for name in group[0]}
