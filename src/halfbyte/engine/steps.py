"""The records that compiled kernels read, and what all of them do with those."""

from typing import Any, NamedTuple

import numpy as np

from halfbyte.engine.linking import helper
from halfbyte.engine.vectors import maximum, minimum, nearest, splat

Fields = tuple[tuple[str, object], ...]


def fields(dtype: object, names: str) -> Fields:
    return tuple((name, dtype) for name in names.split())


# Codes from `least` to `most`, both counted from `zero`.
CODING = np.dtype([("zero", "i4"), *fields("f4", "least most")], align=True)
# Channels lie side by side; `image`, `row` and `pixel` are strides in bytes.
TENSOR = np.dtype(
    [*fields("i8", "address image row pixel height width"), ("coding", CODING)], align=True
)
# Every step has these, and each kernel adds its own. A tensor that is not used has address 0.
COMMON_FIELDS = fields("i8", "kind tasks items chunk parts blocks channels")
COMMON_FIELDS += fields(TENSOR, "source target other copy")


class Task(NamedTuple):
    """A range of a step's items, a range of its blocks of channels, and the thread's own memory."""

    first: int
    stop: int
    first_block: int
    stop_block: int
    scratch: int


@helper
def place(tensor: Any, image: int, y: int, x: int) -> int:
    return tensor.address + image * tensor.image + y * tensor.row + x * tensor.pixel


@helper
def limits(isa: Any, coding: Any) -> Any:
    return splat(isa, coding.zero), splat(isa, coding.least), splat(isa, coding.most)


@helper
def to_codes(values: Any, bounds: Any) -> Any:
    """Return clamp(round(values)) + zero as int32. NaN becomes the least code."""
    zero, least, most = bounds
    return nearest(minimum(maximum(values, least), most)) + zero
