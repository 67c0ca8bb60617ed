"""`halfbyte run`: images or arrays through the engine."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import read_samples
from halfbyte.engine.session import Engine
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.runtime import Runner
from halfbyte.scoring.user_metric import by_sample, columns
from halfbyte.tasks.classify import Classify
from halfbyte.tasks.task import Evidence

Prediction = tuple[str, list[np.ndarray]]


class _EngineRunner(Runner):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.inputs = engine, engine.inputs

    def call(self, feeds: Feeds) -> list[np.ndarray]:
        return [np.atleast_1d(output) for output in self._engine.run(None, feeds)]


def predict(engine: Engine, paths: Sequence[Path], given: Preprocessing) -> Iterator[Prediction]:
    """Yield each sample's name and outputs, without a batch axis."""
    preprocessing = given.over(Preprocessing(**engine.notes.get("preprocessing", {})))
    runner = _EngineRunner(engine)
    for path in paths:
        for sample in read_samples(path, runner):
            outputs = runner.run(runner.completed(sample.feeds(engine.inputs, preprocessing)))
            name = sample.name if isinstance(sample.name, str) else f"{path}[{sample.name}]"
            yield name, by_sample(outputs, 1)[0]


def top_classes(name: str, outputs: list[np.ndarray], count: int) -> dict[str, Any]:
    if not (task := Classify.recognise(Evidence(batch := [y[None] for y in outputs], 1))):
        raise HalfbyteError("the model's output is not class scores; give -o OUT.npz to save it")
    chances = np.exp(task.log_chances(batch[0])[0])
    best = np.argsort(-chances, kind="stable")[:count]
    return {"input": name, "classes": best.tolist(), "probabilities": chances[best].tolist()}


def as_file(predictions: Sequence[Prediction], names: Sequence[str], suffix: str) -> bytes:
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
