"""Each layer gets the width that was asked for."""

import numpy as np
import pytest
import torch
from models import Residual, settled
from quickly import quick
from torch import nn

import halfbyte


@pytest.mark.parametrize("bits", range(2, 9))
def test_widths_mean_what_they_say(residual, bits):
    result = quick(residual, weights=bits, activations=bits, method="nearest", allow_collapse=True)
    layers = halfbyte.inspect(result).layers
    expected = [8, *[bits] * 6, 8]
    assert [x.weight_bits for x in layers] == [x.input_bits for x in layers] == expected
    for layer, width in zip(result.layers.values(), expected, strict=True):
        assert max(-(2 ** (width - 1)), -63) <= layer.codes.min() < layer.codes.max()
        assert layer.codes.max() <= min(2 ** (width - 1) - 1, 63)
    assert len(result.content) < sum(layer.bytes for layer in layers) + 9000


def test_keep_overrides_layers_by_name(residual):
    result = quick(residual, keep={"body": 6, "*/mix/*": 32, "head": 5})
    found = {layer.name.split("/")[1]: layer for layer in halfbyte.inspect(result).layers}
    assert [found[name].weight_bits for name in ("body", "mix", "head")] == [6, 32, 5]
    assert not found["mix"].integer_kernel


def test_onnx_runtime_does_not_round_a_layer_that_is_kept_float(residual):
    result = quick(residual, keep={"body.0": 32}, method="nearest")
    kernels = [layer.integer_kernel for layer in halfbyte.inspect(result).layers]
    assert kernels == [True, False, *[True] * 6]


def test_a_large_last_layer_is_packed_in_seven_bits_with_the_same_codes():
    torch.manual_seed(0)
    module = settled(Residual, width=64)
    module.head[2] = nn.Linear(32, 2000)
    last = list(quick(module).layers.values())[-1]
    assert set(last.bits) == {7} and np.abs(last.codes).max() == 63
