"""Standard output and error, which may be full, closed or short of characters."""

import codecs
import io
import logging
import os
import sys
from contextlib import suppress

from halfbyte._support.text import printable, printable_record

_PLAIN = str.maketrans({"±": "+/-", "…": "..."})


def prepare() -> None:
    codecs.register_error("halfbyte", _in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="halfbyte")
    handler = logging.StreamHandler()
    handler.addFilter(printable_record)  # Other libraries' lines name layers too.
    logging.basicConfig(format="%(message)s", handlers=[handler])
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # It warns at length of a damaged graph.


def _in_ascii(error: UnicodeError) -> tuple[bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_PLAIN)
    return text.encode("ascii", "backslashreplace"), error.end


def finish(error: str) -> None:
    """Show `error`, if any. What cannot be written is dropped, or Python would complain at exit."""
    if error and sys.stderr:
        with suppress(OSError):
            print("error:", printable(error), file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
