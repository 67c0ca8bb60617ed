"""Choose the kernel for a layer, and keep its weights laid out for that kernel."""

from collections.abc import Callable, Mapping

import numpy as np

from halfbyte.engine import steps, weights
from halfbyte.engine.tensors import Tensor, require
from halfbyte.engine.weights import Weights

LEAST_WINOGRAD_INPUTS = 16
LEAST_PACKED_WEIGHTS = 1 << 22

# One layer's weights by kernel and input. None is for a kernel that declined them.
Layouts = dict[tuple[object, ...], Weights | None]


class WeightCache:
    """Keeps each layer's layouts for as long as it has the same array of codes."""

    def __init__(self) -> None:
        self._layers: dict[str, tuple[np.ndarray, Layouts]] = {}

    def layouts(self, name: str, codes: np.ndarray) -> Layouts:
        entry = self._layers.get(name)
        if entry is None or entry[0] is not codes:
            entry = self._layers[name] = codes, {}
        return entry[1]


def select_kernel(
    known: Layouts,
    codes: np.ndarray,
    groups: int,
    source: Tensor,
    numbers: Mapping[str, int],
    sides: tuple[int, int],
) -> tuple[int, Weights]:
    """Return the fastest kind of step that suits the layer, and the weights for it."""
    top, pixel = source.coding.high, source.buffer.pixel
    dilations = numbers["dilation_y"], numbers["dilation_x"]
    require(codes.shape[3] * dilations[1] * pixel < 2**31)

    def laid_out(kind: int, lay_out: Callable[[], Weights | None]) -> Weights | None:
        if (key := (kind, codes.shape, top, pixel)) not in known:
            known[key] = lay_out()
        return known[key]

    options: dict[int, Callable[[], Weights | None]] = {}
    if len(codes) == groups > 1 and codes.shape[1] == 1:
        options[steps.DEPTHWISE] = lambda: weights.depthwise(codes, dilations, pixel, top)
    steady = max(*dilations, numbers["stride_y"], numbers["stride_x"]) == 1
    square = codes.shape[2:] == (3, 3) and groups == 1 and steady and min(sides) > 1
    if square and codes.shape[1] >= LEAST_WINOGRAD_INPUTS:
        options[steps.WINOGRAD] = lambda: weights.winograd(codes, top)
    packs = codes.size >= LEAST_PACKED_WEIGHTS and sides == (1, 1)
    options[steps.DIRECT] = lambda: weights.direct(codes, groups, dilations, pixel, top, packs)
    return next((kind, x) for kind, lay_out in options.items() if (x := laid_out(kind, lay_out)))
