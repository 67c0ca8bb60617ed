"""The level tables of trellis-coded layers, the scales that suit them, and the error to expect.

Levels are largest · sinh(w·u) / sinh(w), for evenly spaced u. The *warp* w crowds them around zero.
"""

import math

import numpy as np
import torch
from torch import Tensor

from halfbyte.format.trellis import SLOTS, SUBSETS, WIDTHS, slots_of

_PEAKS, _WARPS = 2.0, (2.0, 4.3)
# The share of a row's largest weight that the last level reaches. Clipping pays only when coarse.
_REACH = {2: 0.85, 3: 0.97}
# As measured: the error, as a share of that of rounding to the levels of two subsets; and the bits
# that each input's stretch of the path loses at its ends.
_SHARE, _LOST_BITS = 0.64, 3


def warp_for(rows: Tensor) -> float:
    """Return the w that suits these rows: sinh(w) goes with their peak over their mean."""
    sizes = rows.abs()
    peak = float((sizes.amax(-1) / sizes.mean(-1)).nanmedian().nan_to_num(1))
    return float(np.clip(math.asinh(_PEAKS * peak), *_WARPS))


def warped_levels(largest: int, widest: int, warp: float) -> np.ndarray:
    """Return the table for codes within ±`largest`. Each width's levels are dealt in turn into the
    subsets."""
    table = np.zeros((SUBSETS, SLOTS), np.int8)
    for width in WIDTHS[-1:] if widest == WIDTHS[-1] else WIDTHS[:-1]:
        evenly = np.linspace(-1, 1, SUBSETS * len(slots_of(width)))
        rising = np.rint(largest * np.sinh(warp * evenly) / math.sinh(warp))
        table[:, slots_of(width)] = rising.reshape(-1, SUBSETS).T
    return table


def trellis_scales(rows: Tensor, bits: Tensor, largest: int) -> Tensor:
    """Return a scale for each row. The trellis makes rare levels cheap, so little is clipped."""
    reach = torch.tensor([_REACH.get(width, 1) for width in range(WIDTHS.stop)]).to(rows)
    return rows.abs().amax(-1, True) * reach[bits.long()] / largest


def expected_errors(rows: Tensor, width: int, largest: int) -> Tensor:
    """Return the squared error that each of [rows, inputs] can expect.

    Near x, the levels of two subsets lie w·√(a² + x²) · 2 / 2^width apart, where a = largest /
    sinh(w). The trellis shares bits among neighbours, so the mean spacing counts and not its mean
    square. Levels are whole, so no error falls below that of a spacing of one.
    """
    scale, warp = trellis_scales(rows, torch.full_like(rows[:, :1], width), largest), warp_for(rows)
    spacing = rows.hypot(scale * largest / math.sinh(warp)).mean(1) * warp * 2 / 2**width
    errors = (_SHARE * spacing.square()).hypot(scale[:, 0].square()) / 12
    return errors * rows.shape[1] * 4 ** (_LOST_BITS / len(rows))
