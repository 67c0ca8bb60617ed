"""Models of tokens and of signals."""

import numpy as np
import torch
from models import error, exported, parsed, run
from quickly import quick
from torch import nn

import halfbyte

RNG = np.random.default_rng(0)


def test_matmul_on_tokens_and_a_batch_size_that_is_built_in():
    model = parsed(
        """g (float[2,6,16] x) => (float[6,2,8] y) {
            t = Transpose<perm=[1,0,2]>(x) a = MatMul(t, w1) b = Add(a, bias) c = Gelu(b)
            d = MatMul(c, w2) e = Relu(d) y = MatMul(e, w3) }""",
        w1=RNG.normal(size=(16, 24)),
        bias=RNG.normal(size=24),
        w2=RNG.normal(size=(24, 12)),
        w3=RNG.normal(size=(12, 8)),
    )
    samples = RNG.normal(size=(63, 6, 16)).astype("f4")
    result = halfbyte.quantize(model, samples, weights=6)
    assert [x.integer_kernel for x in halfbyte.inspect(result).layers] == [True] * 3
    assert error(result, model, samples[:2]) < 0.01
    np.testing.assert_array_equal(
        run(halfbyte.export(result), samples[:2]), run(result, samples[:2])
    )


def test_one_dimensional_sensor_models():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv1d(4, 16, 5), nn.ReLU(), nn.Conv1d(16, 16, 3, 2), nn.ReLU(), nn.Conv1d(16, 4, 3)
    )
    signals = RNG.normal(size=(80, 4, 40)).cumsum(2).astype("f4")
    result = quick(module, signals[:60])
    assert all(layer.integer_kernel for layer in halfbyte.inspect(result).layers)
    assert error(result, exported(module, (4, 40)), signals[60:]) < 0.01
