"""Mean and variance correction of rounded weights (Banner et al., 2019)."""

import torch
from torch import Tensor


def correct_moments(
    weight: Tensor, rounded: Tensor, variance: bool = True
) -> tuple[Tensor, Tensor]:
    """Return ξ and μ by output channel (axis 0), so that ξ·rounded + μ has the mean and variance
    of `weight`.

    ξ = ‖W − E(W)‖ / ‖Wq − E(Wq)‖ and μ = E(W) − ξ·E(Wq). Both fold into the channel's scale and
    offset. A channel that rounded to a constant keeps ξ = 1, as all do without `variance`.
    """
    weight, rounded = weight.flatten(1).double(), rounded.flatten(1).double()
    spread, rounded_spread = weight.std(1, correction=0), rounded.std(1, correction=0)
    gain = torch.where((rounded.amax(1) > rounded.amin(1)) & variance, spread / rounded_spread, 1.0)
    return gain.float(), (weight.mean(1) - gain * rounded.mean(1)).float()
