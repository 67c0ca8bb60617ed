"""The records that kernels read: one `STEP` for each operation of a program."""

import numpy as np

from halfbyte.engine.target import BLOCK

DIRECT, DEPTHWISE, WINOGRAD, MAXIMUM, AVERAGE, ARITHMETIC, TABLE, QUANTIZE = range(8)
NAMES = (
    "direct",
    "depthwise",
    "Winograd",
    "max pool",
    "mean pool",
    "arithmetic",
    "table",
    "quantize",
)


def _fields(kind: object, names: str) -> list[tuple[str, object]]:
    return [(name, kind) for name in names.split()]


# Codes from `least` to `most`, both counted from `zero`.
CODING = np.dtype([("zero", "i4"), *_fields("f4", "least most")], align=True)
# Channels lie side by side; `image`, `row` and `pixel` are strides in bytes.
TENSOR = np.dtype(
    [*_fields("i8", "address image row pixel height width"), ("coding", CODING)], align=True
)
STEP = np.dtype(
    [
        # Task t takes `chunk` of the `items` (positions, tiles or lines), and one of `parts` shares
        # of the channel blocks.
        *_fields("i8", "kind tasks items chunk parts blocks channels"),
        # An unused `other` or `copy` has address 0.
        *_fields(TENSOR, "source target other copy"),
        *_fields("i8", "kernel_y kernel_x stride_y stride_x dilation_y dilation_x top left"),
        *_fields("i8", "bottom right counts_padding float_output"),
        *_fields("i8", "weights panels runs bias gains corrections"),  # Addresses.
        ("inner", CODING),  # Of a convolution's own result, before any sum.
        *_fields("f4", "gain other_gain product_gain shift copy_gain"),
    ],
    align=True,
)

# A thread's scratch memory, by offset. A task has at most `MOST_ROWS` outputs per channel.
MOST_ROWS = 192
SUM_BYTES = 4 * BLOCK
_LIST_BYTES = 8 * (MOST_ROWS + 8)
SOURCES, TARGETS, OTHERS, COPIES = (_LIST_BYTES * place for place in range(4))
SUMS = 4 * _LIST_BYTES
PRODUCTS = SUMS + (MOST_ROWS + 8) * SUM_BYTES
# An odd number of rows, so that the 16 planes miss each other in cache.
PRODUCT_BYTES = (MOST_ROWS // 4 + 1) * SUM_BYTES
TRANSFORMED = PRODUCTS + 16 * PRODUCT_BYTES
