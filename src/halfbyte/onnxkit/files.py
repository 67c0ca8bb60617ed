"""Parse an ONNX file and its external data, within the size limit."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte._support.files import PathLike

MAX_MODEL_BYTES = 2**31 - 1  # The most that one protobuf message holds.
_CHECKPOINT_SUFFIXES = {".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".bin", ".safetensors"}
_OTHER_SUFFIXES = _CHECKPOINT_SUFFIXES | set(
    """.tflite .lite .litert .pb .pbtxt .h5 .hdf5 .keras .engine .plan .trt .ort .pte .pt2 .ptl .jit
    .torchscript .mlmodel .mlpackage .xml .blob .param .ncnn .mnn .rknn .dlc .hef .kmodel .espdl
    .nb .pdmodel .caffemodel .prototxt .gguf .h .hpp .c .cc .cpp .so .wasm .json .txt .textproto
    .onnxtxt .npy .npz .html .zip .gz .tar""".split()  # noqa: SIM905
)
_REMARKS = ("doc_string", "producer_name", "producer_version")


def is_checkpoint(file: Path) -> bool:
    return file.suffix.lower() in _CHECKPOINT_SUFFIXES


def check_onnx_name(path: PathLike) -> None:
    """Refuse to write ONNX under a name that promises another format."""
    if (suffix := Path(path).suffix).lower() in _OTHER_SUFFIXES:
        raise HalfbyteError(
            f"cannot write {path}: halfbyte writes ONNX, not {suffix}; end the name in .onnx"
        )


def read_onnx(path: PathLike) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    """Return the model, `standardized`, and the files that it was in."""
    file = Path(path)
    if is_checkpoint(file):
        raise HalfbyteError(
            f"{file} is a checkpoint, not an ONNX file; load it into its nn.Module and pass "
            "that to halfbyte.quantize, or convert it with torch.onnx.export"
        )
    try:
        _check_size(file, file.stat().st_size)
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except OSError as error:
        raise HalfbyteError(f"cannot read {file}: {error.strerror}; check the path") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.opset_import:
        raise HalfbyteError(
            f"{file} is not an ONNX model, or is cut short; export or copy it again"
        )
    parts = list(all_parts(model, file))
    try:
        others = _load_external(file, _external(parts))
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # The last is a loop of links.
        raise HalfbyteError(
            f"cannot read the external data of {file}: {brief(error)}; keep it beside the model"
        ) from error
    _standardize(parts, file)
    return model, (file.resolve(), *others)


def standardized(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make sparse constants dense and spell the standard domain "", in place."""
    parts = list(all_parts(model, "the model"))
    if _external(parts):
        raise HalfbyteError(
            "the model's external data is not loaded; give the path of its file instead"
        )
    _standardize(parts, "the model")
    return model


@cache
def _nested_fields(descriptor: Any) -> tuple[list[str], list[str]]:
    """Return the names of a message's fields of text, and of those that hold messages."""
    texts = [field.name for field in descriptor.fields if field.type == field.TYPE_STRING]
    return texts, [field.name for field in descriptor.fields if field.message_type]


def all_parts(message: Any, source: PathLike) -> Iterator[Any]:
    """Yield a message and all those within it. Protobuf gives text that is not UTF-8 as bytes."""
    yield message
    texts, children = _nested_fields(message.DESCRIPTOR)
    for name in texts:
        if isinstance(value := getattr(message, name), str):
            continue
        if name in _REMARKS:
            message.ClearField(name)
            continue
        for text in [value] if isinstance(value, bytes) else value:
            if isinstance(text, bytes):
                shown = text[:60].decode(errors="backslashreplace")
                raise HalfbyteError(
                    f"{source} is damaged: the name '{shown}' is not text; export or copy it again"
                )
    for name in children:
        if not hasattr(value := getattr(message, name), "DESCRIPTOR"):
            for child in value:
                yield from all_parts(child, source)
        elif message.HasField(name):
            yield from all_parts(value, source)


def _external(parts: list[Any]) -> list[onnx.TensorProto]:
    return [x for x in parts if isinstance(x, onnx.TensorProto) and uses_external_data(x)]


def _load_external(file: Path, tensors: list[onnx.TensorProto]) -> set[Path]:
    """Read the tensors' contents into them, and return the files that held them."""
    spans = []
    for tensor in tensors:
        info = ExternalDataInfo(tensor)
        source, start = _data_file(file, info.location), info.offset or 0
        bits = math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth
        length = info.length or math.ceil(bits / 8)
        if not 0 <= start <= start + length <= source.stat().st_size:
            raise ValueError(f"{info.location} is cut short")
        spans.append((source, start, length))
    _check_size(file, file.stat().st_size + sum(length for _, _, length in spans))
    for tensor, (source, start, length) in zip(tensors, spans, strict=True):
        with source.open("rb") as stream:
            stream.seek(start)
            tensor.raw_data = stream.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return {source for source, _, _ in spans}


def _data_file(file: Path, location: str) -> Path:
    """Return the real file at a location, which must lie with the model.

    That is within the model's folder or, if the model is a link, in the folder that it points
    into. The Hugging Face cache is so, and may link on to CACHE/blobs/XX from CACHE/REPO/blobs.
    """
    relative = Path(os.path.normpath(location))
    if not relative.anchor and ".." not in relative.parts:
        real = (file.parent / relative).resolve()
        allowed = real.is_relative_to(file.parent.resolve())
        if file.is_symlink():
            blobs = (file.parent / file.readlink()).parent.resolve()
            allowed |= real.parent == blobs or real.parent.parent == blobs.parent.parent / "blobs"
        if allowed:
            if not real.is_file():
                raise ValueError(f"there is no file {location}")
            return real
    raise ValueError(f"{location} lies outside the model's folder")


def _standardize(parts: list[Any], source: PathLike) -> None:
    sparse = [part for part in parts if isinstance(part, onnx.SparseTensorProto)]
    _check_size(source, sum(4 * math.prod(tensor.dims) for tensor in sparse))
    for part in parts:
        if isinstance(part, onnx.NodeProto | onnx.OperatorSetIdProto) and part.domain == "ai.onnx":
            part.domain = ""
        if isinstance(part, onnx.GraphProto):
            part.initializer.extend(_dense(x, source) for x in part.sparse_initializer)
            part.ClearField("sparse_initializer")
        elif isinstance(part, onnx.AttributeProto) and part.name == "sparse_value":
            part.CopyFrom(onnx.helper.make_attribute("value", _dense(part.sparse_tensor, source)))


def _dense(sparse: onnx.SparseTensorProto, source: PathLike) -> onnx.TensorProto:
    try:
        values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        array = np.zeros(sparse.dims, values.dtype)
        array.put(
            np.ravel_multi_index(places.T, array.shape) if places.ndim > 1 else places, values
        )
    except (ValueError, TypeError, LookupError) as error:
        raise HalfbyteError(
            f"{source} has a damaged sparse tensor: {brief(error)}; export or copy it again"
        ) from error
    return onnx.numpy_helper.from_array(array, sparse.values.name)


def _check_size(source: PathLike, size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise HalfbyteError(f"{source} holds {size / 1e9:.1f} GB; models are limited to 2 GiB")
