"""The least-squares problem of one layer: what it reads, against what it should write."""

from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK = 384


@dataclass(frozen=True)
class Moments:
    """Centred moments by group, of inputs x [groups, inputs] and targets y [groups, outputs]."""

    rows: int
    input_mean: Tensor
    target_mean: Tensor
    covariance: Tensor  # E[x·xᵀ], the H of the docs
    cross: Tensor  # E[y·xᵀ]


class MomentSums:
    """Gathers `Moments` from blocks of rows."""

    def __init__(self) -> None:
        self._rows = 0

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        """Add [groups, rows, inputs] and [groups, rows, outputs]; both are used up."""
        if not self._rows:
            # Summing around the first block's mean keeps float32 from cancelling.
            self._origins = inputs.mean(1, keepdim=True), targets.mean(1, keepdim=True)
            self._sums = [torch.zeros_like(origin[:, 0]) for origin in self._origins]
            groups, _, width = inputs.shape
            self._gram = inputs.new_zeros(groups, width, width)
            self._cross = inputs.new_zeros(groups, targets.shape[2], width)
        self._rows += inputs.shape[1]
        for block, origin, total in zip((inputs, targets), self._origins, self._sums, strict=True):
            total += block.sub_(origin).sum(1)
        self._cross.baddbmm_(targets.mT, inputs)
        for start in range(0, inputs.shape[2], _BLOCK):  # The lower triangle is half the work.
            stop = start + _BLOCK
            self._gram[:, start:stop, :stop] += inputs[..., start:stop].mT @ inputs[..., :stop]

    def moments(self) -> Moments:
        x, y = (total / self._rows for total in self._sums)
        gram = self._gram.tril_().div_(self._rows)
        gram += gram.tril(-1).mT
        covariance = gram.baddbmm_(x[..., None], x[:, None], alpha=-1)
        cross = self._cross.div_(self._rows).baddbmm_(y[..., None], x[:, None], alpha=-1)
        means = (shift + origin[:, 0] for shift, origin in zip((x, y), self._origins, strict=True))
        return Moments(self._rows, *means, covariance, cross)  # type: ignore[call-arg]
