"""A layer seen as a matrix product: rows of input patches times a weight matrix per group."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte.format.records import DENSE, TRANSPOSED
from halfbyte.format.winograd import is_plain_3x3
from halfbyte.graph.operators import pad
from halfbyte.onnxkit.nodes import attribute, constant, name_of, operand, padding, window


def as_rows(x: Tensor, axis: int | None) -> Tensor:
    """Return [positions, channels]. A tensor with no known channel axis is one channel."""
    return x.reshape(-1, 1) if axis is None else x.movedim(axis, -1).reshape(-1, x.shape[axis])


@dataclass(frozen=True)
class Layer:
    """A node in the form that `tidy` leaves."""

    node: ir.Node

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def weight(self) -> np.ndarray:
        return np.asarray(constant(self.node.inputs[1]))

    @property
    def bias(self) -> np.ndarray:
        return np.asarray(constant(self.node.inputs[2]))

    @property
    def axis(self) -> int:
        """The channel axis of both input and output."""
        return -1 if self.node.op_type == DENSE else 1

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def channels(self) -> int:
        return len(self.weight)

    @property
    def fan_in(self) -> int:
        return int(self.weight[0].size)

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    @property
    def transposed(self) -> bool:
        return self.node.op_type == TRANSPOSED

    def keeps_size(self, shape: tuple[int, ...]) -> bool:
        """Say whether this is a plain 3×3 convolution that pads an input of this shape by one."""
        plain = is_plain_3x3(self.node, self.kernel)
        return plain and padding(self.node, shape[2:], (3, 3)) == [(1, 1)] * 2

    def rescaled(
        self, inputs: np.ndarray | None, outputs: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and bias for channels that are divided by these factors."""
        weight, bias, taps = self.weight, self.bias, [1] * len(self.kernel)
        if outputs is not None:
            weight, bias = weight / outputs.reshape(-1, 1, *taps), bias / outputs
        if inputs is not None:
            columns = inputs.reshape(self.groups, -1).repeat(self.channels // self.groups, axis=0)
            weight = weight * columns.reshape(*columns.shape, *taps)
        return weight, bias

    def to_matrix(self, weight: Tensor) -> Tensor:
        """Return [groups, outputs, inputs], with columns in the order of `patches`."""
        return weight.movedim(1, -1).reshape(self.groups, -1, self.fan_in)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(self.channels, *self.kernel, -1).movedim(-1, 1)

    def patches(self, x: Tensor, positions: Tensor, fill: float = 0) -> Tensor:
        """Return the input under the given rows of the output, as [groups, rows, inputs]."""
        if not self.kernel:
            return as_rows(x, self.axis)[positions][None]
        x, windows = self._windows(x, fill)
        taps = windows[torch.unravel_index(positions, windows.shape[: len(self.kernel) + 1])]
        picked = x.index_select(
            0, taps.flatten(1).flip(1).ravel() if self.transposed else taps.ravel()
        )
        by_group = picked.view(len(positions), math.prod(self.kernel), self.groups, -1)
        return by_group.permute(2, 0, 1, 3).reshape(self.groups, len(positions), self.fan_in)

    def output_rows(self, x: Tensor) -> int:
        """Return how many positions the output has for this input."""
        if not self.kernel:
            return math.prod(x.shape[:-1])
        return math.prod(self._windows(x[:, :0], 0)[1].shape[: len(self.kernel) + 1])

    def _windows(self, x: Tensor, fill: float) -> tuple[Tensor, Tensor]:
        """Return the input's rows after one of padding, and the row under each output's taps.

        A ConvTranspose is a convolution, with its taps reversed, of an input spread out by its
        strides.
        """
        rank, places = len(self.kernel), (len(x), *x.shape[2:])
        strides, dilations = (window(self.node, name, rank) for name in ("strides", "dilations"))
        spans = [(size - 1) * step + 1 for size, step in zip(self.kernel, dilations, strict=True)]
        pairs = padding(self.node, x.shape[2:], self.kernel)
        rows = x.movedim(1, -1).flatten(0, -2)
        index = torch.arange(1, len(rows) + 1, device=x.device).view(places)
        if self.transposed:
            sides = [(n - 1) * stride + 1 for n, stride in zip(places[1:], strides, strict=True)]
            spread = index.new_zeros(len(x), *sides)
            spread[:, *(slice(None, None, stride) for stride in strides)] = index
            ends = zip(
                spans, pairs, attribute(self.node, "output_padding", [0] * rank), strict=True
            )
            pairs = [(n - 1 - before, n - 1 - after + more) for n, (before, after), more in ends]
            index, strides = spread, [1] * rank
        index = pad(index, pairs)
        for axis in range(rank):
            index = index.unfold(axis + 1, spans[axis], strides[axis])[..., :: dilations[axis]]
        return torch.cat([rows.new_full((1, rows.shape[1]), fill), rows]), index
