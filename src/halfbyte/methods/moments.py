"""The least-squares problem of one layer: what it reads, against what it should write."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.backends import mkldnn

_BLOCK = 192
_LEAST_PRODUCTS = 1 << 24
_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512" and mkldnn.is_available()


def _products(a: Tensor, b: Tensor) -> Tensor:
    """Return aᵀ·b by group. On AMD's processors torch's own product leaves AVX-512 unused, and
    oneDNN's takes half as long."""
    large = a[0].numel() * b.shape[2] >= _LEAST_PRODUCTS
    if not (_WIDE_VECTORS and large and a.is_cpu and len(a) == 1):
        return a.mT @ b
    # Any but a dense matrix would get its reference kernel, which is a thousand times slower.
    linear = torch.ops.mkldnn._linear_pointwise
    return linear(a[0].T, b[0].contiguous().T, None, "none", [], "")[None]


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
        self._cross += _products(targets, inputs)
        for start in range(0, inputs.shape[2], _BLOCK):  # The lower triangle is half the work.
            stop = start + _BLOCK
            self._gram[:, start:stop, :stop] += _products(
                inputs[..., start:stop], inputs[..., :stop]
            )

    def moments(self) -> Moments:
        x, y = (total / self._rows for total in self._sums)
        gram = self._gram.tril_().div_(self._rows)
        gram += gram.tril(-1).mT
        covariance = gram.baddbmm_(x[..., None], x[:, None], alpha=-1)
        cross = self._cross.div_(self._rows).baddbmm_(y[..., None], x[:, None], alpha=-1)
        means = (shift + origin[:, 0] for shift, origin in zip((x, y), self._origins, strict=True))
        return Moments(self._rows, *means, covariance, cross)  # type: ignore[call-arg]


def window_moments(maps: Tensor, targets: Tensor) -> Moments:
    """Return the moments of every zero-padded 3×3 patch of `maps`, without forming the patches.

    Both tensors are [height, width, samples, channels], with sides of 3 or more. Two taps meet the
    same products as any other two that lie as far apart, except along the borders. So H's 45
    distinct blocks are sums of 13 displacements' products over 9 zones.
    """
    height, width, samples, channels = maps.shape
    rows, taps = height * width * samples, list(itertools.product((-1, 0, 1), repeat=2))

    def pair(moved: Tensor, step: tuple[int, ...], ys: range, xs: range) -> Tensor:
        """Return Σ moved[p]ᵀ·maps[p + step] over the positions p of a zone."""
        top, bottom = max(ys.start, -step[0]), min(ys.stop, height - step[0])
        left, right = max(xs.start, -step[1]), min(xs.stop, width - step[1])
        bottom, right = max(top, bottom), max(left, right)
        there = maps[top + step[0] : bottom + step[0], left + step[1] : right + step[1]]
        here = moved[top:bottom, left:right]
        return _products(here.flatten(0, 2)[None], there.flatten(0, 2)[None])[0]

    # Each zone is keyed by the tap offset that never reads it.
    zones = [{1: range(1), 2: range(1, n - 1), -1: range(n - 1, n)} for n in (height, width)]
    gram = maps.new_zeros(9, channels, 9, channels)
    for step in (s for s in itertools.product(range(3), range(-2, 3)) if s >= (0, 0)):
        for (blind_y, ys), (blind_x, xs) in itertools.product(*(z.items() for z in zones)):
            product = pair(maps, step, ys, xs)
            for first, (y, x) in enumerate(taps):
                if (other := (y + step[0], x + step[1])) in taps and y != blind_y and x != blind_x:
                    gram[first, :, taps.index(other)] += product
    for first, second in itertools.combinations(range(9), 2):
        gram[second, :, first] = gram[first, :, second].T
    target_mean = targets.mean((0, 1, 2))
    centred = torch.cat([targets - target_mean, torch.ones_like(targets[..., :1])], 3)
    sums = torch.cat([pair(centred, tap, range(height), range(width)) for tap in taps], 1) / rows
    mean = sums[-1]
    covariance = gram.view(len(mean), -1).div_(rows).addr_(mean, mean, alpha=-1)
    return Moments(rows, mean[None], target_mean[None], covariance[None], sums[None, :-1])
