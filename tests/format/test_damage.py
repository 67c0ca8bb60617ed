import json
from contextlib import suppress
from dataclasses import fields

import numpy as np
import onnx
import pytest
from models import pictures, run

import halfbyte
from halfbyte import HalfbyteError
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.format import metadata

X = pictures(2)
VERBS = {
    "load": lambda file: (repr(model := halfbyte.load(file)), model.layers),
    "inspect": halfbyte.inspect,
    "export": halfbyte.export,
    "evaluate": lambda file: halfbyte.evaluate(file, X, file, threads=1),
    "engine": lambda file: halfbyte.Engine(file, 1),
}


def refused(content, file, cause, verbs=VERBS):
    file.write_bytes(content)
    for verb in verbs:
        with pytest.raises(HalfbyteError, match=cause):
            VERBS[verb](file)


def test_flipped_bits_and_cuts_give_a_refusal_or_what_onnx_runtime_gives(quantized, tmp_path):
    rng, file, content = np.random.default_rng(0), tmp_path / "damaged.onnx", quantized.content
    outside_weights = np.ones(len(content), bool)
    for tensor in quantized.to_onnx().graph.initializer:
        if (size := len(tensor.raw_data)) > 64:
            outside_weights[(start := content.find(tensor.raw_data)) : start + size] = False
    exported = 0
    for index, place in enumerate(rng.choice(np.flatnonzero(outside_weights), 80)):
        damaged = bytearray(content)
        damaged[place] ^= 1 << rng.integers(8)
        file.write_bytes(damaged if index % 10 else content[:place])
        results = {}
        for name, verb in VERBS.items():
            with suppress(HalfbyteError):
                results[name] = verb(file)
        if {"export", "evaluate"} <= results.keys():
            np.testing.assert_array_equal(run(results["export"], X), run(onnx.load(file), X))
            exported += 1
    assert 0 < exported < 40


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"pads", b"p\xe1ds", r"'p\\xe1ds' is not text"),
        (b"strides", b"stridew", "damaged: .*Unrecognized attribute: stridew"),
        (b"DequantizeLinear", b"DequantizeLinea\x1b", r"damaged: .*DequantizeLinea\\x1b"),
    ],
)
def test_a_spoilt_name_is_shown(quantized, tmp_path, old, new, cause):
    refused(quantized.content.replace(old, new, 1), tmp_path / "damaged.onnx", cause)


@pytest.mark.parametrize("operator", ["QuantizeLinear", "Mul"])
def test_scales_that_disagree_are_refused(quantized, tmp_path, operator):
    model = quantized.to_onnx()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(3), "other"))
    scales = {node.input[1] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    nodes = (node for node in model.graph.node if node.op_type == operator)
    next(node for node in nodes if node.input[1] in scales).input[1] = "other"
    refused(model.SerializeToString(), tmp_path / "x.onnx", "damaged", ["load", "export"])


@pytest.mark.parametrize(
    "notes",
    [
        {"preprocessing": [1]},
        {"preprocessing": {"meen": [0.5]}},
        {"preprocessing": {"mean": "grey"}},
        {"preprocessing": {"crop": []}},
        {"preprocessing": {"resize": [16.5]}},
        {"preprocessing": {"bgr": "no"}},
        {"preprocessing": {"interpolation": "bicubik"}},
        {"settings": None},
        {"settings": {"scales": ["row"]}},
        {"distance": {}},
        {"distance": {"samples": 8, "kl": "low"}},
        {"distance": {"samples": 8, "kk": 1}},
    ],
)
def test_notes_of_the_wrong_types_are_refused(quantized, tmp_path, notes):
    model = quantized.to_onnx()
    onnx.helper.set_model_props(model, {"halfbyte": json.dumps(quantized.notes | notes)})
    refused(model.SerializeToString(), tmp_path / "damaged.onnx", "metadata is damaged")


def test_every_field_of_preprocessing_can_be_stored():
    assert metadata._PREPROCESSING.keys() == {field.name for field in fields(Preprocessing)}


def test_a_file_that_only_the_checker_dislikes_opens(quantized):
    model = quantized.to_onnx()
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(model)
    assert len(halfbyte.inspect(model).layers) == 8
