"""Each kernel against int64 arithmetic or ONNX Runtime. `test_targets` repeats these on others."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from models import run
from qdq import built, grid, layer, pair

from halfbyte import Engine
from halfbyte.engine import selection


def native(model, x, threads=1):
    """Return the output, and the kernels that made it."""
    engine = Engine(model, threads, everywhere=True)
    kernels = {step.kernel for step in engine.profile({"x": x}, 1)}
    assert kernels and "ONNX Runtime" not in kernels
    return engine.run(None, {"x": x})[0], kernels


def convolved(x, codes, groups, strides, dilations, pads):
    x = np.pad(x.astype(np.int64), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    spans = [(k - 1) * d + 1 for k, d in zip(codes.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    pairs = zip(np.split(windows, groups, 1), np.split(codes.astype(np.int64), groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *pair) for pair in pairs], 1)


def drawn(rng, low, high, shape, style):
    """Uniform codes, only the two extremes, or one extreme everywhere."""
    if style == "uniform":
        return rng.integers(low, high + 1, shape)
    return rng.choice([low, high], shape if style == "extremes" else 1) + np.zeros(shape, int)


STYLES = st.sampled_from(["uniform", "extremes", "constant"])


def check_accumulators(data, codes_shape, groups, strides, dilations, bits, reach):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    pads, sides = data.draw(pair(0, 2)) + data.draw(pair(0, 2)), data.draw(pair(1, 13))
    zero, images = data.draw(st.integers(0, 2**bits - 1)), data.draw(st.integers(1, 3))
    spans = [(k - 1) * d + 1 for k, d in zip(codes_shape[2:], dilations, strict=True)]
    sides = [max(n, span) for n, span in zip(sides, spans, strict=True)]
    shape = (images, codes_shape[1] * groups, *sides)
    x = drawn(rng, 0, 2**bits - 1, shape, data.draw(STYLES)) - zero
    codes = drawn(rng, *reach, codes_shape, data.draw(STYLES))
    sums = convolved(x, codes, groups, strides, dilations, pads)
    body = f"y = Conv<group={groups}, strides={strides}, dilations={dilations}, pads={pads}>(a)"
    kernels = set()
    # A byte shows 256 sums, so look at the sums near some position exactly, and at all coarsely.
    near = -sums[:, :, rng.integers(sums.shape[2]), rng.integers(sums.shape[3])][-1]
    for scale, bias in ((1.0, near), (2.0 ** -np.ceil(np.log2(np.abs(sums).max() / 127 + 1)), 0)):
        model = built(
            body, {"a": grid(1, zero, bits), "y": grid(1, 128)}, {"y": layer(codes, scale, bias)}
        )
        got, kernels = native(model, x.astype("f4"))
        exact = (sums + np.reshape(bias, (-1, 1, 1))).astype("f4") * np.float32(scale)
        np.testing.assert_array_equal(got, np.rint(exact).clip(-128, 127))
    return kernels


REACHES = st.sampled_from([(-2, 1), (-8, 7), (-14, 14), (-63, 63), (-128, 127)])


@settings(max_examples=60)
@given(st.data(), st.integers(1, 70), st.integers(1, 40), st.integers(1, 3), pair(1, 4), REACHES)
def test_direct_accumulators(data, outputs, inputs, groups, kernel, reach):
    steps = data.draw(pair(1, 3)), data.draw(pair(1, 2))
    bits = data.draw(st.sampled_from([2, 6, 8, 8]))
    check_accumulators(data, (outputs * groups, inputs, *kernel), groups, *steps, bits, reach)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 70), st.integers(16, 150), st.integers(2, 7), REACHES)
def test_winograd_accumulators(data, outputs, inputs, bits, reach):
    check_accumulators(data, (outputs, inputs, 3, 3), 1, [1, 1], [1, 1], bits, reach)


@given(st.data(), st.integers(2, 70), pair(1, 7), st.integers(2, 8), REACHES)
def test_depthwise_accumulators(data, channels, kernel, bits, reach):
    steps = data.draw(pair(1, 2)), data.draw(pair(1, 2))
    assert "depthwise" in check_accumulators(
        data, (channels, 1, *kernel), channels, *steps, bits, reach
    )


@pytest.mark.parametrize(("bits", "code", "wanted"), [(6, 14, True), (7, 1, False), (6, 15, False)])
def test_winograd_is_used_only_where_it_is_proved(bits, code, wanted):
    grids = {"a": grid(1, 0, bits), "y": grid(4096)}
    model = built("y = Conv(a)", grids, {"y": layer(np.full((8, 32, 3, 3), code))})
    got, kernels = native(model, np.full((1, 32, 6, 6), 63, "f4"))
    assert ("Winograd" in kernels) == wanted and (got == 4096 * round(63 * 288 * code / 4096)).all()


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 70), pair(1, 3), REACHES, STYLES)
def test_dense_accumulators_from_packed_weights(images, channels, outputs, sides, reach, style):
    rng = np.random.default_rng(outputs)
    x = drawn(rng, -3, 252, (images, channels, *sides), style)
    codes = drawn(rng, *reach, (outputs, x[0].size), style)
    grids = {"a": grid(1, 3), "f": grid(1, 3)}
    model = built("f = Flatten(a) y = Gemm<transB=1>(f)", grids, {"y": layer(codes, bias=5)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "LEAST_PACKED_WEIGHTS", 0)
        got = native(model, x.astype("f4"))[0]
    np.testing.assert_array_equal(got, x.reshape(images, -1) @ codes.T + 5)


OPERATORS = [
    "y = Relu(a)",
    "y = Sigmoid(a)",
    "y = HardSigmoid<alpha=0.3>(a)",
    "y = LeakyRelu<alpha=0.1>(a)",
    "y = Identity(a)",
    "y = GlobalAveragePool(a)",
    "b = Identity(a) y = Add(a, b)",
    "b = Identity(a) s = Add(b, a) y = Relu(s)",
    "b = GlobalAveragePool(a) y = Mul(b, a)",
    "y = Mul(a, k)",
    "b = Identity(a) y = Concat<axis=1>(a, b, a)",
    "b = Conv<pads=[1, 1, 1, 1]>(a) s = Add(a, b) c = Relu(s) y = Identity(c)",
    "b = Conv<pads=[1, 1, 1, 1]>(a) c = Identity(b) y = Add(c, b)",
    'b = Conv<auto_pad="SAME_LOWER", strides=[2, 1]>(a) y = Identity(b)',
    "y = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]>(a)",
    "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(a)",
    "y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(a)",
    "y = AveragePool<kernel_shape=[3, 3], strides=[2, 3], pads=[1, 1, 0, 0]>(a)",
]


@pytest.mark.parametrize("body", OPERATORS)
@settings(max_examples=5)
@given(st.integers(1, 40), pair(3, 37), st.integers(0, 60), st.sampled_from([6, 8]))
def test_each_operator_is_within_a_step_of_onnx_runtime(body, channels, sides, zero, bits):
    assume(channels > 1 or "k)" not in body)
    rng = np.random.default_rng(channels)
    x = rng.normal(0, 2, (2, channels, *sides)).astype("f4")
    grids = {"a": grid(0.053, zero, bits), "b": grid(0.031, 90), "c": grid(0.047), "k": grid(0.01)}
    grids = {
        name: x
        for name, x in grids.items()
        if name == "a" or f"{name} =" in body or f"{name})" in body
    }
    grids["y"] = grid(0.061, 0 if "y = Relu" in body else 30, bits)
    layers = {"b": layer(rng.integers(-8, 8, (channels, channels, 3, 3)), -0.004, 9)}
    factors = rng.integers(0, 255, (1, channels, 1, 1)) * 0.01
    model = built(body, grids, layers if "Conv" in body else {}, k=factors)
    np.testing.assert_allclose(native(model, x, 3)[0], run(model, x), atol=0.0611)
