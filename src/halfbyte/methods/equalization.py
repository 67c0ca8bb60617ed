"""Choose a factor for each channel of an activation, to be folded into the weights around it.

Dividing channel j by c_j changes the cost of rounding the activation, and that of rounding the
weights that read it. Both costs have the form Σ a_j·c_j² · (Σ (b_j / c_j)^q)^(2/q), which is convex
in log c.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from halfbyte.methods.ranges import Summary, lifted, search_range

LEVELS = 255  # Factors are whole multiples of 1/255, so that a uint8 holds one exactly.
_IDLE_SHARE = 0.1


@dataclass(frozen=True)
class Term:
    """One cost: `gain` is a, `reach` is b and `power` is q."""

    gain: Tensor
    reach: Tensor
    power: float

    def cost(self, factors: Tensor) -> Tensor:
        return (self.gain * factors.square()).sum() * (self.reach / factors).norm(self.power) ** 2


def activation_term(summary: Summary, bits: int) -> Term:
    """The step follows the widest channels, a soft maximum; its noise is scaled back by c_j."""
    reach, power = (summary.most.clamp(min=0) - summary.least.clamp(max=0)).double(), float(bits)
    gain = summary.sensitivity.double()
    # A channel that calibration hardly woke may wake later, so it keeps some room.
    term = Term(gain, lifted(reach.square(), gain, _IDLE_SHARE).sqrt() + 1e-30, power)
    measured = search_range(summary, bits)[1]
    return Term(
        term.gain * measured / (term.cost(torch.ones_like(reach)) + 1e-300), term.reach, power
    )


def weight_term(energy: Tensor, variance: Tensor) -> Term:
    """A row's step follows its norm, and its rounding noise meets the input's `variance`."""
    return Term(energy.double(), lifted(variance, energy, _IDLE_SHARE).double().sqrt() + 1e-30, 2.0)


def equalize(terms: list[Term], floor: Tensor) -> tuple[Tensor, float]:
    """Return the factors, from `floor` to 1, and the share of the cost that they leave."""
    ones = factors = torch.ones_like(floor, dtype=torch.float64)
    floor = floor.double().clamp(1 / LEVELS, 1)
    before = sum(float(term.cost(ones)) for term in terms)
    if not 0 < before < torch.inf:
        return ones.float(), 1.0
    rate = 1 / (2 + max(term.power for term in terms))
    for _ in range(30):
        # ∂cost/∂log c_j = 2·(rise_j − fall_j): step towards where the two balance.
        rise, fall = torch.zeros_like(ones), torch.zeros_like(ones)
        for term in terms:
            cost, noise, spans = (
                term.cost(factors),
                term.gain * factors.square(),
                term.reach / factors,
            )
            spans = (spans / spans.max()) ** term.power
            rise += cost * noise / (noise.sum() + 1e-300)
            fall += cost * spans / spans.sum()
        tiny = 1e-9 * before / len(ones)
        factors = factors * ((fall + tiny) / (rise + tiny)) ** rate
        factors = torch.maximum(factors / factors.max(), floor)
    factors = (factors * LEVELS - 1e-6).ceil() / LEVELS
    return factors.float(), sum(float(term.cost(factors)) for term in terms) / before
