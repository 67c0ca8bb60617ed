"""What all kernels share: finding a position, and turning values into codes."""

from typing import Any

import numpy as np

from halfbyte.engine.linking import helper
from halfbyte.engine.vectors import as_float, maximum, minimum, nearest, splat


@helper
def place(tensor: Any, image: int, y: int, x: int) -> int:
    return tensor.address + image * tensor.image + y * tensor.row + x * tensor.pixel


@helper
def limits(coding: Any) -> Any:
    return splat(coding.zero), splat(coding.least), splat(coding.most)


@helper
def to_codes(values: Any, bounds: Any) -> Any:
    """Return clamp(round(values)) + zero as int32. NaN becomes the least code."""
    zero, least, most = bounds
    return nearest(minimum(maximum(values, least), most)) + zero


@helper
def centred(codes: Any, coding: Any) -> Any:
    return as_float(codes) - splat(np.float32(coding.zero))
