import itertools
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.format import packing, shortening
from halfbyte.format.drafts import Draft, packing_bytes
from halfbyte.format.records import QuantizedLayer
from halfbyte.format.trellis import Trellis
from halfbyte.format.unpacking import Unpacker
from halfbyte.onnxkit.nodes import Editor
from halfbyte.onnxkit.runtime import open_session


def random_layer(widths, fan_in, rng):
    bits = np.array(widths, np.uint8)
    half = 2 ** (bits.astype(int)[:, None] - 1)
    codes = rng.integers(-half, half, (len(bits), fan_in)).astype(np.int8)
    return QuantizedLayer(codes, bits, np.ones(len(bits), "f4"), np.zeros(len(bits), "i4"))


def coded_layer(widths, taps, table, rng):
    """Return a layer with random symbols, decoded one weight at a time as docs/format.md says."""
    levels = np.random.default_rng(table).integers(-63, 64, (8, 32)).astype(np.int8)
    shape, path = (len(widths), *taps), [0] * 8
    codes, symbols = np.zeros(shape, np.int8), np.zeros(shape, np.uint8)
    for *place, channel in itertools.product(*map(range, taps), range(len(widths))):
        path.append(int(rng.integers(2)) if len(path) < codes.size else 0)
        subset = np.dot(path[:-10:-1], (4, 2, 3, 7, 3, 6, 7, 7, 4)) % 8
        count = 2 ** (widths[channel] - 1)
        slot = count % 32 + rng.integers(count)
        codes[channel, *place], symbols[channel, *place] = (
            levels[subset, slot],
            slot + 32 * path[-1],
        )
    return replace(random_layer(widths, 1, rng), codes=codes, trellis=Trellis(levels, symbols))


def packed_model(layers):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="weights")
    editor = Editor(graph)
    values = packing.pack(editor, layers)
    for name, layer in layers.items():
        output = editor.op("Identity", values[name])
        output.dtype, output.shape = ir.DataType.INT8, ir.Shape(layer.codes.shape)
        graph.outputs.append(output)
    return ir.to_proto(ir.Model(graph, ir_version=10)), Unpacker(graph), values


def assert_unpacks(layers):
    model, unpacker, values = packed_model(layers)
    onnx.checker.check_model(model, full_check=True)
    results = open_session(model.SerializeToString(), 1).run(None, {})
    for (name, layer), result in zip(layers.items(), results, strict=True):
        np.testing.assert_array_equal(result, layer.codes)
        np.testing.assert_array_equal(unpacker.array(values[name]), layer.codes)
        bits, trellis = unpacker.form(values[name], len(layer.bits), axis=0)
        np.testing.assert_array_equal(bits, layer.bits)
        np.testing.assert_equal(trellis and vars(trellis), layer.trellis and vars(layer.trellis))


@given(
    st.lists(st.lists(st.integers(2, 8), min_size=1, max_size=6), min_size=1, max_size=4),
    st.integers(1, 19),
)
def test_any_mix_of_widths_unpacks_to_the_same_codes(widths, fan_in):
    rng = np.random.default_rng(0)
    assert_unpacks({str(i): random_layer(own, fan_in, rng) for i, own in enumerate(widths)})


@given(
    st.lists(
        st.tuples(
            st.sampled_from([(2,), (3,), (4,), (5,), (6,), (2, 3), (2, 3, 4, 5)]),
            st.integers(16, 21),
            st.lists(st.integers(1, 3), min_size=1, max_size=3),
            st.integers(0, 1),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_any_mix_of_trellises_unpacks_to_the_same_codes_and_symbols(kinds):
    rng = np.random.default_rng(0)
    layers = {
        str(i): coded_layer(rng.choice(widths, channels).tolist(), taps, table, rng)
        for i, (widths, channels, taps, table) in enumerate(kinds)
    }
    assert_unpacks(layers | {"uniform": random_layer([3, 5], 7, rng)})


def test_long_planes_unpack_as_short_ones_do(monkeypatch):
    monkeypatch.setattr(packing, "LONG_PLANE", 8)
    rng = np.random.default_rng(0)
    coded = coded_layer([2, 3, 4, 5] * 4, [5], 0, rng)
    assert_unpacks({"coded": coded, "uniform": random_layer(range(2, 8), 19, rng)})


def test_codes_that_their_symbols_do_not_give_are_never_written():
    layer = coded_layer([4] * 16, [3], 0, np.random.default_rng(0))
    with pytest.raises(AssertionError, match="left their trellis"):
        packed_model({"a": replace(layer, codes=-layer.codes)})


def test_weights_take_their_bits_and_the_stated_overhead():
    rng = np.random.default_rng(0)
    layers = {str(i): random_layer(rng.integers(2, 8, 64), 576 + i, rng) for i in range(8)}
    for i, widths in enumerate([[4] * 16, [4] * 32, [6] * 16, [3, 4] * 8]):
        layers[f"coded{i}"] = coded_layer(widths, [20, 3, 3], 0, rng)
    model = ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)
    packing.pack(Editor(model.graph), layers)
    shortening.shorten_names(model, least_letters=2)
    shortening.shorten_integers(graph := ir.to_proto(model.graph))
    del graph.value_info[:]
    drafts = [Draft(x.codes.shape, x.bits, x.trellis and x.trellis.levels) for x in layers.values()]
    exact = sum(layer.weight_bytes for layer in layers.values())
    assert graph.ByteSize() - exact == pytest.approx(packing_bytes(drafts), rel=0.02)
