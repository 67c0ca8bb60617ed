"""Gradients of scales, biases and ranges, at little more than the cost of the input's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfbyte._support.jit import in_threads, kernel
from halfbyte.methods.grid import Grid, nearest_step

_RUN = 4096  # Sums are taken over runs of this length, whatever the number of threads.


def snap(grid: Grid, values: Tensor) -> Tensor:
    """`Grid.snap`, with one pass through memory each way where torch would take a dozen."""
    plain = values.is_cpu and values.dtype == torch.float32 and grid.scale.ndim == 0
    if plain and torch.is_grad_enabled():
        return _Snap.apply(values, grid.scale, grid.low, grid.high)
    return grid.snap(values)


class _Snap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, *fields: Tensor) -> Tensor:
        context.save_for_backward(values, *fields)
        return Grid(*fields).snap(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        values, *fields = context.saved_tensors
        order = sorted(range(values.ndim), key=lambda axis: -values.stride()[axis])
        x, g = (side.detach().permute(order).contiguous() for side in (values, gradient))
        passed, threads = torch.empty_like(x), torch.get_num_threads() if x.numel() >> 20 else 1
        sums = np.zeros(-(-x.numel() // _RUN), np.float32)
        arrays = (side.numpy().ravel() for side in (x, g, passed))
        numbers = (np.float32(field.item()) for field in fields)
        in_threads(_snap_backward, len(sums), threads, *arrays, *numbers, sums)
        return passed.permute(np.argsort(order).tolist()), torch.tensor(sums.sum()), None, None


@kernel
def _snap_backward(
    start: int,
    stop: int,
    values: np.ndarray,
    gradient: np.ndarray,
    passed: np.ndarray,
    scale: float,
    low: float,
    high: float,
    sums: np.ndarray,
) -> None:
    """The scale's derivative is the rounding error in steps, or the end's step where it clips."""
    for run in range(start, stop):
        own = slice(run * _RUN, (run + 1) * _RUN)
        x, g, out, total = values[own], gradient[own], passed[own], np.float32(0)
        for k in range(len(x)):
            exact = x[k] / scale
            step = nearest_step(exact, low, high)
            inside = np.float32(step == np.rint(exact))
            out[k] = g[k] * inside
            total += g[k] * (step - exact * inside)
        sums[run] = total


class ChannelTap(torch.autograd.Function):
    """Passes on a layer's output y = scale · sums + bias, and takes the gradients of `scale` and
    `bias` from y's. That spares the gradient of the weight, which costs a convolution."""

    @staticmethod
    def forward(context: Any, output: Tensor, scale: Tensor, bias: Tensor, axis: int) -> Tensor:
        context.save_for_backward(output, scale, bias)
        context.axis = axis
        return output.view_as(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        output, scale, bias = context.saved_tensors
        g, y = (x.movedim(context.axis, -1).reshape(-1, len(bias)) for x in (gradient, output))
        shift = g.sum(0)
        stretch = ((g * y).sum(0) - bias * shift) / scale
        return gradient, stretch.sum_to_size(scale.shape), shift, None
