"""Find in the user's data a feed that their module runs, to export it on."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.arrays import as_array
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.samples import is_unstacked, sample_entries
from halfbyte.data.sources import peek, read_samples
from halfbyte.data.synthetic import dead_leaves
from halfbyte.graph.pytorch.module import Module
from halfbyte.onnxkit.batching import Feeds, Rows, fill_batch, try_rows
from halfbyte.onnxkit.runtime import Input

_INPUT_RANKS = {nn.Conv1d: 3, nn.Conv2d: 4, nn.Conv3d: 5}

Layout = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Example:
    """`free` has each input's axes that should take any size. `row` is set where the two rows of
    `feeds` were put together only to leave the batch size free."""

    feeds: Feeds
    free: dict[str, list[int]]
    row: Feeds | None = None


def find_example(module: Module, data: Any, preprocessing: Preprocessing) -> tuple[Example, Any]:
    """Return the example, and `data` to go on with."""
    first = next((x for x in module.copy.modules() if isinstance(x, tuple(_INPUT_RANKS))), None)
    rank = next((rank for kind, rank in _INPUT_RANKS.items() if isinstance(first, kind)), 0)
    channels = getattr(first, "in_channels", 3)
    items, whole_data, data = peek(data, len(module.names))
    samples = [_arrays(item, module) for item in items]
    if not samples or not samples[0] or (rank == 4 and samples[0][0].dtype == np.uint8):
        size = preprocessing.crop or preprocessing.resize
        if size is None and samples and samples[0]:  # Pixels keep their size.
            size = [side for side in samples[0][0].shape if side > 4][-2:]
        if size is None or rank != 4:
            raise HalfbyteError(
                "the module's input shape is unknown; give float arrays, or crop=SIZE for images"
            )
        samples, whole_data = [[_picture(items, preprocessing, channels, size)]], True
    if len(samples[0]) < len(module.names):
        raise HalfbyteError(
            f"the module takes {', '.join(module.names)}; give a tuple or dict with each of them"
        )
    errors = []
    for layout in _layouts(samples[0][0].shape, rank, channels):
        try:
            return _example(module, samples, layout, whole_data), data
        except HalfbyteError as error:
            errors.append(error)
    raise errors[0]


def _arrays(item: Any, module: Module) -> list[np.ndarray]:
    if isinstance(item, Mapping):
        keys = next(
            (x for x in (module.names, module.arguments) if x and set(x) <= set(item)), None
        )
        item = [item[key] for key in keys] if keys else sample_entries(item)
    parts = item if isinstance(item, list | tuple) else [item]
    if len(parts) > 1 and is_unstacked(parts[0], parts[1]):
        parts = parts[0][:1]
    arrays = itertools.takewhile(lambda part: hasattr(part, "shape"), parts[: len(module.names)])
    return [np.asarray(as_array(array)) for array in arrays]


def _picture(items: list[Any], given: Preprocessing, channels: int, size: Any) -> np.ndarray:
    height, width = np.broadcast_to(size, 2).tolist()
    inputs = [Input("input", np.dtype("f4"), (None, channels, height, width))]
    source = items[:1] or [next(dead_leaves(height, width, np.random.default_rng(0)))]
    levels = given if given.knows_range(inputs[0]) else given.over(Preprocessing(0, 1))
    return next(read_samples(source, inputs)).feeds(inputs, levels)["input"]


def _layouts(shape: Sequence[int], rank: int, channels: int) -> Iterator[Layout]:
    """Yield ways to make a feed of an array, the likeliest for the first convolution first."""
    batched = len(shape) >= rank
    if rank == 4 and len(shape) in (3, 4) and shape[-3] != channels == shape[-1] in (1, 3):
        yield lambda x: np.moveaxis(x if batched else x[None], -1, 1) if x.ndim > 2 else x
    if not batched:
        yield lambda x: x[None]
        yield lambda x: x[:, None] if x.ndim else x
    yield lambda x: x
    yield (lambda x: x[0] if x.ndim and len(x) else x) if len(shape) > rank else lambda x: x[None]


def _example(
    module: Module, samples: list[list[np.ndarray]], layout: Layout, whole_data: bool
) -> Example:
    laid_out = [[layout(array) for array in arrays] for arrays in samples]
    largest = max(laid_out, key=lambda arrays: sum(array.size for array in arrays))
    feeds = dict(zip(module.names, largest, strict=False))
    free = {}
    for index, (name, array) in enumerate(feeds.items()):
        shapes = {
            x[index].shape for x in laid_out if len(x) > index and x[index].ndim == array.ndim
        }
        free[name] = [axis for axis in range(array.ndim) if len({x[axis] for x in shapes}) > 1]
    lengths = {array.shape[:1] for array in largest}
    if len(lengths) > 1 or lengths & {(), (0,)}:
        module.call(feeds)
        return Example(feeds, free)
    batch_free = {name: sorted({0, *axes}) for name, axes in free.items()}
    row = fill_batch(feeds, 1)
    rows = try_rows(module.call, row, None)
    if rows is Rows.SEPARATE:
        return Example(row, free)
    if rows is Rows.BATCHED or (rows is Rows.MIXED and (whole_data or lengths == {(1,)})):
        return Example(fill_batch(feeds, 2), batch_free, row)  # A size of one is never left free.
    module.call(feeds)
    return Example(feeds, batch_free)
