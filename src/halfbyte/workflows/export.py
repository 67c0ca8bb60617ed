"""The same integers as plain int8 QDQ, for old runtimes and NPU toolchains."""

from typing import Any

from halfbyte.data.preprocessing import Preprocessing
from halfbyte.errors import HalfbyteError
from halfbyte.files import PathLike
from halfbyte.format.opsets import lowest_opset
from halfbyte.format.reader import read
from halfbyte.format.writer import write
from halfbyte.model import QuantizedModel
from halfbyte.runtime import open_session
from halfbyte.workflows.sources import open_model


def export(model: Any, path: PathLike | None = None) -> QuantizedModel:
    """Return the model with unpacked weights at the oldest opset it can have; save it to `path`."""
    source = open_model(model, Preprocessing())[0]
    records = read(source.proto)
    if not records.notes:
        raise HalfbyteError("the model was not written by halfbyte; pass it to quantize first")
    integer = {name: layer for name, layer in records.layers.items() if layer.integer}
    if not integer:
        raise HalfbyteError(
            "the model's grids have no int8 QDQ form; quantize with --method auto or nearest and "
            "--activations 8 or fewer"
        )
    records.layers |= {name: layer.with_positive_scales() for name, layer in integer.items()}
    plain = lowest_opset(write(records, packed=False))
    exported = QuantizedModel(plain.SerializeToString(), source.files)
    open_session(exported.content, 1)
    if path is not None:
        exported.save(path)
    return exported
