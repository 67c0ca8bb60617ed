"""Outputs are written whole or not at all, and never over an input."""

import os
import sys
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from halfbyte._support.errors import HalfbyteError

PathLike = str | os.PathLike[str]

_ATTEMPTS = 8


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raise now if writing `path` would fail later or destroy one of `inputs`."""
    target = Path(path)
    try:
        if target.exists():
            if not target.is_file():
                raise HalfbyteError(f"{target} is not a regular file; give the output a file name")
            if any(Path(source).exists() and target.samefile(source) for source in inputs):
                raise HalfbyteError(f"{target} is also an input; choose another output name")
        tempfile.TemporaryFile(dir=Path(os.path.realpath(target)).parent).close()
    except OSError as error:
        raise _unwritable(target, error) from error


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content`. On any failure an existing file stays as it was."""
    target = Path(os.path.realpath(path))
    stem = f".halfbyte-{zlib.crc32(os.fsencode(target.name)):08x}"
    try:
        _remove_abandoned(target.parent.glob(f"{stem}-*.partial"))
        # Another writer may take a partial for abandoned in the instant before or after it is held,
        # and Windows refuses to replace a file while another does so.
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return _write(
                    target.with_name(f"{stem}-{uuid.uuid4().hex}.partial"), target, content
                )
            except (FileNotFoundError, PermissionError):
                if attempt == _ATTEMPTS:
                    raise
                time.sleep(0.005 * attempt)
    except OSError as error:
        raise _unwritable(target, error) from error


def _write(partial: Path, target: Path, content: bytes) -> None:
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # Where files cannot be held, none is taken for abandoned.
                _hold(file)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


def _remove_abandoned(partials: Iterable[Path]) -> None:
    """A partial file that nobody holds was left by a run that was killed."""
    for partial in partials:
        with suppress(OSError):
            with partial.open("r+b") as file:
                _hold(file)
            partial.unlink()


def _hold(file: BinaryIO) -> None:
    """Claim an open file until it is closed or the process dies, or raise if another has it."""
    if sys.platform != "win32":  # There, being open is enough to keep a file from being removed.
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _unwritable(path: Path, error: OSError) -> HalfbyteError:
    return HalfbyteError(f"cannot write {path}: {error.strerror}; choose another output path")
