"""Squared error between two outputs, and the variance to hold it against."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.tasks.signal import MASKED

_EXACT_DB = 200.0
_MOST_PAIRS = 1 << 22
_FAR = 1e30  # Stands for an error that is NaN or infinite.
_QUIET = 0.1
_GLANCE = 1024
# Whole numbers, such as flags, change by a step wherever the float value lay near a threshold.
_CHANCE_STEPS = 3


def _unmasked(output: np.ndarray) -> np.ndarray:
    return np.isfinite(output) & (output > np.float32(MASKED))


def _is_plain(output: np.ndarray) -> bool:
    """Say whether nothing is masked, infinite or NaN, as in most outputs."""
    return bool(output.size and MASKED < float(output.min()) <= float(output.max()) < -MASKED)


@dataclass(frozen=True)
class Sums:
    """Sums over the values of one of the reference's outputs, and another model's squared error.

    `fractions` counts the batches with a value that is not whole, and `loud` those with one over
    0.1 in either model.
    """

    size: float = 0
    total: float = 0
    energy: float = 0
    noise: float = 0
    fractions: int = 0
    loud: int = 0

    @classmethod
    def of(cls, got: np.ndarray, wanted: np.ndarray, errors: np.ndarray) -> "Sums":
        if wanted.dtype.kind not in "biuf":
            return cls()
        exact = (wanted.ravel() if _is_plain(wanted) else wanted[_unmasked(wanted)]).astype(float)
        loud = any(np.fmax.reduce(x, None, initial=0) > _QUIET for x in (got, wanted))
        total, energy, noise = map(
            float, (exact.sum(), np.einsum("i,i", exact, exact), errors.sum())
        )
        fractions = any((x != x.round()).any() for x in (exact[:_GLANCE], exact))
        return cls(exact.size, total, energy, noise, int(fractions), int(loud))

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def power(self) -> float:
        """The variance, or the mean square of an output that is constant."""
        variance = self.energy - self.total**2 / max(self.size, 1)
        return (variance if variance > 1e-9 * self.energy else self.energy) / max(self.size, 1)

    @property
    def noise_share(self) -> float:
        return min(self.noise / (self.size * self.power + 1e-30), _FAR)

    @property
    def sure_noise(self) -> float:
        """The squared error that chance at a threshold does not explain."""
        return self.noise - _CHANCE_STEPS * (not self.fractions)


def sample_errors(
    got: np.ndarray, wanted: np.ndarray, samples: int, selected: bool = False
) -> np.ndarray:
    """Return each sample's squared error. Values that both outputs mask have none.

    A `selected` output with no row per sample is a list, as of detections, in any order and of any
    length. Each of its rows is compared with the nearest row of the other list.
    """
    if wanted.dtype.kind not in "biuf":
        return np.zeros(samples)
    plain = got.shape == wanted.shape and got.dtype == wanted.dtype == np.float32
    if plain and len(got) == samples and _is_plain(got) and _is_plain(wanted):
        change = (got - wanted).reshape(samples, -1)
        return np.square(change, out=change).sum(1, np.float64)
    got, wanted = (x.astype(np.float64) for x in (got, wanted))
    if got.shape == wanted.shape and (len(got) == samples or not selected):
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.nan_to_num(np.square(got - wanted), nan=_FAR, posinf=_FAR)
        errors[~(_unmasked(got) | _unmasked(wanted))] = 0
        by_sample = errors.reshape(samples, -1).sum(1) if len(got) == samples else None
        return np.full(samples, errors.sum() / samples) if by_sample is None else by_sample
    # The list runs along the axis whose length differs.
    pairs = enumerate(zip(got.shape, wanted.shape, strict=False))
    axis, *others = [k for k, (a, b) in pairs if a != b] or [0]
    if others or got.ndim != wanted.ndim or (axis and not selected):
        raise HalfbyteError("the two models' outputs differ in shape; check the reference")
    width = math.prod(wanted.shape[:axis] + wanted.shape[axis + 1 :])
    ours, theirs = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], width) for x in (got, wanted))
    ours, theirs = (np.where(_unmasked(x), x, 0) for x in (ours, theirs))
    ours = ours if len(ours) else np.zeros((1, width))
    total, squares = 0.0, np.square(ours).sum(1)
    for rows in np.array_split(theirs, 1 + len(ours) * len(theirs) // _MOST_PAIRS):
        total += np.square(rows - ours[(squares - 2 * rows @ ours.T).argmin(1)]).sum()
    return np.full(samples, total / samples)


def decibels(noise_share: float) -> float:
    return min(-10 * math.log10(noise_share + 1e-300), _EXACT_DB)
