"""Everything but the weight codes: constants, scales, biases, names and attributes."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import noise, parsed, pictures, run
from qdq import built, grid, layer

import halfbyte
from halfbyte.format.constants import in_half_precision
from halfbyte.format.drafts import Draft
from halfbyte.format.reader import read
from halfbyte.format.records import Quantization
from halfbyte.format.sizes import byte_counts
from halfbyte.format.writer import most_bytes, write
from halfbyte.onnxkit.nodes import constant
from halfbyte.simulate.recording import layer_record

CELLS = np.stack(np.meshgrid(np.arange(40), np.arange(30)), -1)
NOISE = noise(30, 40, 2)
# Each with the most bytes that its tensors may take.
CONSTANTS = {
    "anchor sizes": (np.broadcast_to(noise(3, 1, 1, 2), (3, 30, 40, 2)), 24 + 20),
    "anchor grid": (np.broadcast_to(CELLS - 0.5, (3, 30, 40, 2)).astype("f4"), 560 + 20),
    "integer grid": (CELLS * 1000, 560),
    "halves": (NOISE.astype("f2").astype("f4"), 4800),
    "small integers": ((NOISE * 20).astype("i8"), 2400),
    "larger integers": ((NOISE * 2000).astype("i8"), 4800),
    "mask": (np.broadcast_to(NOISE[0] > 0, (30, 40, 2)), 80 + 20),
    "signed zeros": (NOISE * 0, 4800),
    "infinities": (np.where(NOISE > 0, -np.inf, 0).astype("f4"), 4800),
    "not numbers": (np.where(NOISE > 0, np.nan, 0).astype("f4"), 9600),
    "nearly a grid": ((CELLS + (NOISE > 3) * 1e-4).astype("f4"), 9600),
    "noise": (NOISE, 9600),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_is_stored_once_and_small_and_comes_back_bit_for_bit(name):
    array, most = CONSTANTS[name]
    kind = onnx.TensorProto.DataType.Name(ir.DataType.from_numpy(array.dtype)).lower()
    text = f"g ({kind}[1, ?, ?] x) => ({kind}[?] y) {{ y = Concat<axis=0>(a, b) }}"
    model = ir.from_proto(parsed(text, a=array, b=array))
    model.graph.outputs[0].shape = ir.Shape([2 * len(array), *array.shape[1:]])
    file = write(Quantization(model))
    onnx.checker.check_model(file, full_check=True)
    assert byte_counts(file)["other constants"] <= most
    assert run(file, np.zeros((1, 1, 1), array.dtype)).tobytes() == 2 * array.tobytes()
    (node,) = read(file).model.graph
    assert constant(node.inputs[1]).shape == array.shape
    assert constant(node.inputs[1]).tobytes() == array.tobytes()


@given(st.integers(-50, 20), st.integers(0, 60), st.integers(0, 99))
def test_half_precision_keeps_eleven_bits_and_signs(top, octaves, seed):
    rng = np.random.default_rng(seed)
    scales = (rng.choice([-1, 1], 64) * 2 ** rng.uniform(top - octaves, top, 64)).astype("f4")
    biases = (rng.uniform(-1.5, 1.5, 64) * 2 ** rng.uniform(0, 30, 64)).astype("i4")
    largest = np.abs(scales).max()
    for vector, floor in ((scales, largest * 2.0**-23), (biases, 0)):
        halves = in_half_precision(vector)
        assert halves.dtype == vector.dtype
        assert (np.abs(halves - vector) <= np.maximum(np.abs(vector) * 2.0**-11, floor)).all()
        np.testing.assert_array_equal(np.sign(halves), np.sign(vector))
        np.testing.assert_array_equal(in_half_precision(halves), halves)


def test_only_a_coded_output_loses_its_tiny_scales_and_the_last_bits_of_its_bias():
    scale, bias = torch.tensor([1 / 3, 1e-12]), torch.tensor([1234.567, 0])
    dense, convolution = (
        layer_record(torch.ones(shape), torch.full((2,), 4), scale, bias, grid(0.01))
        for shape in ((2, 3), (2, 3, 1, 1))
    )
    np.testing.assert_array_equal(dense.scale, scale)
    assert dense.bias[0] == 370370
    assert convolution.scale.tolist() == [1365 / 4096, 2.0**-36]
    assert convolution.bias[0] == 1447 * 256


def test_scales_and_biases_of_convolutions_take_two_bytes(mixed):
    _, packed = mixed
    expected = sum(len(x.bias) * (4 if x.codes.ndim > 2 else 6) for x in packed.layers.values())
    assert 0 < byte_counts(packed.to_onnx())["scales and biases"] - expected < 300


def with_values(records, top, rounded):
    """Return the records with other codes, scales up to 2^top, and biases of every size."""
    rng, layers = np.random.default_rng(0), {}
    for (name, x), own in zip(records.layers.items(), np.resize(top, 99), strict=False):
        scale = (2.0 ** rng.uniform(own - 9, own, len(x.bias))).astype("f4")
        bias = (rng.normal(size=len(scale)) * 2 ** rng.uniform(0, 28, len(scale))).astype("i4")
        if rounded:
            scale, bias = in_half_precision(scale), in_half_precision(bias)
        other = np.flip(x.stored, 1)
        if x.trellis:  # Its path must still end in zeros.
            other = other % 32 + x.stored // 32 * 32
        layers[name] = replace(x.with_stored(other), scale=scale, bias=bias)
    return replace(records, layers=layers)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("top", [-5, [-5, -20, 9]])
def test_any_scales_and_biases_come_back(mixed, top, rounded):
    records = with_values(read(mixed[1].to_onnx()), top, rounded)
    file, x = write(records), pictures(1)
    for name, own in read(file).layers.items():
        np.testing.assert_array_equal(own.scale, records.layers[name].scale)
        np.testing.assert_array_equal(own.bias, records.layers[name].bias)
    np.testing.assert_array_equal(run(file, x), run(write(records, packed=False), x))


def test_the_size_does_not_depend_on_what_was_learnt(mixed):
    records = read(mixed[1].to_onnx())
    size = write(records).ByteSize()
    assert write(with_values(records, -5, True)).ByteSize() == size
    zeros = {}
    for name, x in records.layers.items():
        codes, trellis = Draft(x.codes.shape, x.bits, x.trellis and x.trellis.levels).codes()
        zeros[name] = replace(x, codes=codes, trellis=trellis)
    bound = most_bytes(replace(records, layers=zeros))
    assert size < write(with_values(records, [-5, -20, 9], True)).ByteSize() <= bound < size + 400


def test_long_names_leave_the_nodes_and_come_back(quantized):
    records = read(quantized.to_onnx())
    names = {name: f"{'model/block/' * 20}{name}" for name in records.layers}
    names[next(iter(names))] = "#1"
    for node in records.model.graph:
        node.name = names.get(node.name, node.name)
    records.layers = {names[name]: own for name, own in records.layers.items()}
    file = write(records)
    assert file.ByteSize() < len(quantized.content) + 150
    assert [(x.name, x.integer_kernel) for x in halfbyte.inspect(file).layers] == [
        (name, True) for name in names.values()
    ]
    for name, own in read(file).layers.items():
        np.testing.assert_equal(own.output_factors, records.layers[name].output_factors)
    plain = halfbyte.export(file).to_onnx()
    assert {node.name for node in plain.graph.node} >= set(names.values())
    assert "halfbyte.names" not in {entry.key for entry in plain.metadata_props}


def test_attributes_are_left_out_where_they_are_the_default(quantized):
    def attributes(model):
        nodes = (node for node in model.to_onnx().graph.node if node.op_type == "Conv")
        return [{x.name: list(x.ints) for x in node.attribute} for node in nodes]

    assert attributes(quantized)[0] == {"pads": [1, 1, 1, 1]}
    assert attributes(halfbyte.export(quantized))[0]["kernel_shape"] == [3, 3]


def test_a_scale_of_one_value_is_a_tensor_of_its_own():
    """OpenVINO refuses the file otherwise."""
    layers = {"b": layer(np.ones((200, 2, 1, 1)), 0.5), "y": layer(np.ones((1, 200, 1, 1)), 0.25)}
    grids = dict.fromkeys("aby", grid())
    graph = built("b = Conv(a) y = Conv(b)", grids, layers).graph
    assert [len(node.output) for node in graph.node if node.op_type == "Split"] == [1, 1]
