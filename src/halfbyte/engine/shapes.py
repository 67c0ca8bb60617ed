"""The shapes of results, and the checks on them that keep kernels inside their buffers."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from halfbyte.engine.operations import POOLS
from halfbyte.engine.target import BLOCK
from halfbyte.engine.tensors import Buffer, Coding, Tensor, require
from halfbyte.engine.weights import whole_blocks
from halfbyte.onnxkit.nodes import attribute, constant, is_op, padding, window

_MOST_ELEMENTS = 1 << 32
_LARGEST_WINDOW = 1 << 12  # Of sides, strides, dilations and padding.


def new_tensor(shape: tuple[int, ...], coding: Coding | None) -> Tensor:
    require(
        math.prod(shape) > 0 and math.prod(shape) // shape[1] * (shape[1] + BLOCK) <= _MOST_ELEMENTS
    )
    height, width = shape[2:] or (1, 1)
    pixel = whole_blocks(shape[1]) * (1 if coding else 4)
    return Tensor(Buffer((shape[0], height, width, shape[1]), pixel, coding), shape)


def tensor_like(source: Tensor, coding: Coding) -> Tensor:
    size = source.buffer.size
    return Tensor(Buffer(size, whole_blocks(size[3]), coding), source.shape)


def geometry(node: ir.Node, source: Tensor, kernel: Any) -> tuple[dict[str, int], tuple[int, int]]:
    """Return a window's fields of the step, and the output's height and width."""
    strides, dilations = window(node, "strides", 2), window(node, "dilations", 2)
    require(len(kernel) == len(strides) == len(dilations) == 2)
    require(
        all(
            isinstance(n, int) and 0 < n <= _LARGEST_WINDOW for n in (*kernel, *strides, *dilations)
        )
    )
    mode = attribute(node, "auto_pad", "NOTSET")
    require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    require(mode == "NOTSET" or "pads" not in node.attributes)
    require(
        len(attribute(node, "pads", [0] * 4)) == 4 and attribute(node, "ceil_mode", 0) in (0, 1)
    )
    pairs = padding(node, source.shape[2:], kernel)
    require(all(isinstance(n, int) and 0 <= n <= _LARGEST_WINDOW for pair in pairs for n in pair))
    numbers = dict(zip(("top", "bottom", "left", "right"), (*pairs[0], *pairs[1]), strict=True))
    sides = []
    for k, axis in enumerate("yx"):
        numbers |= {
            f"kernel_{axis}": kernel[k],
            f"stride_{axis}": strides[k],
            f"dilation_{axis}": dilations[k],
        }
        room = source.shape[2 + k] + sum(pairs[k]) - (kernel[k] - 1) * dilations[k] - 1
        require(room >= 0)
        # Where SAME windows leave two or more positions over, ONNX Runtime may skip the first ones.
        require(not mode.startswith("SAME") or room % strides[k] < 2)
        rounds_up = is_op(node, *POOLS) and attribute(node, "ceil_mode")
        sides.append((room + (strides[k] - 1 if rounds_up else 0)) // strides[k] + 1)
    return numbers, (sides[0], sides[1])


def _wanted_shape(reshape: ir.Node) -> list[int]:
    return np.ravel(constant(reshape.inputs[1])).tolist()  # type: ignore[arg-type]


def fixes_first_axis(node: ir.Node) -> bool:
    """Say whether the node names a size for axis 0, and so treats a part of it differently."""
    return is_op(node, "Reshape") and _wanted_shape(node)[:1] not in ([0], [-1])


def viewed(node: ir.Node, source: Tensor) -> Tensor:
    """Flatten each sample, or undo that."""
    images, height, width, channels = source.buffer.size
    flat, whole = (images, channels * height * width), (images, channels, height, width)
    if is_op(node, "Flatten"):
        require(attribute(node, "axis", 1) in (1, 1 - len(source.shape)))
        return Tensor(source.buffer, flat)
    wanted = _wanted_shape(node)
    require(wanted.count(-1) <= 1 and not (0 in wanted and attribute(node, "allowzero")))
    wanted = [
        source.shape[k] if n == 0 and k < len(source.shape) else n for k, n in enumerate(wanted)
    ]
    shape = flat if len(wanted) == 2 else whole
    require(
        len(wanted) == len(shape) and all(n in (-1, m) for n, m in zip(wanted, shape, strict=True))
    )
    return Tensor(source.buffer, shape)
