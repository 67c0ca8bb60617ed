"""Between the tensors that methods work on and the records that files hold."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from halfbyte.format.constants import has_coded_output, in_half_precision
from halfbyte.format.records import ActivationGrid, QuantizedLayer
from halfbyte.graph.layers import Layer
from halfbyte.methods.grid import MIN_SCALE, Grid
from halfbyte.onnxkit.nodes import after_clamp, name_of

_BIAS_STEPS = 2**30  # Half of int32; the other half is for the sum of products.
_HALF_ERROR = 2.0**-11  # Relative, of rounding to 11 significant bits.


def grid_record(grid: Grid) -> ActivationGrid:
    bits = torch.log2(grid.high - grid.low + 1).round()
    scale, zero, width = (x.numpy(force=True) for x in (grid.scale, -grid.low, bits))
    return ActivationGrid(scale, zero.astype(np.uint8), width.astype(np.uint8))


def integer_input(grids: Mapping[str, ActivationGrid], layer: Layer) -> ActivationGrid | None:
    """Return the grid of the layer's input, if the layer gets an integer kernel."""
    coded = name_of(after_clamp(layer.output)) in grids
    suits = not layer.transposed and (coded or layer.node.op_type != "Conv")
    return grids.get(name_of(layer.input)) if suits else None


def least_scale(bias: Tensor, input_grid: ActivationGrid | None) -> Tensor:
    """Return the smallest weight scale at which `bias` still fits an int32."""
    if input_grid is None:
        return torch.full_like(bias, MIN_SCALE)
    return (bias.abs() / (float(input_grid.scale) * _BIAS_STEPS)).clamp(min=MIN_SCALE)


def layer_record(
    codes: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    input_grid: ActivationGrid | None,
    offset: Tensor | None = None,
) -> QuantizedLayer:
    """Return a layer's record. With an `input_grid`, its bias suits integer kernels.

    Scales by channel are rounded to half precision, and so is the bias of a coded output. A float
    output may hold channels of any size side by side, so there the scales stay as they are if the
    smallest would lose more than the others. They also stay if an `offset` was made for them.
    """
    scales, biases = (
        x.numpy(force=True) for x in (scale.ravel() if scale.ndim else scale, bias.ravel())
    )
    record = QuantizedLayer(
        codes.to(torch.int8).contiguous().numpy(force=True),
        bits.ravel().to(torch.uint8).numpy(force=True),
        scales,
        biases if input_grid is None else np.zeros(len(biases), np.int32),
        None if offset is None else offset.ravel().numpy(force=True),
    )
    coded, halves = has_coded_output(record), in_half_precision(scales)
    if scales.ndim and offset is None and (coded or np.allclose(halves, scales, _HALF_ERROR, 0)):
        record = replace(record, scale=halves)
    if input_grid is None:
        return record
    steps = np.rint(biases / (input_grid.scale * record.scale).astype(np.float64))
    steps = steps.clip(-1.5 * _BIAS_STEPS, 1.5 * _BIAS_STEPS).astype(np.int32)
    return replace(record, bias=in_half_precision(steps) if coded else steps)
