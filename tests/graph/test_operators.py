"""Operators, attribute by attribute and opset by opset. The original in ONNX Runtime is right."""

from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from models import parsed

import halfbyte
from halfbyte.graph.executor import Executor
from halfbyte.graph.tidy import is_layer, tidy
from halfbyte.onnxkit.nodes import name_of
from halfbyte.onnxkit.runtime import open_session

rng = np.random.default_rng(0)
CONSTANTS = {
    "first": rng.normal(size=(4, 3, 1, 1)),
    "last": rng.normal(size=(2, 4, 1, 1)),
    "k1": rng.normal(size=(4, 4, 1, 1)),
    "k3": rng.normal(size=(4, 4, 3, 3)) / 3,
    "four": rng.uniform(0.5, 2, 4),
    "other": rng.uniform(0.5, 2, 4),
    "shifts": rng.normal(size=4),
    "spreads": rng.uniform(1, 2, 4),
    "last_axis": [-1],
    "pair": [0.5, 2.0],
    "places": rng.uniform(0.5, 2, (4, 8, 8)),
    "eight": rng.normal(size=8),
    "square": rng.normal(size=(8, 8)),
    "grid": rng.uniform(-1, 1, (2, 5, 5, 2)),
    "column": rng.normal(size=(2, 1)),
    "dense": rng.normal(size=(256, 4)) / 16,
    "gates": rng.normal(size=(1, 12, 64)) / 8,
    "loops": rng.normal(size=(1, 12, 4)) / 2,
    "boxes": [[0.5, 1, 6, 7], [1, 1, 4, 5.5]],
    "shrink": [1, 1, 0.7, 0.7],
    "mixed": [1, 1, 0.7, 1.7],
    "grow": [1, 1, 1.7, 2],
    "nothing": np.zeros(0),
    "one": 1.0,
    "two": 2.0,
    "zero": [0],
    "both": [0, 1],
    "spatial": [2, 3],
    "sides": [5, 12],
    "whole": [2, 4, 5, 12],
    "border": [0, 0, 1, 2, 0, 0, 2, 0],
    "rows": [0, 0, -1],
    "three": 3,
    "corner": [[[[5]]]],
    "margins": [1, 0, 2, 1],
    "region": [0, 0, -0.3, 0.1, 1, 1, 0.8, 1.4],
    "words": np.array(["1", "2"], object),
    "parts": [3, 5],
    "yes": True,
}
RUNNING_SUM = "r (float[8,8] i, float[8,8] e) => (float[8,8] o, float[8,8] u) {o=Add(i,e) u=Neg(o)}"
OVERHANGING = "kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1"
# Each turns `a`, of shape [2, 4, 8, 8], into `b` with four channels.
MIDDLES = [
    (7, "b = Affine<alpha=2.0, beta=0.5>(a)"),
    (7, "b = Scale<scale=3.0>(a)"),
    (7, "b = ImageScaler<scale=2.0, bias=[0.5, 1.0, 2.0, 3.0]>(a)"),
    (7, "b = ScaledTanh<alpha=2.0, beta=0.5>(a)"),
    (7, "b = ParametricSoftplus<alpha=2.0, beta=0.5>(a)"),
    (7, "b = ThresholdedRelu<alpha=0.1>(a)"),
    (7, "b = Crop<border=[1, 2, 0, 3]>(a)"),
    (7, "b = Crop<border=[1, 2, 0, 0], scale=[3, 4]>(a)"),
    (7, "b = DynamicSlice(a, both, sides, spatial)"),
    (8, "b = MeanVarianceNormalization<across_channels=1>(a)"),
    (8, "b = MeanVarianceNormalization<normalize_variance=0>(a)"),
    (8, "b = BatchNormalization<spatial=0>(a, places, places, places, places)"),
    (7, "b, m, v, s, t = BatchNormalization(a, four, shifts, other, spreads)"),
    (7, "b = Upsample<scales=[1.0, 1.0, 1.7, 2.0]>(a)"),
    (8, f"""m = ReduceMax<axes=[1], keepdims=0>(a)
        s, b = Scan<num_scan_inputs=1, directions=[1], body = {RUNNING_SUM}>("", m, a)"""),
    (9, 'b = Upsample<mode="linear">(a, grow)'),
    (9, "b, mask = Dropout<ratio=0.3>(a)"),
    (9, "b = Slice<starts=[1, -5], ends=[99, -1], axes=[2, 3]>(a)"),
    (9, "b, i = TopK<k=3>(a)"),
    (9, "u = ReduceMax(a) b = Scatter<axis=3>(a, corner, u)"),
    (9, "b = LayerNormalization(a, eight, eight)"),
    (9, "b = SimplifiedLayerNormalization(a, eight)"),
    (10, "b = Resize(a, shrink)"),
    (10, "b = Resize(a, mixed)"),
    (10, 'b = Resize<mode="linear">(a, mixed)'),
    (10, "b = Clip<max=0.5>(a)"),
    (10, "b = Pad<pads=[0, 0, 1, 2, 0, 0, 2, 0], value=1.5>(a)"),
    (10, "b = RoiAlign<output_height=3, output_width=3>(a, boxes, both)"),
    (11, "b = Resize(a, nothing, nothing, whole)"),
    (11, """b = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn",
        nearest_mode="floor">(a, nothing, mixed)"""),
    (13, """b = Resize<coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0>(a, region, "", whole)"""),
    (13, "s = HardSigmoid<alpha=0.0>(a) b = Mul(a, s)"),
    (13, "s = Gather(words, both) e = Cast<to=1>(s) m = ReduceSum(e) b = Mul(a, m)"),
    (13, """u = Unsqueeze(a, spatial) w = Unsqueeze(k1, spatial) c = Conv(u, w)
        b = Squeeze(c, spatial)"""),
    (11, "t = Sigmoid(a) b = Softmax(t)"),
    (11, "b = LogSoftmax<axis=-2>(a)"),
    (11, "h = Hardmax<axis=2>(places) b = Add(a, h)"),
    (11, "p, q = Split<axis=2, split=[3, 5]>(a) b = Concat<axis=2>(q, p)"),
    (11, """u = Unsqueeze<axes=[-1, 0]>(a) s = Squeeze<axes=[0]>(u)
        b = ReduceSum<axes=[4], keepdims=0>(s)"""),
    (11, """m = ReduceMax<keepdims=0>(a) c = Greater(m, one) b = If<
        then_branch = t () => (float[2,4,8,8] p) { p = LogSoftmax(a) },
        else_branch = e () => (float[2,4,8,8] q) { q = Neg(a) }>(c)"""),
    (13, "p, q = Split<axis=-1>(a) b = Mul(p, q)"),
    (13, "m = ReduceL2<axes=[1]>(a) n = ReduceMax(a) s = Add(m, n) b = Div(a, s)"),
    (13, 'b = Pad<mode="reflect">(a, border)'),
    (13, "c = Clip(a, two, one) b = Add(a, c)"),
    (13, "s = Cast<to=7>(a) t = Div(s, three) u = Cast<to=1>(t) b = Add(a, u)"),
    (13, "e = Slice(a, zero, zero, zero) r = Relu(e) b = Concat<axis=0>(a, r)"),
    (13, "f = Flatten(a) g = Gemm<beta=2.0>(f, dense, column) b = Unsqueeze(g, spatial)"),
    (13, """f = Flatten(a) t = Transpose(f) m = ReduceMax<axes=[1]>(f)
        g = Gemm<transA=1, alpha=0.5>(t, dense, m) b = Unsqueeze(g, spatial)"""),
    (13, """r = Reshape(a, rows) t = Transpose<perm=[1, 0, 2]>(r)
        "", h = GRU<hidden_size=4>(t, gates, loops) s = Squeeze(h, zero)
        b = Unsqueeze(s, spatial)"""),
    (13, "s = SplitToSequence<axis=2, keepdims=0>(a, parts) b = ConcatFromSequence<axis=2>(s)"),
    (13, "b, i = MaxPool<kernel_shape=[2, 2]>(a)"),
    (13, f"b = AveragePool<{OVERHANGING}>(a)"),
    (13, f"b = AveragePool<{OVERHANGING}, pads=[1, 1, 1, 1]>(a)"),
    (13, 'b = Conv<auto_pad="SAME_UPPER", strides=[4, 8]>(a, k1)'),
    (13, 'b = ConvTranspose<auto_pad="SAME_LOWER", strides=[2, 4], output_padding=[1, 0]>(a, k3)'),
    (15, "b, m, v = BatchNormalization<training_mode=1>(a, four, shifts, other, spreads)"),
    (16, 'b = GridSample<mode="bicubic">(a, grid)'),
    (16, "b = RoiAlign<output_height=3, output_width=3>(a, boxes, both)"),
    (17, "u = Unsqueeze(a, last_axis) d = DFT(u) b = ReduceL2<axes=[4], keepdims=0>(d)"),
    (17, "b = LayerNormalization<axis=2>(a, square, eight)"),
    (17, 'n, "", s = LayerNormalization(a, eight) b = Div(n, s)'),
    (18, "b = GroupNormalization<num_groups=2>(a, pair, pair)"),
    (18, 'b = Resize<axes=[3, 2], mode="linear">(a, "", pair)'),
    (18, 'b = Resize<axes=[2, 3]>(a, "", "", sides)'),
    (18, 'b = Resize<axes=[2, 3], keep_aspect_ratio_policy="not_smaller">(a, "", "", sides)'),
    (18, "p, q, r = Split<axis=2, num_outputs=3>(a) b = Concat<axis=2>(r, p)"),
    (18, "b = ReduceMean<noop_with_empty_axes=1>(a)"),
    (18, "b = Pad(a, margins, one, spatial)"),
    (18, "b = CenterCropPad<axes=[2, 3]>(a, sides)"),
    (18, "o = Optional(a) b = OptionalGetElement(o)"),
    (19, 'b = Pad<mode="wrap">(a, border)'),
    (19, "b = AveragePool<kernel_shape=[2, 2], dilations=[2, 2]>(a)"),
    (21, "b = AveragePool<kernel_shape=[2, 2], dilations=[1, 1]>(a)"),
    (21, "h = Cast<to=16>(a) b = Cast<to=1>(h)"),
    (23, "b = RMSNormalization(a, eight)"),
]  # fmt: skip
X = rng.normal(size=(34, 3, 8, 8)).astype("f4")


def graph(body, opset, shape="2, 3, 8, 8", **constants):
    constants = {k: v for k, v in CONSTANTS.items() if k in body} | constants
    return parsed(f"g (float[{shape}] x) => (y) {{ {body} }}", opset, **constants)


def between(middle, opset, shape="2, 3, 8, 8", **constants):
    model = graph(f"a = Conv(x, first) {middle} y = Conv(b, last)", opset, shape, **constants)
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [None] * 4))
    return model


def stock(model, x):
    return open_session(model.SerializeToString(), 1).run(None, {"x": x})[0]


def assert_tidy_keeps(model, x):
    wanted, tidied = stock(model, x), tidy(model)
    feeds = {"x": torch.from_numpy(x).requires_grad_()}
    (got,) = (
        Executor(tidied, torch.device("cpu"))
        .run(feeds, [name_of(tidied.graph.outputs[0])])
        .values()
    )
    np.testing.assert_allclose(got.numpy(force=True), wanted, atol=2e-4, rtol=1e-4, strict=True)
    return tidied


def assert_file_keeps(model, opset, x=X):
    result = halfbyte.quantize(model, x, weights=8, method="nearest", samples=32, threads=1)
    plain, wanted = halfbyte.export(result).to_onnx(), stock(model, x[:2])
    for written in (result.to_onnx(), plain):
        assert np.square(stock(written, x[:2]) - wanted).mean() < 0.01 * wanted.var()
    assert plain.opset_import[0].version <= opset
    return plain


@pytest.mark.parametrize(("opset", "middle"), MIDDLES)
def test_tidying_keeps_the_meaning(opset, middle):
    assert_tidy_keeps(between(middle, opset), X[:2])


@pytest.mark.parametrize(("opset", "middle"), MIDDLES)
def test_the_file_and_its_export_keep_the_meaning(opset, middle):
    # ONNX Runtime has a LayerNormalization of its own at every opset, but the standard has not.
    assert_file_keeps(between(middle, opset), 17 if "= LayerNorm" in middle else max(opset, 13))


def test_a_model_of_the_newest_opset_that_runs():
    for opset in range(onnx.defs.onnx_opset_version(), 21, -1):
        with suppress(halfbyte.HalfbyteError):
            stock(model := between("b = Relu(a)", opset), X[:2])
            break
    assert_file_keeps(model, 13)


@settings(max_examples=120)
@given(
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    st.sampled_from([11, 19, 22]),
    st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]),
    st.integers(0, 9999),
)
def test_windows_of_every_form(operator, opset, mode, seed):
    random = np.random.default_rng(seed)
    kernel, strides, sides = (
        random.integers(1, 4, 2),
        random.integers(1, 6, 2),
        random.integers(6, 11, 2),
    )
    attributes = {"kernel_shape": kernel, "strides": strides}
    if mode == "NOTSET":
        attributes["pads"] = random.integers(np.tile(kernel, 2))
    if random.random() < 0.3 and (operator != "AveragePool" or opset >= 19):
        attributes["dilations"] = random.integers(1, 3, 2)
    if operator == "ConvTranspose":
        attributes["output_padding"] = random.integers(strides)
        if mode != "NOTSET" and random.random() < 0.4:
            attributes["output_shape"] = (sides - 1) * strides + random.integers(1, 3, 2)
    for name in {"MaxPool": ["ceil_mode"], "AveragePool": ["ceil_mode", "count_include_pad"]}.get(
        operator, []
    ):
        attributes[name] = random.integers(2, size=())
    text = ", ".join(f"{name}={value.tolist()}" for name, value in attributes.items())
    # The output's size is read too, as that is where inferred shapes would go wrong.
    model = between(
        f'p = {operator}<auto_pad="{mode}", {text}>(a{", w" if "Conv" in operator else ""}) '
        "s = Shape(p) i = Gather<axis=0>(s, spatial) f = Cast<to=1>(i) m = ReduceMean(f) "
        "b = Add(p, m)",
        opset,
        f"N, 3, {sides[0]}, {sides[1]}",
        w=random.normal(size=(4, 4, *kernel)),
    )
    x = random.normal(size=(2, 3, *sides)).astype("f4")
    try:
        stock(model, x)
    except Exception:  # ONNX Runtime does not take every combination.
        assume(False)
    assert_tidy_keeps(model, x)
    if seed % 8 == 0:
        assert_file_keeps(model, max(opset, 13), random.normal(size=(34, 3, *sides)).astype("f4"))


@pytest.mark.parametrize("shape", ["-1, 3, -1, -1", "n, 3, n, n"])
def test_free_sizes_stay_free_however_they_are_declared(shape):
    model = between(
        "s = Shape(a) o = Gather<axis=0>(s, order) b = Reshape(a, o)", 13, shape, order=[0, 1, 3, 2]
    )
    tidied = assert_tidy_keeps(model, X[:2, :, :5])
    assert [str(size) for size in tidied.graph.inputs[0].shape] == shape.split(", ")


def test_a_function_is_read_at_the_models_opset():
    model = between("b = local.f(a)", 11)
    model.ir_version = 8
    model.opset_import.add(domain="local", version=1)
    text = '<domain: "local", opset_import: ["": 12]> f (u) => (v) { v = Softmax(u) }'
    model.functions.append(onnx.parser.parse_function(text))
    assert_tidy_keeps(model, X[:2])


def test_weights_are_computed_as_in_onnx_runtime():
    middle = """p, q = Split<axis=2>(stack) w = Resize<mode="cubic">(p, "", grow)
        z = ConstantOfShape(length) b = Conv(a, w, z)"""
    model = between(middle, 13, stack=rng.normal(size=(4, 4, 4, 2)), length=[4])
    assert [is_layer(node) for node in assert_tidy_keeps(model, X[:2]).graph] == [True] * 3


@pytest.mark.parametrize("draw", ["Bernoulli(p)", "RandomUniformLike(p)", "Dropout(p, p, yes)"])
def test_random_numbers_are_not_frozen(draw):
    tidied = tidy(between(f"r = {draw} b = Add(a, r)", 17, p=0.5))
    assert draw.split("(")[0] in [node.op_type for node in tidied.graph]


def test_a_small_constant_is_not_stored_as_its_large_result():
    model = between(
        "c = Conv(ramp, wide) r = Relu(c) d = Conv(r, narrow) b = Add(a, d)",
        13,
        ramp=rng.normal(size=(1, 1, 8, 8)),
        wide=rng.normal(size=(128, 1, 1, 1)),
        narrow=rng.normal(size=(4, 128, 1, 1)) / 8,
    )
    assert max(x.const_value.size for x in tidy(model).graph.initializers.values()) == 512
    assert_file_keeps(model, 13)


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_a_mask_does_not_become_a_bias(mask):
    model = graph(
        "f = Flatten(x) g = Gemm(f, w) y = Add(g, m)", 13, w=rng.normal(size=(192, 2)), m=[0, mask]
    )
    assert [node.op_type for node in assert_tidy_keeps(model, X[:2]).graph][-1] == "Add"


def test_new_forms_are_exported_at_opset_13():
    model = between(
        """p, q, r = Split<axis=2, num_outputs=3>(a) c = Concat<axis=2>(r, p)
        u = Resize<axes=[2, 3], antialias=0>(c, "", pair) s = Shape<start=0, end=2>(u)
        t = Concat<axis=0>(s, tail) v = Reshape<allowzero=1>(u, t)
        m = ReduceMax<noop_with_empty_axes=0>(v, last_axis) h = HardSwish(v) b = Sub(h, m)""",
        21,
        "N, 3, H, W",
        tail=[-1, 2],
    )
    plain, x = assert_file_keeps(model, 13), rng.normal(size=(1, 3, 7, 5)).astype("f4")
    onnx.checker.check_model(plain, full_check=True)
    assert stock(plain, x).shape == stock(model, x).shape
    (resize,) = (node for node in plain.graph.node if node.op_type == "Resize")
    assert "mode" in [entry.name for entry in resize.attribute]
