"""A quantized model as users hold it."""

import onnx
import pytest
from quickly import quick

import halfbyte


def test_a_model_is_never_saved_over_its_source(model_file):
    before = model_file.read_bytes()
    with pytest.raises(halfbyte.HalfbyteError, match="also an input"):
        quick(model_file, method="nearest").save(model_file)
    assert model_file.read_bytes() == before
    onnx.checker.check_model(model_file)
