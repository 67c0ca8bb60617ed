"""Give a layer trellis codes: Viterbi's search takes the place of rounding inside error feedback.

Weights are [groups, outputs, inputs] throughout, and the path runs through all groups.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfbyte.format.trellis import SLOTS, SUBSETS, subsets_along
from halfbyte.methods.grid import as_array
from halfbyte.methods.levels import trellis_scales
from halfbyte.methods.rounding import Objective, feedback_pass
from halfbyte.methods.scales import at_least
from halfbyte.methods.viterbi import FREE, nearest_levels, round_block

_LEAST_WEIGHT = 0.02  # Of the mean. A row that the path ignored would drift under feedback.
_SAMPLED, _ROUNDS, _OVERSHOOT, _PRIOR = 1 << 16, 4, 1.5, 3


@dataclass(frozen=True)
class TrellisRule:
    """What a trellis-coded layer may be. `bits` is by row, and `places` says where in the file each
    input lies. Its `levels` lie within ±`largest`, and may be fitted if it `owns` them.
    """

    bits: Tensor
    places: np.ndarray
    levels: np.ndarray
    largest: int
    owns: bool = False
    or_uniform: bool = False  # A uniform grid of the same widths may take its place.


class TrellisCoder:
    """Codes one layer, whole or in blocks of inputs. `least` is each row's least scale.

    The inputs are coded in another order than the file's, so the state between two neighbours is
    chosen by whichever comes first, and binds the other.
    """

    def __init__(
        self, rule: TrellisRule, weight: Tensor, least: Tensor, sensitivity: Tensor | None
    ) -> None:
        self.scale = at_least(trellis_scales(weight, rule.bits, rule.largest), least)
        weights = self.scale.double().square()
        weights *= 1 if sensitivity is None else sensitivity.view_as(weights)
        self._weights = weights / weights.max()
        self._rule, self._widths = rule, rule.bits.long().ravel().numpy(force=True)
        self.levels = self._fitted(weight / self.scale) if rule.owns else rule.levels
        self.symbols = np.empty(weight.shape, np.uint8)
        self._states = _open_states(weight.shape[2])

    def code(self, objective: Objective, first: int = 0) -> tuple[Tensor, Tensor]:
        """Return the codes and each row's cost, for the inputs from `first` on."""
        inputs = first + objective.order[0].numpy(force=True)
        pivots, nearest = objective.factor.diagonal(dim1=1, dim2=2), nearest_levels(self.levels)

        def coded(block: slice, *tensors: Tensor) -> tuple[np.ndarray, np.ndarray]:
            ideal, carried, feedback = tensors
            weights = self._weights * pivots[:, None, block].double().square()
            places = self._rule.places[inputs[block]]
            codes, sums, symbols = self._block(
                ideal, carried, feedback, weights, nearest, places, self._states
            )
            self.symbols[..., inputs[block]] = symbols
            return codes, sums

        return feedback_pass(objective, self.scale, coded)

    def _block(
        self,
        ideal: Tensor,
        carried: Tensor,
        feedback: Tensor,
        weights: Tensor,
        nearest: np.ndarray,
        places: np.ndarray,
        states: np.ndarray,
    ) -> tuple[np.ndarray, ...]:
        """Return the codes, the sums that feedback added, and the symbols."""
        weights = (weights / weights.mean((0, 1))).clamp(min=_LEAST_WEIGHT)
        wanted, sums, shares = (as_array(x.permute(2, 0, 1)) for x in (ideal, carried, weights))
        codes, symbols = np.empty_like(wanted), np.empty(wanted.shape, np.uint8)
        arrays = wanted, sums, as_array(feedback), shares, nearest, self._widths, places, states
        round_block(*arrays, codes, symbols)
        return tuple(np.moveaxis(x, 0, 2) for x in (codes, sums, symbols))

    def _fitted(self, ideal: Tensor) -> np.ndarray:
        """Move each level to the mean of the sampled weights that choose it (Lloyd's method)."""
        rule, rows = self._rule, len(self._widths)
        sample = ideal.reshape(1, rows, -1)[..., :: -(-ideal.numel() // _SAMPLED)]
        count, levels = sample.shape[2], rule.levels.astype(np.float64)
        weights = (self._weights / self._weights.mean()).view(1, rows, 1).expand_as(sample)
        x, shares = (tensor[0].T.numpy(force=True).ravel() for tensor in (sample, weights))
        for _ in range(_ROUNDS):
            unfed = torch.zeros_like(sample), sample.new_zeros(1, count, count), weights
            nearest, states = nearest_levels(levels.round()), _open_states(count)
            symbols = self._block(sample, *unfed, nearest, np.arange(count), states)[2][0].T.ravel()
            chosen = subsets_along(symbols // SLOTS) * SLOTS + symbols % SLOTS
            errors = x - levels.take(chosen)
            pull, mass = (
                np.bincount(chosen, y, SUBSETS * SLOTS) for y in (shares * errors, shares)
            )
            levels += (_OVERSHOOT * pull / (mass + _PRIOR)).reshape(levels.shape)
            levels = levels.clip(-rule.largest, rule.largest)
        return levels.round().astype(np.int8)


def _open_states(inputs: int) -> np.ndarray:
    """Return the states around the inputs. A layer's path starts and ends in state 0."""
    return np.array([0, *[FREE] * (inputs - 1), 0])
