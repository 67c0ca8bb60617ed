"""A quantized model as users hold it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.files import PathLike, check_output, write_atomically
from halfbyte.evolution.state import Outcome
from halfbyte.format.integrity import notes_of
from halfbyte.format.reader import read
from halfbyte.format.records import QuantizedLayer
from halfbyte.onnxkit.files import check_onnx_name, read_onnx
from halfbyte.scoring.evaluator import Drop, Scores


class Findings(Outcome, total=False):
    """What a run found. `max_drop` and `left_wide` are there after a `max_drop`, and `drop` is
    also there with labels."""

    task: str
    milliseconds: dict[str, float]
    wide: list[str]
    left_float: dict[str, str]
    drop: Drop
    max_drop: float
    left_wide: list[str]
    report_error: str


@dataclass(frozen=True, repr=False)
class QuantizedModel:
    """`content` is the ONNX file, and holds the model. `sources` are files never to overwrite.

    `findings` tells of the run that made it, such as a measured drop, and is not stored.
    """

    content: bytes
    sources: tuple[Path, ...] = field(default=(), compare=False)
    findings: Findings = field(default_factory=Findings, compare=False)

    def __repr__(self) -> str:
        facts = self.notes.get("settings", {}) | self.notes.get("distance", {})
        shown = (f", {name}={value}" for name, value in facts.items())
        return f"<QuantizedModel of {len(self.content) / 1e6:.3g} MB{''.join(shown)}>"

    def save(self, path: PathLike) -> None:
        """Write the file, whole or not at all."""
        check_output(path, self.sources)
        check_onnx_name(path)
        write_atomically(path, self.content)

    def to_onnx(self) -> onnx.ModelProto:
        return onnx.load_from_string(self.content)

    @cached_property
    def notes(self) -> dict[str, Any]:
        """The file's metadata: format version, settings, preprocessing and closing check."""
        return notes_of(self.to_onnx())

    @cached_property
    def layers(self) -> Mapping[str, QuantizedLayer]:
        """The record of each quantized layer, by name."""
        return read(self.to_onnx()).layers

    @property
    def distance(self) -> Scores:
        """The distance from float that was measured when the model was made."""
        if "distance" not in self.notes:
            raise HalfbyteError("the file records no distance from float; use evaluate")
        return noted_scores(self.notes)


def noted_scores(notes: Mapping[str, Any]) -> Scores:
    scores = Scores(**notes["distance"], task=notes.get("task"))
    measure, ours, theirs = notes.get("metric") or ("agreement", scores.agreement, 100.0)
    if measure == "top-1":
        scores = replace(scores, top1=ours, reference_top1=theirs)
    return (
        scores
        if ours is None
        else replace(scores, metric=ours, reference_metric=theirs, measure=measure)
    )


class CollapseError(HalfbyteError):
    """The quantized model no longer resembles the float one. It is attached as `model`."""

    def __init__(self, message: str, model: QuantizedModel) -> None:
        super().__init__(message)
        self.model = model


def load(path: PathLike) -> QuantizedModel:
    """Open a file that halfbyte wrote."""
    proto = read_onnx(path)[0]
    if not notes_of(proto):
        raise HalfbyteError(f"{path} was not written by halfbyte; pass it to quantize first")
    return QuantizedModel(proto.SerializeToString())
