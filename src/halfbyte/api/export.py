"""Write a quantized model's integers in the form that another runtime takes."""

from typing import Any

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.files import PathLike, check_output, write_atomically
from halfbyte.api.model import QuantizedModel
from halfbyte.api.sources import open_model
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.format.reader import read
from halfbyte.targets import target_for


def export(model: Any, path: PathLike | None = None) -> QuantizedModel:
    """Return the model with unpacked weights at the oldest opset it can have; save it to `path`."""
    source, target = open_model(model, Preprocessing())[0], target_for(path)
    if path is not None:
        check_output(path, source.files)
    if not (records := read(source.proto)).notes:
        raise HalfbyteError("the model was not written by halfbyte; pass it to quantize first")
    target.check(records)
    exported = QuantizedModel(target.write(records, source.proto), source.files)
    if path is not None:
        write_atomically(path, exported.content)
    return exported
