"""Check `--report` before any long work, and record how the verb was called."""

import logging
import os
import reprlib
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from importlib import import_module
from inspect import signature
from typing import Any

from halfbyte._support.errors import brief, needs_extra
from halfbyte._support.files import PathLike, check_output, write_atomically

# The command's arguments, while the command line runs a verb.
ARGUMENTS: ContextVar[list[str] | None] = ContextVar("arguments", default=None)

log = logging.getLogger("halfbyte")


def prepare_report(
    path: PathLike | None,
    inputs: Iterable[PathLike],
    verb: Callable[..., Any],
    given: Mapping[str, Any],
) -> str:
    """Raise now if the report could not be written. Return the command or call that was made."""
    if path is None:
        return ""
    check_output(path, inputs)
    with needs_extra():
        import_module("halfbyte.report.page")
    if (arguments := ARGUMENTS.get()) is not None:
        return shlex.join(["halfbyte", *arguments])
    parameters = signature(verb).parameters.items()
    changed = (
        name for name, x in parameters if name != "progress" and not _same(given[name], x.default)
    )
    return f"halfbyte.{verb.__name__}({', '.join(f'{x}={_shown(given[x])}' for x in changed)})"


def write_report(path: PathLike, page: Callable[[], bytes]) -> dict[str, str]:
    """Return the finding `report_error` if this fails: the finished work must not be lost to it."""
    try:
        write_atomically(path, page())
    except (Exception, KeyboardInterrupt) as error:
        log.warning("The report was not written: %s", brief(error))
        return {"report_error": brief(error)}
    return {}


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _shown(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    plain = isinstance(value, int | float | Mapping | tuple | list)
    text = reprlib.repr(value) if plain else ""
    return (
        text
        if plain and "array(" not in text and "tensor(" not in text
        else f"<{type(value).__name__}>"
    )
