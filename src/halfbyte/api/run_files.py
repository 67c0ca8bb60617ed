"""The arrays and pictures that `halfbyte run -o` writes."""

import io
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.files import check_output, write_atomically
from halfbyte.api.run import Answer, Predictor
from halfbyte.data.pictures import is_image
from halfbyte.report import drawing
from halfbyte.scoring.user_metric import by_sample, columns

JPEG_SUFFIXES = (".jpg", ".jpeg")


def save_arrays(model: Predictor, paths: Sequence[Path], output: Path) -> int:
    """Write all outputs into one file, and return the number of samples."""
    done = [(x.name, by_sample(x.outputs, 1)[0]) for x in model.predictions(paths)]
    write_atomically(output, _as_file(done, model.output_names, output.suffix.lower()))
    return len(done)


def save_picture(found: Iterator[Answer], output: Path) -> int:
    picture = next(found).drawn()
    if next(found, None):
        raise HalfbyteError(f"{output} holds one picture and there are several; give -o FOLDER/")
    write_atomically(output, drawing.encoded(picture, output.suffix.lower()))
    return 1


def check_folder(folder: Path, paths: Sequence[Path]) -> None:
    """Pictures that were written among the inputs would replace them, or be taken for more."""
    if folder.exists() and not folder.is_dir():
        raise HalfbyteError(f"{folder} is not a folder; choose another output name")
    for path in paths:
        beside = path.resolve().parent == folder.resolve() and is_image(path)
        if beside or folder.resolve().is_relative_to(path.resolve()):
            raise HalfbyteError(f"{folder} is among the input pictures; choose another folder")


def save_pictures(found: Iterable[Answer], folder: Path, inputs: Iterable[Path]) -> int:
    """Write each sample's picture under its own name, numbered on if that is taken."""
    by_inode = {path.stat().st_ino: path for path in inputs if path.exists()}
    taken: set[str] = set()
    for answer in found:
        own, source = answer.prediction.sample.name, answer.prediction.source
        stem = Path(own).stem if isinstance(own, str) else f"{source.stem}-{own}"
        lossy = Path(str(own)).suffix.lower() in JPEG_SUFFIXES and answer.task != "image"
        stems = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
        stem = next(x for x in stems if x.casefold() not in taken)
        taken.add(stem.casefold())
        target = folder / f"{stem}{'.jpg' if lossy else '.png'}"
        content = drawing.encoded(answer.drawn(), target.suffix)
        folder.mkdir(parents=True, exist_ok=True)
        same = target.exists() and by_inode.get(target.stat().st_ino)
        check_output(target, [same] if same else [])
        write_atomically(target, content)
    return len(taken)


def _as_file(
    predictions: Sequence[tuple[str, list[np.ndarray]]], names: Sequence[str], suffix: str
) -> bytes:
    """Return a .npy of the one output, or a .npz of all of them and of the `samples`' names.

    An output whose shape varies is stored as `NAME/SAMPLE_NUMBER`.
    """
    arrays: dict[str, Any] = {}
    file = io.BytesIO()
    for name, column in zip(names, columns([outputs for _, outputs in predictions]), strict=True):
        stacked = isinstance(column, np.ndarray)
        arrays |= {name: column} if stacked else {f"{name}/{k}": x for k, x in enumerate(column)}
    if suffix == ".npy":
        if len(arrays) > 1:
            raise HalfbyteError("the outputs do not form one array; name the file .npz")
        np.save(file, *arrays.values())
    else:
        samples = np.array([name for name, _ in predictions])
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an output named `file`.
            for name, array in {"samples": samples, **arrays}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
    return file.getvalue()
