"""ONNX operators in torch. One that is missing here, or returns None, runs in ONNX Runtime."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.format.records import DENSE, LAYER_OPERATORS, TRANSPOSED, swap_channels
from halfbyte.onnxkit.nodes import attribute, is_op, padding, window

MOST_SPATIAL_AXES = 3
_LARGEST_KERNEL = 1 << 24
_FLOATS = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}


def pad(x: Tensor, pairs: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """Pad the last axes of `x`."""
    return functional.pad(x, [side for pair in reversed(pairs) for side in pair], value=value)


def channels_last(x: Tensor) -> Tensor:
    """Return `x` in the memory layout that convolves fastest and makes each position one row."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def laid_out(constant: Tensor) -> Tensor:
    """Return a constant ready for use. The largest are dense layers, which need no copy."""
    return channels_last(constant) if constant.numel() <= _LARGEST_KERNEL else constant


def _conv(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if (rank := weight.ndim - 2) > MOST_SPATIAL_AXES:
        return None
    pairs = padding(node, x.shape[2:], weight.shape[2:])
    if any(before != after for before, after in pairs):
        x, pairs = pad(x, pairs), [(0, 0)] * rank
    strides, dilations = window(node, "strides", rank), window(node, "dilations", rank)
    convolve = getattr(functional, f"conv{rank}d")
    sides = [before for before, _ in pairs]
    groups = attribute(node, "group", 1)
    if x.shape[1:] == weight.shape[1:] and not any(sides) and max(dilations) == 1:
        # A dense layer in disguise. As a convolution, its weights would be copied at every call.
        rows = functional.linear(x.flatten(1), weight.flatten(1), bias)
        return rows.view(*rows.shape, *[1] * rank)
    return convolve(channels_last(x), weight, bias, strides, sides, dilations, groups)


def _transposed(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rank, groups = weight.ndim - 2, attribute(node, "group", 1)
    strides, dilations = window(node, "strides", rank), window(node, "dilations", rank)
    convolve = getattr(functional, f"conv_transpose{rank}d")
    whole = convolve(x, swap_channels(weight, groups), None, strides, 0, 0, groups, dilations)
    extras = attribute(node, "output_padding", [0] * rank)
    pairs = zip(padding(node, x.shape[2:], weight.shape[2:]), extras, strict=True)
    cropped = pad(whole, [(-before, extra - after) for (before, after), extra in pairs])
    return cropped + bias.view(-1, *[1] * rank)


def _cast(node: ir.Node, x: Tensor) -> Tensor | None:
    wanted = _FLOATS.get(attribute(node, "to"))
    return x.to(wanted).view_as(x) if wanted and x.dtype in _FLOATS.values() else None


def _resize(
    node: ir.Node,
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor | None:
    """Only the usual upsampling: repeating each position a whole number of times, or bilinear."""
    if sizes is not None and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
        factors = [new / old for new, old in zip(sizes.tolist(), x.shape, strict=False)]
    else:
        factors = [] if scales is None else scales.tolist()
    whole = all(factor.is_integer() for factor in factors)
    if len(factors) != x.ndim or min(factors) < 1 or "axes" in node.attributes:
        return None
    mode = attribute(node, "mode", "nearest")
    frame = attribute(node, "coordinate_transformation_mode", "half_pixel")
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    centred = frame in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    if whole and mode == "nearest" and (centred or (frame, rounding) == ("asymmetric", "floor")):
        for axis, factor in enumerate(factors):
            x = x.repeat_interleave(int(factor), axis) if factor > 1 else x
        return x.view_as(x)
    known = frame in ("half_pixel", "pytorch_half_pixel", "align_corners")
    known &= whole or sizes is not None  # Other factors leave part of a position over.
    if mode != "linear" or not known or factors[:-2] != [1, 1] or attribute(node, "antialias"):
        return None
    size = [round(factor * side) for factor, side in zip(factors[2:], x.shape[2:], strict=True)]
    return functional.interpolate(x, size, mode="bilinear", align_corners=frame == "align_corners")


def _pad(
    node: ir.Node, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor | None:
    if attribute(node, "mode", "constant") != "constant" or axes is not None or pads.min() < 0:
        return None
    return pad(x, pads.reshape(2, -1).T.tolist(), 0 if value is None else value.item())


def _depth_to_space(node: ir.Node, x: Tensor) -> Tensor:
    side = attribute(node, "blocksize")
    if attribute(node, "mode", "DCR") == "DCR":
        x = x.unflatten(1, (side * side, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, side)


def _pool(node: ir.Node, x: Tensor) -> Tensor | None:
    kernel = attribute(node, "kernel_shape")
    rank = len(kernel)
    pairs, strides = padding(node, x.shape[2:], kernel), window(node, "strides", rank)
    native = all(a == b and 2 * a <= size for (a, b), size in zip(pairs, kernel, strict=True))
    ceil, sides = bool(attribute(node, "ceil_mode")), [before for before, _ in pairs]
    fits = min(sides) >= 0 and all(n >= k for n, k in zip(x.shape[2:], kernel, strict=True))
    plain = len(node.outputs) == max(window(node, "dilations", rank)) == 1
    if not (fits and plain) or rank > MOST_SPATIAL_AXES:
        return None
    if node.op_type == "AveragePool":
        counted = bool(attribute(node, "count_include_pad"))
        average = getattr(functional, f"avg_pool{rank}d")
        return average(x, kernel, strides, sides, ceil, counted) if native else None
    if not native:
        if ceil:
            return None
        x, sides = pad(x, pairs, -math.inf), [0] * rank
    return getattr(functional, f"max_pool{rank}d")(x, kernel, strides, sides, ceil_mode=ceil)


def _gemm(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    plain = set(node.attributes) == {"transB"} and attribute(node, "transB")
    by_column = bias is None or bias.shape == weight.shape[:1]
    return functional.linear(x, weight, bias) if plain and by_column else None


def _clip(node: ir.Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Any:
    limits = torch.finfo(x.dtype)
    least = limits.min if low is None else low.item()
    most = limits.max if high is None else high.item()
    return functional.hardtanh(x, least, most) if least < most else None


def _hard_sigmoid(node: ir.Node, x: Tensor) -> Tensor:
    line = x * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5)
    return functional.hardtanh(line, 0, 1)


def _reshape(node: ir.Node, x: Tensor, shape: Tensor) -> Tensor:
    copy = not attribute(node, "allowzero")
    return x.reshape(
        [x.shape[i] if copy and not n else n for i, n in enumerate(shape.ravel().tolist())]
    )


def _flatten(node: ir.Node, x: Tensor) -> Tensor:
    axis = attribute(node, "axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _unsqueeze(node: ir.Node, x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in axes.ravel().tolist()):
        x = x.unsqueeze(axis)
    return x


def _squeeze(node: ir.Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes.ravel().tolist())


def _gather(node: ir.Node, x: Tensor, index: Tensor) -> Tensor:
    axis = attribute(node, "axis", 0) % x.ndim
    picked = x.index_select(axis, index.ravel() % x.shape[axis])
    return picked.reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def _slice(node: ir.Node, x: Tensor, *bounds: Tensor | None) -> Tensor | None:
    starts, ends, axes, steps = (
        None if b is None else b.tolist() for b in (*bounds, None, None)[:4]
    )
    assert starts is not None and ends is not None
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[i], min(ends[i], x.shape[axis]), steps[i] if steps else 1)
    return None if steps and min(steps) < 0 else x[tuple(index)]


def _split(node: ir.Node, x: Tensor, sizes: Tensor | None = None) -> Sequence[Tensor]:
    axis = attribute(node, "axis", 0)
    return x.split(
        -(-x.shape[axis] // len(node.outputs)) if sizes is None else sizes.tolist(), axis
    )


def _mean(node: ir.Node, x: Tensor, axes: Tensor | None = None) -> Tensor | None:
    if axes is None:
        return None
    return x.mean(
        sorted(set((axes.ravel() % x.ndim).tolist())), bool(attribute(node, "keepdims", 1))
    )


def _batch_norm(node: ir.Node, x: Tensor, *terms: Tensor) -> Tensor | None:
    gamma, beta, mean, variance = terms
    epsilon = attribute(node, "epsilon", 1e-5)
    if x.ndim < 2 or epsilon <= 0 or mean.requires_grad or variance.requires_grad:
        return None
    return functional.batch_norm(x, mean, variance, gamma, beta, eps=epsilon)


def _layer_norm(node: ir.Node, x: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Any:
    shape = x.shape[attribute(node, "axis", -1) :]
    if len(node.outputs) > 1 or any(
        term.shape != shape for term in (gamma, beta) if term is not None
    ):
        return None
    return functional.layer_norm(x, shape, gamma, beta, attribute(node, "epsilon", 1e-5))


def _is_plain_grid(scale: Tensor, zero: Tensor) -> bool:
    return not scale.ndim and scale.dtype == torch.float32 and zero.dtype == torch.uint8


def _quantize(node: ir.Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Any:
    if zero is None or not _is_plain_grid(scale, zero):
        return None
    return (x / scale).round_().add_(zero).clamp_(0, 255).to(torch.uint8)


def _dequantize(node: ir.Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Any:
    return (x.float() - zero) * scale if zero is not None and _is_plain_grid(scale, zero) else None


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda node, a, b: a + b,
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": lambda node, *parts: torch.cat(parts, attribute(node, "axis")),
    "Conv": _conv,
    DENSE: lambda node, x, weight, bias: functional.linear(x, weight, bias),
    "DepthToSpace": _depth_to_space,
    "DequantizeLinear": _dequantize,
    "Div": lambda node, a, b: a / b,
    "Erf": lambda node, x: x.erf(),
    "Flatten": _flatten,
    "Gather": _gather,
    "Gelu": lambda node, x: functional.gelu(x, approximate=attribute(node, "approximate", "none")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda node, x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": _hard_sigmoid,
    "Identity": lambda node, x: x.view_as(x),  # A view, to have a gradient of its own.
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda node, x: functional.leaky_relu(x, attribute(node, "alpha", 0.01)),
    "LogSoftmax": lambda node, x: x.log_softmax(attribute(node, "axis", -1)),
    "MatMul": lambda node, a, b: a @ b,
    "MaxPool": _pool,
    "Mul": lambda node, a, b: a * b,
    "Pad": _pad,
    "PRelu": lambda node, x, slope: torch.where(x < 0, x * slope, x),
    "QuantizeLinear": _quantize,
    "ReduceMean": _mean,
    "Relu": lambda node, x: x.relu(),
    "Reshape": _reshape,
    "Resize": _resize,
    "Sigmoid": lambda node, x: x.sigmoid(),
    "Slice": _slice,
    "Softmax": lambda node, x: x.softmax(attribute(node, "axis", -1)),
    "Split": _split,
    "Squeeze": _squeeze,
    "Sub": lambda node, a, b: a - b,
    "Tanh": lambda node, x: x.tanh(),
    "Transpose": lambda node, x: x.permute(attribute(node, "perm") or [*range(x.ndim)][::-1]),
    TRANSPOSED: _transposed,
    "Unsqueeze": _unsqueeze,
}


def run_in_torch(node: ir.Node, inputs: Sequence[Any]) -> Sequence[Tensor] | None:
    """Return the node's outputs, or None if they are ONNX Runtime's to compute.

    It and torch differ on integers, which wrap or divide otherwise, and on empty tensors.
    """
    if is_op(node, "Resize"):  # Older files give an empty tensor for an operand they leave out.
        inputs = [inputs[0], *(x if x is not None and x.numel() else None for x in inputs[1:])]
    given = [x for x in inputs if x is not None]
    if not is_op(node, *_OPERATORS) or not all(isinstance(x, Tensor) for x in given):
        return None
    types = {given[0].dtype, *(x.dtype for x in given if x.is_floating_point())}
    if types != {torch.float32} and not is_op(node, "Cast", "DequantizeLinear"):
        return None
    if not is_op(node, *LAYER_OPERATORS) and not all(x.numel() for x in given):
        return None
    result = _OPERATORS[node.op_type](node, *inputs)
    return [result] if isinstance(result, Tensor) else result
