"""Refuse a model that parses but is damaged, before anything trips over it."""

from typing import Any

import onnx

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte.format.metadata import NOTES_KEY, decode_notes
from halfbyte.onnxkit.files import all_parts
from halfbyte.onnxkit.runtime import open_session

_TYPES = frozenset(onnx.TensorProto.DataType.values())


def notes_of(proto: onnx.ModelProto) -> dict[str, Any]:
    """Return a model's notes, if it has any. Every verb starts here, so damage is refused here."""
    if cause := _damage(proto) or _invalidity(proto):
        raise HalfbyteError(f"the file is damaged: {cause}; copy it or make it again")
    return decode_notes({entry.key: entry.value for entry in proto.metadata_props})


def _invalidity(proto: onnx.ModelProto) -> str | None:
    """The engine and `export` read halfbyte's files with no runtime to vouch for them. ONNX's
    checker is quick but stricter than ONNX Runtime, which so has the last word."""
    if all(entry.key != NOTES_KEY for entry in proto.metadata_props):
        return None
    content = proto.SerializeToString()
    try:
        onnx.checker.check_model(content, full_check=True)
    except Exception:  # Its errors share no narrower base class.
        try:
            open_session(content, 1)
        except HalfbyteError as error:
            return brief(error.__cause__ or error)
    return None


def _damage(proto: onnx.ModelProto) -> str | None:
    parts = list(all_parts(proto, "the file"))
    types = {x.data_type for x in parts if isinstance(x, onnx.TensorProto)}
    types |= {x.elem_type for x in parts if isinstance(x, onnx.TypeProto.Tensor)}
    return None if types <= _TYPES else "a tensor is of no known type"
