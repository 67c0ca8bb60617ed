"""Turn whatever the user has into a stream of samples."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte.data.arrays import open_arrays
from halfbyte.data.folders import find_images, is_image
from halfbyte.data.labels import find_labels
from halfbyte.data.samples import LABEL_KEYS, ArrayBatch, Sample, as_array, unpack
from halfbyte.errors import HalfbyteError
from halfbyte.runtime import Feeds, Input

_ARRAY_SUFFIXES = (".npy", ".npz")


def check_path(path: Path) -> None:
    if path.is_dir():
        find_images(path)
    elif not path.exists():
        raise HalfbyteError(f"{path} does not exist; check the path to the data")
    elif path.suffix.lower() not in _ARRAY_SUFFIXES and not is_image(path):
        raise HalfbyteError(f"cannot use {path} as data; give a folder of images, a .npy or a .npz")


def _opened(data: Any, stack: ExitStack) -> Any:
    """Return an array file as arrays by name, one image as a list, and a folder as a Path."""
    if not isinstance(data, str | os.PathLike):
        return data
    path = Path(data)
    if path.is_dir():
        return path
    check_path(path)
    return [path] if is_image(path) else open_arrays(path, stack)


def read_samples(
    data: Any,
    inputs: Sequence[Input],
    *,
    limit: int | None = None,
    seed: int = 0,
    labelled: bool = False,
) -> Iterator[Sample]:
    """Yield the samples of `data`. A folder's labels are read only if `labelled`.

    With a `limit`, folders, arrays and lists give a seeded random subset, since they are often
    sorted by class, and other iterables give their first samples.
    """

    def subset(count: int, fetch: Callable[[int], Iterable[Sample]]) -> Iterator[Sample]:
        chosen = np.random.default_rng(seed).permutation(count)[:limit]
        found = ((sample, index) for index in sorted(chosen.tolist()) for sample in fetch(index))
        return (replace(sample, total=len(chosen), position=index) for sample, index in found)

    with ExitStack() as stack:
        data = _opened(data, stack)
        if isinstance(data, Path):
            images = find_images(data)
            labels, classes = find_labels(data, images) if labelled else (None, None)
            samples = subset(
                len(images), lambda i: [Sample([images[i]], labels[i] if labels else None, classes)]
            )
        elif _is_one_batch(data, len(inputs)):
            batch = ArrayBatch(data, inputs)
            samples = subset(len(batch), lambda i: [batch[i]])
        elif isinstance(data, Sequence) or _is_dataset(data):
            samples = subset(len(data), lambda i: unpack(data[i], inputs))
        elif isinstance(data, Iterable):
            found = (sample for item in data for sample in unpack(item, inputs))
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
        return len(data) == inputs or (len(data) == inputs + 1 and data[-1].ndim == 1)
    return isinstance(data, Mapping) or hasattr(data, "shape")


def peek_arrays(data: Any) -> tuple[list[Any], Any]:
    """Return the first arrays in `data`, for their shapes, and data that still holds them."""
    with ExitStack() as stack:
        item = _opened(data, stack)
        if isinstance(item, Iterator):
            first = list(itertools.islice(item, 1))
            item, data = first[0] if first else None, itertools.chain(first, data)
        elif _is_dataset(item) and not hasattr(item, "shape"):
            item = item[0] if len(item) else None
        elif isinstance(item, Iterable) and not (isinstance(item, tuple) or _is_one_batch(item, 1)):
            item = next(iter(item), None)
        if isinstance(item, Mapping):
            item = [value for key, value in item.items() if key.lower() not in LABEL_KEYS]
        parts = item if isinstance(item, list | tuple) else [item]
        return [as_array(part) for part in parts if hasattr(part, "shape")], data


def batches(samples: Iterable[Feeds], size: int) -> Iterator[Feeds]:
    """Join neighbouring samples of equal shape into batches of at most `size`."""
    for _, alike in itertools.groupby(samples, lambda feeds: [x.shape for x in feeds.values()]):
        while group := list(itertools.islice(alike, size)):
            yield {name: np.concatenate([feeds[name] for feeds in group]) for name in group[0]}
