"""What a model should answer for one sample."""

from dataclasses import dataclass

import numpy as np

IGNORED = -1  # In a mask: padding, and pixels that the labels leave open.


@dataclass(frozen=True)
class Boxes:
    """`corners` has rows of left, top, right and bottom, in pixels.

    Detections have `scores`. Labels may mark a box as a `crowd`, inside which nothing counts.
    """

    corners: np.ndarray
    classes: np.ndarray
    scores: np.ndarray | None = None
    crowd: np.ndarray | None = None


@dataclass(frozen=True)
class Target:
    """Boxes or an array, in the frame of the model's input. `source` is what an error names."""

    value: Boxes | np.ndarray
    source: str
