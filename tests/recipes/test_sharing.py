import numpy as np
import pytest
from models import error, noise, parsed, weights

import halfbyte

DATA = noise(40, 3, 6, 6)
USES = 5


@pytest.fixture(scope="module")
def recurrent():
    """One weight at five depths. Its first row is so small that the biases decide its scale."""
    steps = "".join(
        f"r{n} = Relu(c{n}) c{n + 1} = Conv<pads=[1, 1, 1, 1]>(r{n}, k, b{n}) " for n in range(USES)
    )
    text = f"""g (float[N, 3, 6, 6] x) => (float[N, 4, 6, 6] y) {{
        c0 = Conv(x, first) {steps} y = Conv(c{USES}, last) }}"""
    shared = 1.4 * weights(32, 32, 3, 3)
    shared[0] *= 1e-6
    biases = {f"b{n}": 0.3 * noise(32, seed=n) for n in range(USES)}
    return parsed(text, k=shared, first=weights(32, 3, 1, 1), last=weights(4, 32, 1, 1), **biases)


def distinct_codes(model):
    return len({x.codes.tobytes() for x in model.layers.values() if x.codes.shape[2] == 3})


def test_a_weight_that_five_layers_share_is_stored_once(recurrent):
    result = halfbyte.quantize(recurrent, DATA, samples=32)
    assert distinct_codes(result) == 1
    assert len(result.content) < 32 * 32 * 9 + 5000
    assert error(result, recurrent, noise(8, 3, 6, 6, seed=1)) < 0.01
    assert all(layer.integer_kernel for layer in halfbyte.inspect(result).layers)
    limit = len(result.content) + 2000
    assert len(halfbyte.quantize(recurrent, DATA, samples=32, max_size=limit / 1e6).content) < limit


def test_a_width_that_the_user_asked_for_stays(recurrent):
    name = halfbyte.inspect(recurrent).layers[2].name
    result = halfbyte.quantize(recurrent, DATA, samples=32, keep={name: 5})
    np.testing.assert_array_equal(result.layers[name].bits, 5)


def test_inputs_in_different_units_come_before_sharing():
    text = """g (float[N, 3, 6, 6] x) => (float[N, 4, 6, 6] y) {
        a = Conv(x, first) u = Mul(a, units) b = Conv(u, k) v = Mul(b, units) c = Conv(v, k)
        w = Mul(c, units) d = Conv(w, k) y = Conv(d, last) }"""
    units = np.logspace(-3, 3, 96).reshape(-1, 1, 1)
    ends = {"first": weights(96, 3, 1, 1), "last": weights(4, 96, 1, 1)}
    model = parsed(text, k=weights(96, 96, 1, 1) / units, units=units, **ends)
    assert error(halfbyte.quantize(model, DATA, samples=32), model, DATA) < 0.02


def test_evolve_leaves_shared_codes_shared(recurrent):
    start = halfbyte.quantize(recurrent, DATA, samples=32, method="nearest")
    result = halfbyte.evolve(start, recurrent, DATA, samples=32, held_back=0)
    assert result.content != start.content
    assert distinct_codes(result) == distinct_codes(start) == 1
