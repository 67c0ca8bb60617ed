"""Each operator's attributes, drawn at random, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from qdq import LEVELS, built, grid, layer, pair, stock

import halfbyte
from halfbyte import Engine, HalfbyteError
from halfbyte.engine import runners

STEP = 0.061


def assert_agrees(model, **feeds):
    """Return whether only kernels ran. Their judge is the unfused graph, where that runs."""
    wanted = stock(model, feeds)
    try:
        engine = Engine(model, 1, everywhere=True)
        (got,) = engine.run(None, feeds)
    except HalfbyteError:
        assert wanted is None
        return False
    kernels = {step.kernel for step in engine.profile(feeds, 1)}
    if native := bool(kernels) and "ONNX Runtime" not in kernels:
        unfused = stock(model, feeds, LEVELS.ORT_DISABLE_ALL)
        wanted = wanted if unfused is None else unfused
    if wanted is not None:
        assert isinstance(got, np.ndarray)
        np.testing.assert_allclose(got, wanted, atol=1.01 * STEP, strict=True)
    return native


def noise(*shape):
    return np.random.default_rng(shape).normal(0, 2, shape).astype("f4")


def node(op_type, inputs="a", **attributes):
    listed = ", ".join(
        f"{k}={v!r}".replace("'", '"') for k, v in attributes.items() if v is not None
    )
    return f"y = {op_type}{f'<{listed}>' if listed else ''}({inputs})"


def between_grids(body, layers=(), names="", **constants):
    grids = {name: grid(STEP, 100) for name in ("a", "y", *names)}
    return built(body, grids, layers, **constants)


def windowed(op_type, kernel, **attributes):
    codes = np.random.default_rng(0).integers(-8, 8, (3, 3, *kernel))
    layers = {"y": layer(codes, 0.03, 9)} if op_type == "Conv" else {}
    return between_grids(node(op_type, kernel_shape=kernel, **attributes), layers)


WINDOWED = st.sampled_from(["Conv", "MaxPool", "AveragePool"])
MODES = st.sampled_from([None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
FLAG = st.sampled_from([None, 0, 1])


@settings(max_examples=300)
@given(st.data(), WINDOWED, MODES, pair(1, 3), pair(1, 5), pair(3, 11))
def test_windows(data, op_type, mode, kernel, strides, sides):
    attributes = {"auto_pad": mode, "strides": strides}
    if mode in (None, "NOTSET") or data.draw(st.integers(0, 4)) == 4:
        attributes["pads"] = [data.draw(st.integers(0, size - 1)) for size in kernel * 2]
    if data.draw(st.integers(0, 3)) == 3:
        attributes["dilations"] = data.draw(pair(1, 2))
    if op_type != "Conv":
        own = "storage_order" if op_type == "MaxPool" else "count_include_pad"
        attributes |= {"ceil_mode": data.draw(FLAG), own: data.draw(FLAG)}
    assert_agrees(windowed(op_type, kernel, **attributes), x=noise(2, 3, *sides))


@pytest.mark.parametrize("op_type", ["Conv", "MaxPool", "AveragePool"])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_stays_on_kernels_until_it_would_be_negative(op_type, mode):
    model = windowed(op_type, [1, 1], auto_pad=mode, strides=[4, 4])
    native = [assert_agrees(model, x=noise(1, 3, side, 5)) for side in (5, 6, 7, 8)]
    assert native == [True, True, False, False]


NUMBERS = st.none() | st.sampled_from([-2.5, -0.5, 0.0, 0.25, 1.0, 3.0])


@given(NUMBERS, NUMBERS)
def test_activation_parameters(alpha, beta):
    for body in (node("LeakyRelu", alpha=alpha), node("HardSigmoid", alpha=alpha, beta=beta)):
        assert assert_agrees(between_grids(body), x=noise(2, 3, 9, 9))


@settings(max_examples=40)
@given(NUMBERS, NUMBERS, st.sampled_from(["Identity(a)", "Add(a, a)", "GlobalAveragePool(a)"]))
@example(1.0, -0.5, "Add(a, a)")
def test_clip_bounds(low, high, before):
    bounds = {name: x for name, x in (("low", low), ("high", high)) if x is not None}
    names = ", ".join(name if name in bounds else '""' for name in ("low", "high"))
    for body in (f"y = Clip(a, {names})", f"b = {before} y = Clip(b, {names})"):
        assert_agrees(between_grids(body, **bounds), x=noise(2, 3, 4, 4))


@pytest.mark.parametrize("axis", range(-4, 4))
def test_axes(axis):
    for body in (node("Flatten", axis=axis), node("Concat", "a, a", axis=axis)):
        assert assert_agrees(between_grids(body), x=noise(2, 3, 4, 5)) == (axis % 4 == 1)


@settings(max_examples=80)
@given(st.lists(st.sampled_from([-1, 0, 1, 2, 4, 12]), min_size=2, max_size=4), FLAG, st.booleans())
@example([1, -1], None, True)
@example([2, -1], 1, False)
def test_reshape_whole_or_in_parts(shape, allowzero, singly):
    model = between_grids(node("Reshape", "a, s", allowzero=allowzero), s=shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runners, "_PART_ELEMENTS", 12 if singly else 24)
        assert_agrees(model, x=noise(4, 2, 3, 2))


@given(NUMBERS, NUMBERS, FLAG, st.booleans())
def test_gemm(alpha, beta, turns_input, turns_weights):
    body = node("Gemm", alpha=alpha, beta=beta, transA=turns_input, transB=int(turns_weights))
    codes = np.random.default_rng(0).integers(-8, 8, (5, 5))
    model = between_grids(body, {"y": layer(codes, 0.03, 99)}, shape="N, C")
    plain = alpha in (None, 1) and beta in (None, 1) and not turns_input
    assert assert_agrees(model, x=noise(5, 5)) == plain


SHAPES = st.lists(st.booleans(), min_size=4, max_size=4).map(lambda kept: np.where(kept, 3, 1))


@settings(max_examples=100)
@given(st.sampled_from(["Add", "Mul"]), SHAPES, SHAPES, st.integers(1, 4), st.booleans())
@example("Add", [3, 3, 3, 3], [1, 3, 1, 1], 4, False)
@example("Mul", [1, 3, 3, 3], [3, 3, 1, 1], 4, False)
def test_broadcasting_whole_or_in_parts(op_type, first, second, rank, stored):
    x, k = noise(*first), noise(*second[-rank:], 1)[..., 0].clip(-6, 6)
    if stored:
        model, feeds = between_grids(node(op_type, "k, a"), names="k", k=k), {"x": x}
    else:
        body, port = f"b = Identity(k) {node(op_type, 'a, b')}", f"float{list(k.shape)} k"
        model, feeds = between_grids(body, names="b", inputs=[port]), {"x": x, "k": k}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runners, "_PART_ELEMENTS", 1)
        assert_agrees(model, **feeds)


def test_an_input_without_axes():
    body, inputs = "b = Identity(k) y = Mul(a, b)", ["float k"]
    model = between_grids(body, names="b", shape="N, 3, 4, 4", inputs=inputs)
    feeds = {"x": noise(2, 3, 4, 4), "k": np.array(0.7, "f4")}
    assert stock(model, feeds) is not None
    assert_agrees(model, **feeds)


@pytest.mark.parametrize("body", ["y = Reshape(a, pairs)", "n = Div(one, k) y = Tile(a, n)"])
def test_a_model_that_fails_on_one_image_of_zeros_still_loads(body):
    constants = {"pairs": [-1, 6], "one": [1] * 4}
    model = between_grids(body, shape="N, 3, 1, 1", inputs=["int64[4] k"], **constants)
    feeds = {"x": noise(2, 3, 1, 1), "k": np.ones(4, np.int64)}
    assert stock(model, feeds) is not None
    assert_agrees(model, **feeds)


def test_bench_gives_a_batch_only_to_inputs_that_have_one():
    body, inputs = "b = Identity(k) y = Mul(a, b)", ["float[1, 3, 1, 1] k"]
    model = between_grids(body, names="b", shape="N, 3, 4, 4", inputs=inputs)
    facts = halfbyte.bench(model, batch=5, seconds=0.01, threads=1)
    assert facts["inputs"] == {"x": [5, 3, 4, 4], "k": [1, 3, 1, 1]}
