"""Which layers may use Winograd F(2×2, 3×3) in bytes. The quantizer and the engine both ask."""

from collections.abc import Sequence

import onnx_ir as ir

from halfbyte.onnxkit.nodes import attribute, is_op, window

# A transformed input spans four times the codes, and a transformed weight is a signed sum of at
# most nine. Both must fit a byte.
INPUT_BITS = 6
LARGEST_CODE = 14


def is_plain_3x3(node: ir.Node, kernel: Sequence[int]) -> bool:
    """Say whether this is a 3×3 convolution with no groups, strides or dilations."""
    steps = window(node, "strides", 2) + window(node, "dilations", 2)
    plain = attribute(node, "group", 1) == max(steps) == 1
    return is_op(node, "Conv") and tuple(kernel) == (3, 3) and plain


def suits_winograd(node: ir.Node, kernel: Sequence[int], input_bits: int) -> bool:
    """The layer's codes decide the rest: any within ±`LARGEST_CODE` will do."""
    return input_bits <= INPUT_BITS and is_plain_3x3(node, kernel)
