"""The errors that halfbyte raises on purpose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfbyte.model import QuantizedModel


_EXTRAS = dict.fromkeys(["torch", "timm", "onnxscript", "jinja2", "matplotlib"], "quantize") | {
    "ray": "ray"
}


class HalfbyteError(Exception):
    """Something the user can put right. The message is one line: the cause, then the remedy."""


class CollapseError(HalfbyteError):
    """The quantized model no longer resembles the float one. It is attached as `model`."""

    def __init__(self, message: str, model: QuantizedModel) -> None:
        super().__init__(message)
        self.model = model


@contextmanager
def needs_extra() -> Iterator[None]:
    """Turn a missing package of an extra into the way to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        raise HalfbyteError(
            f"this needs {error.name}; in the halfbyte folder run: "
            f"pip install '.[{_EXTRAS[error.name]}]'"
        ) from error


def brief(error: BaseException) -> str:
    """Return another library's error as part of one line."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
