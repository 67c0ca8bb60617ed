"""Refuse a model that parses but is damaged, before anything trips over it."""

from typing import Any

import onnx

from halfbyte.errors import HalfbyteError, brief
from halfbyte.format.metadata import NOTES_KEY
from halfbyte.runtime import open_session

_TYPES = frozenset(onnx.TensorProto.DataType.values())


def check_intact(proto: onnx.ModelProto) -> None:
    if cause := _damage(proto) or _invalidity(proto):
        raise HalfbyteError(f"the file is damaged: {cause}; copy it or make it again")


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


def _damage(message: Any) -> str | None:
    for field in message.DESCRIPTOR.fields:
        if field.type == field.TYPE_MESSAGE:
            value = getattr(message, field.name)
            if hasattr(value, "DESCRIPTOR"):
                value = [value] if message.HasField(field.name) else []
            if cause := next(filter(None, map(_damage, value)), None):
                return cause
        elif field.type == field.TYPE_STRING:
            value = getattr(message, field.name)
            # Protobuf gives bytes for a string that is not UTF-8.
            for text in [value] if isinstance(value, str | bytes) else value:
                if isinstance(text, bytes):
                    return f"'{text[:60].decode(errors='backslashreplace')}' is not text"
        elif (
            field.name in ("data_type", "elem_type") and getattr(message, field.name) not in _TYPES
        ):
            return "a tensor is of no known type"
    return None
