"""The errors that halfbyte raises on purpose."""

import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from halfbyte._support.text import printable

_EXTRAS = dict.fromkeys(["torch", "timm", "onnxscript", "jinja2", "matplotlib"], "quantize") | {
    "ray": "ray"
}
# Colours, ONNX Runtime's error codes, and the C++ places and signatures that it names.
_INTERNALS = re.compile(
    r"\x1b\[[\d;]*m|\[ONNXRuntimeError\] : \d+ : \w+ : |"
    r"\S+\.(?:cc|cpp|h):\d+ "
    r"(?:[^()]*::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])?)?"
)
_MALFORMED = (ValueError, TypeError, LookupError, AssertionError, RuntimeError, AttributeError,
              ArithmeticError, zlib.error)  # fmt: skip


class HalfbyteError(Exception):
    """Something the user can put right. The message is one line: the cause, then the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


@contextmanager
def needs_extra() -> Iterator[None]:
    """Turn a missing package of an extra into the way to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        raise HalfbyteError(
            f"this needs {error.name}; run: {install_line(_EXTRAS[error.name])}"
        ) from error


def install_line(extra: str) -> str:
    """This Python already has this version, so pip adds only the extra, from any folder."""
    from importlib.metadata import version

    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f'{python} -m pip install "halfbyte[{extra}]=={version("halfbyte")}"'


@contextmanager
def damaged_file() -> Iterator[None]:
    """Turn the ways in which a malformed graph fails into one message."""
    try:
        yield
    except _MALFORMED as error:  # Their own words would name only our variables.
        raise HalfbyteError(
            "the file is damaged, or its graph is in an unknown form; copy it or make it again"
        ) from error


def brief(error: BaseException) -> str:
    """Return another library's error as part of one line."""
    words = _INTERNALS.sub("", str(error)[:4000]).split()
    return " ".join(words)[:300].rstrip(".") or type(error).__name__
