"""The window of a convolution or a pool, and the checks that keep it inside its buffer."""

from collections.abc import Sequence

import onnx_ir as ir

from halfbyte.engine.steps import fields
from halfbyte.engine.tensors import Tensor, require
from halfbyte.onnxkit.nodes import attribute, padding, window

_LARGEST = 1 << 12  # Of sides, strides, dilations and padding.
_NAMES = "kernel_y kernel_x stride_y stride_x dilation_y dilation_x top bottom left right"
WINDOW_FIELDS = fields("i8", _NAMES)


def geometry(
    node: ir.Node, source: Tensor, kernel: Sequence[int]
) -> tuple[dict[str, int], tuple[int, int]]:
    """Return the values of `WINDOW_FIELDS`, and the output's height and width."""
    strides, dilations = window(node, "strides", 2), window(node, "dilations", 2)
    require(source.is_map and len(kernel) == len(strides) == len(dilations) == 2)
    require(all(0 < n <= _LARGEST for n in (*kernel, *strides, *dilations)))
    mode, rounds_up = attribute(node, "auto_pad", "NOTSET"), attribute(node, "ceil_mode", 0)
    require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    require(mode == "NOTSET" or "pads" not in node.attributes)
    require(len(attribute(node, "pads", [0] * 4)) == 4 and rounds_up in (0, 1))
    pairs = padding(node, source.shape[2:], kernel)
    require(all(0 <= n <= _LARGEST for pair in pairs for n in pair))
    sides = []
    for k in range(2):
        room = source.shape[2 + k] + sum(pairs[k]) - (kernel[k] - 1) * dilations[k] - 1
        require(room >= 0)
        # Where SAME windows leave two or more positions over, ONNX Runtime may skip the first ones.
        require(not mode.startswith("SAME") or room % strides[k] < 2)
        sides.append((room + (strides[k] - 1 if rounds_up else 0)) // strides[k] + 1)
    numbers = *kernel, *strides, *dilations, *pairs[0], *pairs[1]
    return dict(zip(_NAMES.split(), numbers, strict=True)), (sides[0], sides[1])
