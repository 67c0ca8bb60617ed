"""Outputs of which nothing more is known. Each is weighed against its own variance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from halfbyte.tasks.task import Columns, Task

if TYPE_CHECKING:
    from torch import Tensor


class Signal(Task):
    """A point is squared error of 1% of the variance."""

    distance = metric = "noise"
    unit = "% of the output's variance to error"

    @classmethod
    def recognise(cls, outputs: Sequence[np.ndarray], samples: int) -> Self:
        return cls()

    def probe(self, output: Tensor, noise: Tensor) -> Tensor:
        size = output[0].numel() if output.ndim else 1
        spread = output.detach().std(correction=0) if size > 1 else output.detach().abs().mean()
        return (noise * output).sum() / (spread * size**0.5 + 1e-12)

    def points(self, columns: Columns, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        return -100 * columns["noise"], np.zeros_like(columns["noise"])
