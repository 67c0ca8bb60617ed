"""Outputs are written whole or not at all, and never over an input."""

import os
import tempfile
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path

from halfbyte.errors import HalfbyteError

PathLike = str | os.PathLike[str]


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raise now if writing `path` would fail later or destroy one of `inputs`."""
    target = Path(path)
    try:
        if target.exists():
            if not target.is_file():
                raise HalfbyteError(f"{target} is not a regular file; give the output a file name")
            if any(Path(source).exists() and target.samefile(source) for source in inputs):
                raise HalfbyteError(f"{target} is also an input; choose another output name")
        tempfile.TemporaryFile(dir=target.resolve().parent).close()
    except OSError as error:
        raise _unwritable(target, error) from error


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content`. On any failure an existing file stays as it was."""
    target = Path(path).resolve()
    stem = f".halfbyte-{zlib.crc32(os.fsencode(target.name)):08x}"
    partial = target.with_name(f"{stem}-{uuid.uuid4().hex}.partial")
    try:
        for stale in target.parent.glob(f"{stem}-*.partial"):  # Left by a run that was killed.
            stale.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise _unwritable(target, error) from error
    finally:
        partial.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> HalfbyteError:
    return HalfbyteError(f"cannot write {path}: {error.strerror}; choose another output path")
