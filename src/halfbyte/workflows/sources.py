"""Open whatever was given as a model."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import check_path, peek_arrays
from halfbyte.errors import HalfbyteError, needs_extra
from halfbyte.model import QuantizedModel, notes_of
from halfbyte.onnx_files import is_checkpoint, read_onnx


@dataclass(frozen=True)
class Source:
    """A model in ONNX form, with the preprocessing that it came with and the files it is in."""

    proto: onnx.ModelProto
    preprocessing: Preprocessing
    files: tuple[Path, ...] = ()


def open_model(model: Any, given: Preprocessing, data: Any = None) -> tuple[Source, Any]:
    """Return the model, with `given` laid over its own preprocessing, and `data` to go on with."""
    if isinstance(model, QuantizedModel):
        return _onnx_source(model.to_onnx(), given, model.sources), data
    if isinstance(model, onnx.ModelProto):
        return _onnx_source(copy.deepcopy(model), given, ()), data  # Passes may rename its tensors.
    named = isinstance(model, str | os.PathLike)
    if named and not (str(model).startswith("timm/") and _is_hub_name(Path(model))):
        if _is_hub_name(path := Path(model)) and path.name == model and not is_checkpoint(path):
            raise HalfbyteError(f"there is no file {model}; for a hub model, give timm/{model}")
        proto, files = read_onnx(model)
        return _onnx_source(proto, given, files), data
    with needs_extra():
        from halfbyte.graph import pytorch

        module = pytorch.download(str(model)) if named else model
    if not isinstance(module, pytorch.nn.Module):
        raise HalfbyteError(
            f"cannot use a {type(model).__name__} as a model; give an ONNX file, timm/NAME or an "
            "nn.Module"
        )
    module = pytorch.unwrapped(module)
    config = getattr(module, "pretrained_cfg", None)
    preprocessing = given.over(Preprocessing.from_hub(config)) if config else given
    arrays, data = peek_arrays(data)
    inputs = pytorch.guess_inputs(module, arrays, preprocessing.crop or preprocessing.resize)
    return Source(pytorch.export(module, inputs), preprocessing), data


def _is_hub_name(path: Path) -> bool:
    return not path.exists() and path.suffix.lower() != ".onnx"


def _onnx_source(proto: onnx.ModelProto, given: Preprocessing, files: tuple[Path, ...]) -> Source:
    stored = Preprocessing(**notes_of(proto).get("preprocessing", {}))
    return Source(proto, given.over(stored), files)


def data_files(*sources: Any) -> tuple[Path, ...]:
    return tuple(Path(data).resolve() for data in sources if isinstance(data, str | os.PathLike))


def check_data(*sources: Any) -> None:
    """Raise now for a path with no samples, before a model is downloaded or loaded."""
    for source in sources:
        if isinstance(source, str | os.PathLike):
            check_path(Path(source))
