"""What is known of a layer that was not scored on all samples."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerEstimate:
    """`share` is the layer's estimated loss, as a share of the greatest that was measured."""

    name: str
    weights: int
    share: float
