"""The errors that halfbyte raises on purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfbyte.model import QuantizedModel


class HalfbyteError(Exception):
    """Something the user can put right. The message is one line: the cause, then the remedy."""


class CollapseError(HalfbyteError):
    """The quantized model no longer resembles the float one. It is attached as `model`."""

    def __init__(self, message: str, model: QuantizedModel) -> None:
        super().__init__(message)
        self.model = model


def brief(error: BaseException) -> str:
    """Return another library's error as part of one line."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
