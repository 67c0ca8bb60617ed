"""The errors that halfbyte raises on purpose."""

from __future__ import annotations

import sys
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
            f"this needs {error.name}; run: {_install_line(_EXTRAS[error.name])}"
        ) from error


def _install_line(extra: str) -> str:
    """This Python already has this version, so pip adds only the extra, from any folder."""
    from importlib.metadata import version

    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f'{python} -m pip install "halfbyte[{extra}]=={version("halfbyte")}"'


@contextmanager
def damaged_file() -> Iterator[None]:
    """Turn the ways in which a malformed graph fails into one message."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AssertionError, RuntimeError) as error:
        raise HalfbyteError(f"the file is damaged ({brief(error)}); quantize again") from error


def brief(error: BaseException) -> str:
    """Return another library's error as part of one line."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
