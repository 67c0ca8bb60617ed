"""Quantized files written by hand, for the engine's tests."""

import numpy as np
import onnx_ir as ir
from hypothesis import strategies as st
from models import parsed

from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.format.writer import write
from halfbyte.onnxkit.nodes import name_layers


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
