"""The paper's method, step by step."""

import numpy as np
import onnx
from models import error, pictures
from quickly import quick

import halfbyte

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
