"""Bring a layer's input channels to common units: x_j becomes (x_j − shift_j) / unit_j."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from halfbyte.methods.ranges import Summary

_STEPS = 255
_LARGEST_CODE = 63
_LEAST_EFFECT = 0.01


@dataclass(frozen=True)
class LayerInput:
    """A layer and its input. `squares` and `peaks` are the sum of squares and the largest size of
    the taps, as [groups, outputs, inputs]. `sensitivity` is [groups, outputs, 1]."""

    summary: Summary
    squares: Tensor
    peaks: Tensor
    taps: int
    sensitivity: Tensor

    @classmethod
    def of(cls, summary: Summary, weight: Tensor, groups: int, sensitivity: Tensor) -> "LayerInput":
        taps = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        squares, peaks = taps.square().sum(3).double(), taps.abs().amax(3).double()
        return cls(summary, squares, peaks, taps.shape[3], sensitivity.view(groups, -1, 1).double())

    @cached_property
    def gain(self) -> Tensor:
        """What a unit of variance in each input channel costs."""
        return (self.sensitivity * self.squares).sum(1).ravel()

    @cached_property
    def variance(self) -> Tensor:
        return self.summary.values.var(1, correction=0).double()

    @property
    def spans(self) -> Tensor:
        return (self.summary.most - self.summary.least).double()

    def signal(self) -> float:
        """Return the output's variance in the measure of the costs, for independent inputs."""
        return float(self.gain @ self.variance)

    def grid_noise(self) -> float:
        """Return the cost of one 8-bit grid for all the input."""
        return float(self.gain.sum() * self.summary.full_grid(8).scale.double() ** 2 / 12)

    def least_grid_noise(self) -> float:
        """Return the cost of an 8-bit grid for each channel."""
        return float(self.gain @ (self.spans / _STEPS).square() / 12)

    def weight_noise(self) -> float:
        """Return the cost of 8-bit weights. None is further off than zero would be."""
        errors = (self.peaks.amax(2, True) / _LARGEST_CODE).square() / 12 * self.taps
        costs = self.sensitivity * errors.minimum(self.squares)
        return float(costs.sum(1).ravel() @ self.variance)

    def common_units(self, centred: bool) -> tuple[Tensor, Tensor]:
        """Return shifts and units. A channel with a share e of the greatest effect on the output
        gets √e of the input's grid, and its weights √e of theirs."""
        least, most, norm = self.summary.least, self.summary.most, self.gain.sqrt()
        shift = self.summary.values.mean(1) * centred
        reach = torch.maximum(most - shift, shift - least).double()
        effect = reach * norm
        # Nothing is known of a constant channel, so it gets the room of the greatest.
        share = (effect / effect.max()).clamp(min=_LEAST_EFFECT).where(most > least, 1)
        unit = (share.sqrt() * effect.max() / norm).where(norm > 0, reach).float()
        return shift, unit.where(unit.isfinite() & (unit > 0), 1)

    def converted(self, shift: Tensor, unit: Tensor) -> "LayerInput":
        columns = unit.view(len(self.squares), 1, -1).double()
        return replace(
            self,
            summary=self.summary.shifted(shift).divided(unit),
            squares=self.squares * columns.square(),
            peaks=self.peaks * columns,
        )
