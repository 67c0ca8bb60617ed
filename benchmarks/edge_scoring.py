"""The edge models' labelled metrics, and errors against float, which are far less noisy."""

import importlib.util
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np

from halfbyte.tasks.boxes import overlaps

DECODERS = {"yolov5n": "yolov5_boxes", "yolox_nano": "yolox_boxes"}
SEGMENTER, EMBEDDER = "selfie", "mobilefacenet"
_LEAST_SCORE = 0.05


@cache
def load_scorer(data: Path) -> ModuleType:
    """Return the `edge.py` that lies beside the data folder."""
    spec = importlib.util.spec_from_file_location("scorer", data.resolve().parent / "edge.py")
    assert spec and spec.loader
    spec.loader.exec_module(scorer := importlib.util.module_from_spec(spec))
    return scorer


class Judge:
    """Compares files with the float model, on `inputs` or else on the labelled evaluation data."""

    def __init__(self, scorer: ModuleType, name: str, inputs: np.ndarray | None = None) -> None:
        self._scorer, self._name, self._inputs = scorer, name, inputs
        self._candidates: list[tuple[np.ndarray, ...]] = []
        self.float_metric, self._wanted = self._run(scorer.MODELS[name].file)

    def judge(self, file: Path) -> tuple[float, dict[str, float]]:
        """Return the labelled metric, which is NaN on `inputs`, and the errors by name."""
        (metric, got), wanted = self._run(file), self._wanted
        if self._name in DECODERS:
            shift = got[:, 4] - wanted[:, 4]
            missed = np.mean(1 - overlaps(got[:, :4], wanted[:, :4]))
            return metric, {"RMS": _rms(shift), "mean": shift.mean(), "1 - IoU": missed}
        if self._name == EMBEDDER:
            lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(wanted, axis=1)
            return metric, {"1 - cosine": 1 - np.mean((got * wanted).sum(1) / lengths.clip(1e-12))}
        errors = {"RMS": _rms(got - wanted)}
        if self._name == SEGMENTER:
            errors["IoU"] = self._scorer.iou(got[..., 0] > 0.5, wanted[..., 0] > 0.5)
        return metric, errors

    def error(self, file: Path) -> float:
        """Return one figure to choose by; lower is better."""
        errors = self.judge(file)[1]
        return float(sum(errors.get(name, 0) for name in ("RMS", "1 - IoU", "1 - cosine")))

    def _run(self, file: Path) -> tuple[float, np.ndarray]:
        run, kept, metric = self._scorer.run, list[np.ndarray](), np.nan

        def recorded(file: Path, inputs: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
            for index, outputs in enumerate(run(file, inputs)):
                kept.append(self._compared(index, outputs))
                yield outputs

        if self._inputs is None:
            # Listening to the scorer's own pass gives both kinds of figure on the same inputs.
            with patch.object(self._scorer, "run", recorded):
                metric = self._scorer.MODELS[self._name].score(file)
        else:
            kept = [self._compared(*each) for each in enumerate(run(file, self._inputs))]
        return metric, np.concatenate(kept)

    def _compared(self, index: int, outputs: list[np.ndarray]) -> np.ndarray:
        """Of a detector, keep the box and score of each candidate that float finds likely."""
        if self._name not in DECODERS:
            return outputs[0][None]
        boxes, scores = getattr(self._scorer, DECODERS[self._name])(outputs)
        if index == len(self._candidates):  # The float model runs first.
            self._candidates.append(np.nonzero(scores > _LEAST_SCORE))
        rows, classes = self._candidates[index]
        return np.column_stack([boxes[rows], scores[rows, classes]])


def _rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.square(errors).mean()))
