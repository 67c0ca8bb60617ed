import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import Residual, exported, pictures, run, settled
from torch import nn

import halfbyte
from halfbyte.format.reader import read
from halfbyte.format.writer import write


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": 3, "activations": 5},
        {"activations": 32},
        {"method": "aciq", "activations": 4},
        {"method": "nearest", "weights": 8},
    ],
)
def test_reading_and_writing_again_changes_nothing(options):
    model = exported(settled(Residual, nn.SiLU))
    first = halfbyte.quantize(model, pictures(34), samples=32, **options)
    second = write(read(first.to_onnx()))
    onnx.checker.check_model(second, full_check=True)
    np.testing.assert_array_equal(run(second, pictures(4, 1)), run(first, pictures(4, 1)))
    again = read(second)
    assert again.notes == first.notes
    np.testing.assert_equal(
        {name: asdict(layer) for name, layer in again.layers.items()},
        {name: asdict(layer) for name, layer in first.layers.items()},
    )


def test_load_loses_nothing(quantized, tmp_path):
    quantized.save(tmp_path / "a.onnx")
    loaded = halfbyte.load(tmp_path / "a.onnx")
    assert loaded.content == quantized.content
    assert loaded.distance == quantized.distance
    assert loaded.notes["format"] == 2
    assert any(layer.output_factors is not None for layer in loaded.layers.values())


def test_a_newer_format_is_refused(quantized, tmp_path):
    model = quantized.to_onnx()
    onnx.helper.set_model_props(model, {"halfbyte": json.dumps({"format": 3})})
    onnx.save(model, tmp_path / "new.onnx")
    with pytest.raises(halfbyte.HalfbyteError, match="upgrade halfbyte"):
        halfbyte.load(tmp_path / "new.onnx")


def test_export_holds_the_same_integers_as_plain_qdq(mixed):
    _, packed = mixed
    plain = halfbyte.export(packed)
    model = plain.to_onnx()
    assert model.opset_import[0].version == 13
    assert not {node.op_type for node in model.graph.node} & {"Cast", "Split", "Gather", "Mul"}
    for name, layer in packed.layers.items():
        np.testing.assert_array_equal(plain.layers[name].weight(), layer.weight())
        np.testing.assert_array_equal(plain.layers[name].scale, np.abs(layer.scale))
    np.testing.assert_array_equal(run(plain, pictures(4, 1)), run(packed, pictures(4, 1)))
    assert all(layer.integer_kernel for layer in halfbyte.inspect(plain).layers)


def test_inspect_describes_a_float_model(residual):
    layers = halfbyte.inspect(residual).layers
    assert [layer.operator for layer in layers] == ["Conv"] * 7 + ["Gemm"]
    assert (layers[0].weight_bits, layers[0].bytes) == (32, 16 * 27 * 4)
    assert not any(layer.integer_kernel for layer in layers)


def test_a_file_of_format_1_still_opens():
    """The file holds a seeded random network with mixed widths, written by release 0.1.0."""
    model = halfbyte.load(Path(__file__).with_name("format1.onnx"))
    assert {int(bits) for layer in model.layers.values() for bits in layer.bits} == {*range(2, 9)}
    assert any(layer.output_factors is not None for layer in model.layers.values())
    np.testing.assert_array_equal(run(halfbyte.export(model), pictures(2)), run(model, pictures(2)))
