"""What a file says about itself, in ONNX's `metadata_props`."""

import base64
import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL.Image import Resampling

from halfbyte._support.errors import HalfbyteError
from halfbyte.format.records import QuantizedLayer

FORMAT_VERSION = 2
NOTES_KEY = "halfbyte"
FACTORS_KEY = "halfbyte.factors"
NAMES_KEY = "halfbyte.names"
_MOST_NAME_BYTES = 1 << 24
_DAMAGED = "the file's halfbyte metadata is damaged; copy it again, or quantize again"
_SIDES = ("input_factors", "output_factors")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_a(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


def _some(*kinds: type) -> Callable[[Any], bool]:
    """Accept one finite number of these kinds, or a list of them."""
    return lambda value: all(
        type(x) in kinds and abs(x) < math.inf
        for x in (value if value and isinstance(value, list) else [value])
    )


_PREPROCESSING = {
    "mean": _some(int, float),
    "std": _some(int, float),
    "resize": _some(int),
    "crop": _some(int),
    "bgr": lambda value: value in (False, True),
    "letterbox": lambda value: value in (False, True),
    "interpolation": lambda value: str(value).upper() in Resampling.__members__,
}
_SETTINGS = {
    "method": _is_a(str),
    "weights": _is_number,
    "activations": _is_number,
    "scales": lambda value: value in ("channel", "tensor", "fixed-point"),
}
DISTANCES = ("samples", "agreement", "kl", "snr_db")


def _is_metric(value: Any) -> bool:
    """Accept the metric's name, the file's score and the float model's."""
    named = isinstance(value, list) and len(value) == 3 and isinstance(value[0], str)
    return named and all(map(_is_number, value[1:]))


def _fits(value: Any, rules: Mapping[str, Callable[[Any], bool]], closed: bool = False) -> bool:
    """Say whether a mapping follows `rules`. If `closed`, it may have no other keys."""
    return isinstance(value, dict) and all(
        rules[key](item) if key in rules else not closed for key, item in value.items()
    )


_NOTES = {
    "settings": lambda value: _fits(value, _SETTINGS),
    "preprocessing": lambda value: _fits(value, _PREPROCESSING, closed=True),
    "distance": lambda value: (
        _fits(value, dict.fromkeys(DISTANCES, _is_number), closed=True) and "samples" in value
    ),
    "metric": _is_metric,
    "task": _is_a(str),
    "float_bytes": _is_number,
    "real_samples": _is_number,
    "checked_on": _is_a(str),
    "collapsed": _is_a(bool),
}


def encode_notes(notes: Mapping[str, Any]) -> str:
    return json.dumps({**notes, "format": FORMAT_VERSION}, sort_keys=True, separators=(",", ":"))


def decode_notes(properties: Mapping[str, str]) -> dict[str, Any]:
    """Return the notes of a halfbyte file, and nothing for any other."""
    if NOTES_KEY not in properties:
        return {}
    try:
        notes = json.loads(properties[NOTES_KEY])
        newer = notes["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise HalfbyteError(_DAMAGED) from error
    if newer:
        raise HalfbyteError(
            f"the file has format version {notes['format']} and this release reads up to "
            f"{FORMAT_VERSION}; upgrade halfbyte"
        )
    if not _fits(notes, _NOTES):
        raise HalfbyteError(_DAMAGED)
    return notes


def _deflated(content: bytes) -> str:
    return base64.b85encode(zlib.compress(content, 9)).decode()


def _inflated(text: str, longest: int, version: int = FORMAT_VERSION) -> bytes:
    decode = base64.b64decode if version == 1 else base64.b85decode
    return zlib.decompressobj().decompress(decode(text), longest)


def encode_names(names: list[str]) -> str:
    return _deflated(json.dumps(names, separators=(",", ":")).encode())


def decode_names(text: str) -> list[str]:
    return [str(name) for name in json.loads(_inflated(text, _MOST_NAME_BYTES))]


def encode_factors(layers: Mapping[str, QuantizedLayer]) -> str:
    """Join each layer's input and output factors, each behind its length as a uint32."""
    vectors = (getattr(layers[name], side) for name in sorted(layers) for side in _SIDES)
    parts = (b"" if vector is None else vector.tobytes() for vector in vectors)
    return _deflated(b"".join(len(part).to_bytes(4, "little") + part for part in parts))


def decode_factors(
    text: str, layers: Mapping[str, QuantizedLayer], version: int
) -> dict[str, QuantizedLayer]:
    """Return `layers` with the factors that `encode_factors` stored."""
    longest = sum(8 + 2 * layer.codes.size for layer in layers.values())
    joined = _inflated(text, longest, version)
    restored, offset = dict(layers), 0
    for name in sorted(layers):
        for side in _SIDES:
            length = int.from_bytes(joined[offset : offset + 4], "little")
            vector: Any = np.frombuffer(joined, np.uint8, length, offset + 4) if length else None
            restored[name] = replace(restored[name], **{side: vector})
            offset += 4 + length
    return restored
