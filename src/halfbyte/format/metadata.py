"""What a file says about itself, in ONNX's `metadata_props`."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte.errors import HalfbyteError
from halfbyte.format.records import QuantizedLayer

FORMAT_VERSION = 1
NOTES_KEY = "halfbyte"
FACTORS_KEY = "halfbyte.factors"
_SIDES = ("input_factors", "output_factors")


def encode_notes(notes: Mapping[str, Any]) -> str:
    return json.dumps({**notes, "format": FORMAT_VERSION}, sort_keys=True, separators=(",", ":"))


def decode_notes(properties: Mapping[str, str]) -> dict[str, Any]:
    """Return the notes of a halfbyte file, and nothing for any other."""
    if NOTES_KEY not in properties:
        return {}
    try:
        notes = json.loads(properties[NOTES_KEY])
        newer = notes["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise HalfbyteError("the file's halfbyte metadata is damaged; quantize again") from error
    if newer:
        raise HalfbyteError(
            f"the file has format version {notes['format']} and this release reads up to "
            f"{FORMAT_VERSION}; upgrade halfbyte"
        )
    return notes


def encode_factors(layers: Mapping[str, QuantizedLayer]) -> str:
    """Join each layer's input and output factors, each behind its length as a uint32."""
    vectors = (getattr(layers[name], side) for name in sorted(layers) for side in _SIDES)
    parts = (b"" if vector is None else vector.tobytes() for vector in vectors)
    joined = b"".join(len(part).to_bytes(4, "little") + part for part in parts)
    return base64.b64encode(zlib.compress(joined, 9)).decode()


def decode_factors(text: str, layers: Mapping[str, QuantizedLayer]) -> dict[str, QuantizedLayer]:
    """Return `layers` with the factors that `encode_factors` stored."""
    longest = sum(8 + 2 * layer.codes.size for layer in layers.values())
    joined = zlib.decompressobj().decompress(base64.b64decode(text), longest)
    restored, offset = dict(layers), 0
    for name in sorted(layers):
        for side in _SIDES:
            length = int.from_bytes(joined[offset : offset + 4], "little")
            vector: Any = np.frombuffer(joined, np.uint8, length, offset + 4) if length else None
            restored[name] = replace(restored[name], **{side: vector})
            offset += 4 + length
    return restored
