"""The default method: what it gains over rounding, and the widths and layers it serves."""

import numpy as np
import pytest
import torch
from models import Residual, error, exported, pictures, settled
from quickly import quick
from torch import nn

import halfbyte
from halfbyte.recipes import layer_problem

UNSEEN = pictures(64, seed=1)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
@pytest.mark.parametrize("activations", [8, 4])
def test_auto_beats_nearest_on_integer_kernels(activation, activations):
    model = exported(settled(Residual, activation))
    auto = quick(model, activations=activations)
    nearest = quick(model, activations=activations, method="nearest", allow_collapse=True)
    assert error(auto, model, UNSEEN) < 0.5 * error(nearest, model, UNSEEN)
    for result in (auto, nearest):
        assert all(layer.integer_kernel for layer in halfbyte.inspect(result).layers)


def test_moving_bits_pays_and_grows_no_total(mixed):
    model, moved = mixed
    options = {"samples": 64, "weights": 3, "activations": 4, "allow_collapse": True}
    uniform = halfbyte.quantize(model, pictures(96), allocation=False, **options)
    nearest = halfbyte.quantize(model, pictures(96), method="nearest", **options)
    assert any(len(set(layer.bits)) > 1 for layer in moved.layers.values())
    assert len(moved.content) <= len(nearest.content)
    assert error(moved, model, UNSEEN) < error(uniform, model, UNSEEN)
    inner = halfbyte.inspect(moved).layers[1:-1]
    channels = {"left.1": 32, "mix": 40}
    sizes = [next((n for k, n in channels.items() if k in x.name), 128) for x in inner]
    assert np.dot(sizes, [x.input_bits for x in inner]) <= 4 * sum(sizes)


def test_narrow_activations_keep_3x3_layers_within_winograd_range(residual, mixed):
    doubled = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
    for result in (mixed[1], quick(residual, weights=5, activations=6)):
        for info in halfbyte.inspect(result).layers[1:3]:
            codes = result.layers[info.name].codes
            assert np.abs(doubled @ codes @ doubled.T).max() <= 127
            assert np.abs(codes).max() <= 127 // 9 and info.input_bits <= 6


@pytest.mark.parametrize("method", ["auto", "nearest", "aciq"])
def test_dead_channels_and_tiny_filters_with_a_large_bias(method):
    module = settled(Residual)
    with torch.no_grad():
        conv = module.body[1]
        conv.weight[0], conv.weight[1], conv.bias[1] = 0, 1e-25, 3.0
        module.left[0][1].weight[:4] = module.left[0][1].bias[:4] = 0
        module.right[1].weight[:] = module.right[1].bias[:] = 0
    model = exported(module)
    assert error(quick(model, method=method, weights=7), model, UNSEEN) < 0.005


def test_layers_too_wide_for_a_whole_hessian(residual, monkeypatch):
    monkeypatch.setattr(layer_problem, "WIDEST", 60)
    assert error(quick(residual), residual, UNSEEN) < 0.01
