"""List a file's layers: bits, bytes, and which get integer kernels."""

from typing import Any

from halfbyte.api.sources import open_model
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.format.inspection import Inspection, inspection


def inspect(model: Any) -> Inspection:
    """Describe a quantized or float model. The installed ONNX Runtime is asked about kernels."""
    return inspection(open_model(model, Preprocessing())[0].proto)
