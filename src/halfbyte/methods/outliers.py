"""Tell a stray reading from the end of a distribution's tail."""

from typing import NamedTuple

import numpy as np

_UNLIKE = 4


class Strays(NamedTuple):
    """Values are wild if they lie `gap` times the span of all others away from them, in at most
    this many `samples`, and take at most this many different `values`."""

    gap: float
    samples: int
    values: int


def kinds_of_strays(samples: int) -> tuple[Strays, Strays]:
    """Return the limits for sentinels, such as −9999, and for glitches. What is more frequent or
    more varied is an event that the model has to see, such as a fault or a loud clip."""
    return Strays(16, samples // 4, 3), Strays(3, min((samples + 12) // 16, 8), 16)


def differ_in_units(least: np.ndarray, most: np.ndarray) -> bool:
    """Say whether some channel usually fills only a small part of what all of them do."""
    low, high = np.quantile(least, 0.25, 0), np.quantile(most, 0.75, 0)
    return bool(((high > low) & (_UNLIKE * (high - low) < high.max() - low.min())).any())


def tame_range(least: np.ndarray, most: np.ndarray, kind: Strays) -> np.ndarray:
    """Return each channel's ends without its wild values, from extremes [samples, channels].

    The range starts as that of all but a few samples, and takes in any extreme that lies near it.
    A tail, however heavy, is climbed step by step; what lies beyond a gap is left out.
    """
    ends = np.stack([np.sort(least, 0)[kind.samples], np.sort(most, 0)[-1 - kind.samples]])
    while True:
        low, high = ends
        # A channel that is constant but for rare events has no spread to judge them by.
        reach = np.where(high > low, kind.gap * (high - low), np.inf)
        lows, highs = (
            np.where(least >= low - reach, least, low),
            np.where(most <= high + reach, most, high),
        )
        if np.array_equal(wider := np.stack([lows.min(0), highs.max(0)]), ends):
            return ends
        ends = wider
