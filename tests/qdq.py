"""Quantized files written by hand, and ways to run them on every instruction set."""

import numpy as np
import onnx_ir as ir
import onnxruntime
from hypothesis import strategies as st
from models import parsed

from halfbyte import Engine
from halfbyte.engine.isa import available
from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.format.writer import write
from halfbyte.onnxkit.nodes import name_layers

LEVELS = onnxruntime.GraphOptimizationLevel


def grid(scale=1.0, zero=0, bits=8):
    return ActivationGrid(np.array(scale, "f4"), np.array(zero, "u1"), np.array(bits, "u1"))


def built(body, grids, layers=(), shape="N, C, H, W", inputs=(), **constants):
    """Return a file that starts with `a = Identity(x)` and ends in `y`. Layers go by output.

    `inputs` declares more of them in ONNX's text form, and `shape` is that of `x`.
    """
    ports = ", ".join([f"float[{shape}] x", *inputs])
    text = f"g ({ports}) => (float[] y) {{ a = Identity(x) {body} }}"
    model = ir.from_proto(parsed(text, **constants))
    for node in model.graph:
        node.name = node.outputs[0].name
    name_layers(model.graph)
    return write(Quantization(model, dict(layers), grids))


def layer(codes, scale=1.0, bias=0):
    count = len(codes)
    scales, biases = np.full(count, scale, "f4"), np.full(count, bias, "i4")
    return QuantizedLayer(codes.astype("i1"), np.full(count, 8, "u1"), scales, biases)


def pair(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def stock(model, feeds, level=LEVELS.ORT_ENABLE_ALL):
    """Return ONNX Runtime's result, or None if it refuses."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = level, 1
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]
    except Exception:
        return None


def native(model, x, threads=1):
    """Return the output of each instruction set that this processor has, and the kernels used."""
    outputs, kernels = {}, set()
    for isa in available():
        engine = Engine(model, threads, everywhere=True, instructions=isa.name)
        assert engine.instructions == isa.name
        outputs[isa.name] = engine.run(None, {"x": x})[0]
        kernels |= {step.kernel for step in engine.profile({"x": x}, 1)}
    assert "ONNX Runtime" not in kernels
    return outputs, kernels


def assert_all_equal(outputs, wanted):
    for name, got in outputs.items():
        np.testing.assert_array_equal(got, wanted, err_msg=name)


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


def check_accumulators(data, codes_shape, groups, strides, dilations, bits, reach, least=1):
    """Hold a drawn convolution to int64 arithmetic, and return the kernels that ran it."""
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    pads, sides = data.draw(pair(0, 2)) + data.draw(pair(0, 2)), data.draw(pair(least, 13))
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
        assert_all_equal(got, np.rint(exact).clip(-128, 127))
    return kernels


REACHES = st.sampled_from([(-2, 1), (-8, 7), (-14, 14), (-63, 63), (-128, 127)])
