"""What a quantized network consists of."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from halfbyte.format.trellis import Trellis

# An operator that exists only in memory: y = x·Wᵀ + b on the last axis of an input of any rank.
# Files hold it as MatMul and Add.
DENSE = "Dense"
# Likewise: a ConvTranspose whose weight has output channels first, as a Conv's does.
TRANSPOSED = "TransposedConv"
LAYER_OPERATORS = ("Conv", "Gemm", DENSE, TRANSPOSED)


def swap_channels(weight: Any, groups: int) -> Any:
    """Exchange a weight's first two axes within each group. This undoes itself."""
    rows, columns, *taps = weight.shape
    swapped = weight.reshape(groups, rows // groups, columns, *taps).swapaxes(1, 2)
    return swapped.reshape(groups * columns, rows // groups, *taps)


@dataclass(frozen=True)
class ActivationGrid:
    """x = scale · (code − zero_point), with codes from 0 to 2^bits − 1.

    The fields are scalars, or have a value for each channel of axis 1.
    """

    scale: np.ndarray
    zero_point: np.ndarray
    bits: np.ndarray

    @property
    def per_tensor(self) -> bool:
        return self.scale.ndim == 0

    @property
    def top_code(self) -> np.ndarray:
        return np.asarray(2 ** self.bits.astype(np.int32) - 1, np.uint8)


@dataclass(frozen=True)
class QuantizedLayer:
    """weight = scale · codes + offset, by output channel (axis 0). A scale may be negative.

    An int32 bias is in units of input scale × weight scale, which integer kernels need; a layer
    with a float32 bias runs in float. The factors say how the layer's channels differ from the
    float model's: each is the float one divided by factor / 255. With a `trellis`, the codes are
    the levels that its symbols select, and `bits` counts the symbols'.
    """

    codes: np.ndarray
    bits: np.ndarray
    scale: np.ndarray
    bias: np.ndarray
    offset: np.ndarray | None = None
    input_factors: np.ndarray | None = None
    output_factors: np.ndarray | None = None
    trellis: Trellis | None = None

    @property
    def integer(self) -> bool:
        return self.bias.dtype == np.int32

    @property
    def weight_bytes(self) -> int:
        return -(-int(self.bits.sum(dtype=np.int64)) * self.codes[0].size // 8)

    @property
    def stored(self) -> np.ndarray:
        """What the file holds for each weight: its code, or its symbol in the trellis."""
        return self.trellis.symbols if self.trellis else self.codes

    def with_stored(self, stored: np.ndarray) -> "QuantizedLayer":
        if self.trellis is None:
            return replace(self, codes=stored)
        trellis = replace(self.trellis, symbols=stored)
        return replace(self, codes=trellis.codes(), trellis=trellis)

    def by_channel(self, values: Any) -> Any:
        """Shape one value per output channel to broadcast against the codes."""
        return values.reshape(-1, *[1] * (self.codes.ndim - 1))

    def with_positive_scales(self) -> "QuantizedLayer":
        """Return the same integer layer, with each negative scale's sign moved into its codes."""
        sign = np.where(self.scale < 0, -1, 1).astype(np.int8)
        codes = self.codes * self.by_channel(sign)
        scale, bias = np.abs(self.scale), self.bias * sign
        return replace(self, codes=codes, scale=scale, bias=bias, trellis=None)

    def weight(self) -> np.ndarray:
        weight = self.codes * self.by_channel(self.scale)
        return weight if self.offset is None else weight + self.by_channel(self.offset)


@dataclass
class Quantization:
    """A graph without quantization operators, and the records that apply to it.

    `layers` is keyed by node name and replaces that node's weight and bias. `activations` is keyed
    by value name. `notes` is the file's metadata. `reasons` says by node name why a layer was left
    to run in float, and `wide` names the activations that were left float for their cost. These two
    are not stored.
    """

    model: ir.Model
    layers: dict[str, QuantizedLayer] = field(default_factory=dict)
    activations: dict[str, ActivationGrid] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    wide: tuple[str, ...] = ()

    @property
    def mean_bits(self) -> float:
        layers = self.layers.values()
        return 8 * sum(x.weight_bytes for x in layers) / sum(x.codes.size for x in layers)
