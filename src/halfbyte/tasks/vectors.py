"""What tells logits, embeddings and coordinates apart, in [samples, values]."""

import math

import numpy as np

_LEAST_COORDINATES = 8
_LEAST_SKEW = 0.25


def are_shares(vectors: np.ndarray) -> bool:
    """Say whether each row is as a softmax gives it."""
    return bool(vectors.min() >= 0 and np.allclose(vectors.sum(1), 1, atol=1e-2))


def are_coordinates(vectors: np.ndarray) -> bool:
    """Places in a picture are many and positive, and none stands out as a likely class does."""
    many, positive = vectors.shape[1] >= _LEAST_COORDINATES, (vectors > 0).mean() > 0.98
    return bool(many and positive and _skew(vectors) < 0.3 and not are_shares(vectors))


def favour_some(vectors: np.ndarray) -> bool:
    """Logits have a tail of likely classes. Chance gives n values a skew of about √(6/n)."""
    return _skew(vectors) > _LEAST_SKEW + 2 * math.sqrt(6 / vectors.size)


def drift(vectors: np.ndarray) -> float:
    """Return the variance of the rows' means, as a share of what independent values would give.

    Training through a softmax leaves it near 0, since a shift of all logits changes nothing.
    """
    independent = vectors.var(0).mean() / vectors.shape[1]
    return vectors.mean(1).var() / independent if len(vectors) > 3 and independent else math.inf


def _skew(vectors: np.ndarray) -> float:
    centred = vectors - vectors.mean(1, keepdims=True)
    return float(((centred**3).mean(1) / (centred.std(1) ** 3 + 1e-300)).mean())
