"""Stand-ins for layers that are not fitted yet, which take as many bytes as those will."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from halfbyte.format import packing, shortening
from halfbyte.format.records import QuantizedLayer
from halfbyte.format.trellis import Trellis, slots_of
from halfbyte.onnxkit.nodes import Editor

_BYTE_TABLES = 450  # What long planes add, which a draft's short rows do not reach.
_LONGER_SIZES = 2  # For each real layer, whose sizes take more digits.


class Draft(NamedTuple):
    """A layer's shape, its `bits` by channel, and its `levels` if it is trellis-coded."""

    shape: tuple[int, ...]
    bits: np.ndarray
    levels: np.ndarray | None = None

    def codes(self) -> tuple[np.ndarray, Trellis | None]:
        if self.levels is None:
            return np.zeros(self.shape, np.int8), None
        first = np.array([slots_of(width).start for width in self.bits.tolist()], np.uint8)
        by_channel = first.reshape(-1, *[1] * (len(self.shape) - 1))
        codes = np.broadcast_to(self.levels[0, by_channel], self.shape)
        return codes, Trellis(self.levels, np.broadcast_to(by_channel, self.shape))


def packing_bytes(drafts: Sequence[Draft]) -> int:
    """Return about how many bytes `pack` adds to the codes themselves."""
    empty, layers = np.zeros(0, np.float32), {}
    rows: dict[tuple[int, ...], int] = {}
    for index, draft in enumerate(drafts):
        # Short rows stand in for the real ones, and differ where those do.
        length = 8 * rows.setdefault(draft.shape[1:], len(rows) + 1)
        shape = len(draft.bits), length, *[1] * (len(draft.shape) - 2)
        codes, trellis = draft._replace(shape=shape).codes()
        layers[str(index)] = QuantizedLayer(codes, draft.bits, empty, empty, trellis=trellis)
    model = ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)
    packing.pack(Editor(model.graph), layers)
    shortening.shorten_names(model, least_letters=2)
    proto = ir.to_proto(model.graph)
    del proto.value_info[:]
    shortening.shorten_integers(proto)
    weights = sum(layer.weight_bytes for layer in layers.values())
    streamed = (x for x in drafts if x.levels is not None or set(x.bits.tolist()) - {4, 8})
    long = sum(math.prod(draft.shape) for draft in streamed) > packing.LONG_PLANE
    return proto.ByteSize() - weights + _LONGER_SIZES * len(layers) + _BYTE_TABLES * long
