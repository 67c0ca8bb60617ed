"""Read .npy and .npz files one sample at a time, so that their size does not matter."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from halfbyte._support.errors import HalfbyteError, brief


class StoredArray:
    """An array in an open .npy stream. Reading rows in rising order never rewinds it."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        self._whole: np.ndarray | None = None
        with _reading(path):
            old = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            self.shape, self._by_column, self.dtype = read(file)
            self._start = file.tell()
        if self.dtype.hasobject:
            raise HalfbyteError(
                f"{path} holds pickled objects, which are never loaded; save np.stack(samples)"
            )

    def __getitem__(self, index: int) -> np.ndarray:
        with _reading(self._path):
            if self._by_column:  # A sample is spread over the whole file.
                if self._whole is None:
                    self._file.seek(0)
                    self._whole = np.lib.format.read_array(self._file)
                return self._whole[index]
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            self._file.seek(self._start + index * size)
            return np.frombuffer(self._file.read(size), self.dtype).reshape(self.shape[1:])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise HalfbyteError(
            f"{path} is not a whole .npy or .npz file ({brief(error)}); save it again with NumPy"
        ) from error


def open_arrays(path: Path, stack: ExitStack) -> dict[str, Any]:
    """Return the file's arrays by name. They are readable until `stack` closes."""
    with _reading(path):
        if path.suffix.lower() == ".npy":
            return {"": StoredArray(stack.enter_context(path.open("rb")), path)}
        archive = stack.enter_context(zipfile.ZipFile(path))
        return {
            name.removesuffix(".npy"): StoredArray(stack.enter_context(archive.open(name)), path)
            for name in archive.namelist()
        }


def as_array(value: Any) -> Any:
    """Return a torch tensor or a list as an array, and anything with a shape as it is."""
    if hasattr(value, "detach"):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return value if hasattr(value, "shape") else np.asarray(value)


def loaded(array: Any, rows: Sequence[int] | None = None) -> np.ndarray:
    """Return these rows of an array that may still be in its file, or the whole of it."""
    if rows is None and isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    if not array.shape:
        return array[0]
    rows = range(array.shape[0]) if rows is None else rows
    return np.array([array[row] for row in rows], array.dtype).reshape(-1, *array.shape[1:])
