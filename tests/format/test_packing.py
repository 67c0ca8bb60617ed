import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.format import packing
from halfbyte.format.records import QuantizedLayer
from halfbyte.onnxkit.nodes import Editor
from halfbyte.onnxkit.runtime import open_session


def random_layer(widths, fan_in, rng):
    bits = np.array(widths, np.uint8)
    half = 2 ** (bits.astype(int)[:, None] - 1)
    codes = rng.integers(-half, half, (len(bits), fan_in)).astype(np.int8)
    return QuantizedLayer(codes, bits, np.ones(len(bits), "f4"), np.zeros(len(bits), "i4"))


def packed_model(layers):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="weights")
    editor = Editor(graph)
    values = packing.pack(editor, layers)
    for name, layer in layers.items():
        output = editor.op("Identity", values[name])
        output.dtype, output.shape = ir.DataType.INT8, ir.Shape(layer.codes.shape)
        graph.outputs.append(output)
    return ir.to_proto(ir.Model(graph, ir_version=10)), packing.Unpacker(graph), values


@given(
    st.lists(st.lists(st.integers(2, 8), min_size=1, max_size=6), min_size=1, max_size=4),
    st.integers(1, 19),
)
def test_any_mix_of_widths_unpacks_to_the_same_codes(widths, fan_in):
    rng = np.random.default_rng(0)
    layers = {str(i): random_layer(own, fan_in, rng) for i, own in enumerate(widths)}
    model, unpacker, values = packed_model(layers)
    onnx.checker.check_model(model, full_check=True)
    results = open_session(model.SerializeToString(), 1).run(None, {})
    for (name, layer), result in zip(layers.items(), results, strict=True):
        np.testing.assert_array_equal(result, layer.codes)
        np.testing.assert_array_equal(unpacker.array(values[name]), layer.codes)
        np.testing.assert_array_equal(unpacker.widths(values[name], len(layer.bits)), layer.bits)


def test_weights_take_their_bits_and_the_stated_overhead():
    rng = np.random.default_rng(0)
    layers = {str(i): random_layer(rng.integers(2, 8, 64), 576 + i, rng) for i in range(12)}
    exact = sum(layer.weight_bytes for layer in layers.values())
    model = packed_model(layers)[0]
    del model.graph.output[:], model.graph.value_info[:]
    del model.graph.node[-len(layers) :]  # The Identity nodes that name the outputs.
    for node in model.graph.node:
        node.ClearField("name")
    stated = packing.overhead([layer.bits for layer in layers.values()])
    assert model.ByteSize() - exact == pytest.approx(stated, rel=0.05)
