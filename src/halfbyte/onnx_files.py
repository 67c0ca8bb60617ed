"""Parse an ONNX file and its external data, within the size limit."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from halfbyte.errors import HalfbyteError, brief
from halfbyte.files import PathLike

MAX_MODEL_BYTES = 2**31 - 1  # The most that one protobuf message holds.
_CHECKPOINT_SUFFIXES = {".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".bin", ".safetensors"}


def is_checkpoint(file: Path) -> bool:
    return file.suffix.lower() in _CHECKPOINT_SUFFIXES


def read_onnx(path: PathLike) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    """Return the model, and the files that it was in."""
    file = Path(path)
    if is_checkpoint(file):
        raise HalfbyteError(
            f"{file} is a checkpoint, not an ONNX file; load it into its nn.Module and pass "
            "that to halfbyte.quantize, or convert it with torch.onnx.export"
        )
    try:
        _check_size(file, file.stat().st_size)
        model = onnx.load(file, format="protobuf", load_external_data=False)
        if not model.graph.node or not model.opset_import:
            raise DecodeError
        external = [(x.key, x.value) for t in model.graph.initializer for x in t.external_data]
        _check_size(file, sum(int(value) for key, value in external if key == "length"))
        onnx.load_external_data_for_model(model, str(file.parent))
    except OSError as error:
        raise HalfbyteError(f"cannot read {file}: {error.strerror}; check the path") from error
    except DecodeError as error:
        raise HalfbyteError(
            f"{file} is not an ONNX model, or is cut short; export or copy it again"
        ) from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise HalfbyteError(
            f"cannot read the external data of {file}: {brief(error)}; keep it beside the model"
        ) from error
    others = {file.parent / value for key, value in external if key == "location"}
    return model, tuple(part.resolve() for part in (file, *others))


def _check_size(file: Path, size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise HalfbyteError(f"{file} holds {size / 1e9:.1f} GB; models are limited to 2 GiB")
