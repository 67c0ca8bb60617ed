"""The paper's method, step by step."""

import numpy as np
import onnx
import pytest
import torch
from models import error, exported, pictures
from quickly import quick
from torch import nn

import halfbyte
from halfbyte.methods.aciq import clipping_pays

UNSEEN = pictures(64, seed=1)


def test_each_of_the_papers_methods_helps(residual):
    def loss(weights, activations, *on):
        steps = {step: step in on for step in ("clipping", "allocation", "correction")}
        bits = {"weights": weights, "activations": activations}
        result = quick(residual, method="aciq", allow_collapse=True, **bits, **steps)
        assert not any(layer.integer_kernel for layer in halfbyte.inspect(result).layers)
        inner = list(result.layers.values())[1:-1]
        assert all(layer.bits.mean() == weights for layer in inner)
        return error(result, residual, UNSEEN)

    assert loss(8, 3, "clipping") < loss(8, 3) > loss(8, 3, "allocation")
    assert loss(3, 8, "correction") < loss(3, 8)


def test_the_papers_allocation_follows_its_rule_and_lowers_the_weight_error(residual):
    options = {"method": "aciq", "activations": 32, "correction": False, "allow_collapse": True}
    moved, uniform = (quick(residual, allocation=x, **options).layers for x in (True, False))
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in residual.graph.initializer}
    inner = [node for node in residual.graph.node if node.op_type == "Conv"][1:]
    ratios = []
    for node in inner:
        exact, bits = stored[node.input[1]], moved[node.name].bits
        # One constant c gives every width as round(⅔·log2 range + c), short of the limits.
        excess = bits - 2 / 3 * np.log2(np.ptp(exact.reshape(len(exact), -1), axis=1))
        assert excess[bits > 2].max() - excess[bits < 8].min() < 1.001
        assert bits.mean() == 4 and set(uniform[node.name].bits) == {4}
        ours, plain = (np.square(x[node.name].weight() - exact).sum() for x in (moved, uniform))
        ratios.append(ours / plain)
    assert max(ratios) < 1.1 and np.mean(ratios) < 0.7


def test_a_tensor_with_heavy_tails_is_not_clipped():
    torch.manual_seed(0)
    laplace = torch.distributions.Laplace(0.0, 1.0).sample((4, 20000))
    heavy = laplace.where(torch.rand(laplace.shape) > 0.02, laplace.sign() * 12)
    for relu in (False, True):
        pays = [
            clipping_pays(x, x.amin(1), x.amax(1), torch.full((4,), 3), relu)
            for x in (laplace, heavy)
        ]
        assert pays == [True, False]


@pytest.mark.parametrize(("rank", "restored"), [(64, True), (1, False)])
def test_variance_is_restored_unless_that_only_shrinks_the_signal(rank, restored):
    """Layers of low rank filter out the noise of those before them, but not their shrinkage."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 1), *(nn.Conv2d(64, 64, 1, bias=False) for _ in range(12))]
    bases = [nn.init.orthogonal_(torch.empty(64, rank)) for _ in layers]
    for layer, before, after in zip(layers[1:], bases, bases[1:], strict=False):
        layer.weight.data = (after @ before.T)[..., None, None]
    model = exported(nn.Sequential(*layers))
    options = {"weights": 3, "activations": 32, "allocation": False, "allow_collapse": True}
    ours = list(quick(model, method="aciq", **options).layers.values())[1].weight()[..., 0, 0]
    exact = layers[1].weight.detach().numpy()[..., 0, 0]
    np.testing.assert_allclose(ours.mean(1), exact.mean(1), atol=1e-5)
    assert np.allclose(ours.std(1), exact.std(1), rtol=1e-3) == restored
