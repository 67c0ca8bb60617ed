"""`halfbyte run`: images or arrays through the engine."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.frames import Frame
from halfbyte.data.preprocessing import Preprocessing, image_layout
from halfbyte.data.samples import Sample
from halfbyte.data.sources import read_samples
from halfbyte.data.targets import Boxes
from halfbyte.engine.session import Engine
from halfbyte.format.inspection import class_names
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.files import read_onnx
from halfbyte.onnxkit.runtime import Runner, sigmoid_outputs
from halfbyte.onnxkit.variation import selected_values
from halfbyte.report import answers, drawing
from halfbyte.scoring.evidence import tasks_of
from halfbyte.tasks import Part, check_names
from halfbyte.tasks.boxes import above
from halfbyte.tasks.classify import Classify
from halfbyte.tasks.image import Restore
from halfbyte.tasks.multi_label import MultiLabel
from halfbyte.tasks.task import Evidence

_EVIDENCE = 4  # Samples that are held back until the task is recognised.
_VECTORS = ("embed", "regress")
_SAVE = "give -o OUT.npz to save"
_NO_BOXES = Boxes(np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0))

log = logging.getLogger("halfbyte")


@dataclass(frozen=True)
class Prediction:
    """`source` is the input that the sample came from."""

    source: Path
    sample: Sample
    feeds: Feeds
    outputs: list[np.ndarray]

    @property
    def name(self) -> str:
        name = self.sample.name
        return name if isinstance(name, str) else f"{self.source}[{name}]"


class Predictor(Runner):
    """A file in the engine, with the preprocessing and the task that it remembers, unless given."""

    def __init__(
        self, file: Path, given: Preprocessing, task: str | None, threads: int | None
    ) -> None:
        check_names(task)
        self._proto, self.files = read_onnx(file)
        self._engine, graph = Engine(self._proto, threads), self._proto.graph
        self.inputs, self._notes = self._engine.inputs, self._engine.notes
        after = selected_values(graph)
        self.output_names = [value.name for value in graph.output]
        self.selected = [name in after for name in self.output_names]
        self.preprocessing = given.over(Preprocessing(**self._notes.get("preprocessing", {})))
        self.class_names, self._task = class_names(self._proto), task or self._notes.get("task")

    def call(self, feeds: Feeds) -> list[np.ndarray]:
        return [np.atleast_1d(output) for output in self._engine.run(None, feeds)]

    @cached_property
    def sigmoids(self) -> Sequence[bool]:
        return sigmoid_outputs(self._proto)

    def predictions(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        for path in paths:
            for sample in read_samples(path, self):
                feeds = self.completed(sample.feeds(self.inputs, self.preprocessing))
                yield Prediction(path, sample, feeds, self.run(feeds))

    def answers(self, paths: Sequence[Path], min_score: float) -> Iterator["Answer"]:
        """Yield what each sample's outputs mean, holding only a few samples at a time."""
        part = None
        for (empty, _), alike in itertools.groupby(self.predictions(paths), self._kind):
            if empty:
                yield from (Answer(self, x, "detect", _NO_BOXES) for x in alike)
                continue
            first = list(itertools.islice(alike, _EVIDENCE))
            if part is None:
                part = self._recognised(first)
                if len(part.outputs) < len(self.output_names):
                    shown = ", ".join(part.of(self.output_names))
                    log.warning("Showing only output %s; %s them all.", shown, _SAVE)
            elif part.task.name == "detect":  # How boxes are decoded depends on the input's size.
                part = self._recognised(first, part)
            for prediction in itertools.chain(first, alike):
                own = part.of(self._batch(prediction))
                value = (part.task.answers(own, 1) or own)[0]
                value = above(value, min_score) if isinstance(value, Boxes) else value
                yield Answer(self, prediction, part.task.name, value)

    def _kind(self, prediction: Prediction) -> tuple[bool, tuple[int, ...]]:
        """Say whether it is an empty list of boxes, which shows no task, and its input's shape."""
        outputs, shape = prediction.outputs, prediction.feeds[self.inputs[0].name].shape
        lists = [y for y, own in zip(outputs, self.selected, strict=True) if own and y.ndim > 1]
        possible = self._task in (None, "detect") and len(shape) == 4
        empty = any(y.shape[-1] >= 4 for y in lists) and not any((y > 0).any() for y in lists)
        return possible and empty, shape

    def _batch(self, prediction: Prediction) -> list[np.ndarray]:
        """Return the outputs as a batch of one, also where the model squeezes that axis away."""
        pairs = zip(prediction.outputs, self.selected, strict=True)
        return [y if len(y) == 1 or (selected and y.ndim > 1) else y[None] for y, selected in pairs]

    def _recognised(self, first: Sequence[Prediction], known: Part | None = None) -> Part:
        """Return the first part of the outputs that can be shown."""
        names = self._task or (known.task.name if known else None)
        recorded = map(self._batch, first)
        tasks = tasks_of(self, (x.feeds for x in first), names, reference=lambda _: next(recorded))
        outputs = self._batch(first[0])
        part = next(
            (x for x in tasks.parts if x.task.name in _VECTORS or x.task.answers(x.of(outputs), 1)),
            None,
        )
        # Without labels, a few class scores can look like any vector that has no unit length.
        doubtful = part is None or part.task.name in _VECTORS
        scores = Classify.recognise(Evidence(outputs, 1)) if doubtful and not names else None
        if scores and (part is None or not np.isclose(np.linalg.norm(outputs[0]), 1, atol=0.02)):
            if part:
                log.warning("Showing classes; the output may also suit --task %s.", part.task.name)
            return Part(scores, (0,))
        if part is None:
            raise HalfbyteError(
                f"this detector's boxes cannot be decoded from its outputs alone; {_SAVE} them"
                if tasks.lead.name == "detect"
                else f"what the model's outputs mean is not known; {_SAVE} them, or --task"
            )
        # Only labels tell logits that each stand alone from a softmax's, and the file notes those.
        if isinstance(part.task, Classify) and "F1" in self._notes.get("metric", ()):
            return Part(MultiLabel(part.task.classes, False), part.outputs)
        if isinstance(part.task, Restore):
            return Part(self._in_input_range(part.task, first[0], *part.outputs), part.outputs)
        return part

    def _in_input_range(self, task: Restore, prediction: Prediction, output: int) -> Restore:
        """A few pictures may be too dark or too bright to show the output's range."""
        spec, given = self.inputs[0], self.preprocessing
        means, deviations = np.unique(given.mean or 0), np.unique(given.std or 1)
        layout = image_layout(spec)
        if not (layout and given.knows_range(spec)) or means.size + deviations.size > 2:
            return task
        black, white = (np.array([0, 1]) - means) / deviations
        levels = np.moveaxis(prediction.feeds[spec.name], 3 if layout[3] else 1, 1)
        same = task.keeps_levels(self._batch(prediction)[output], levels, white - black)
        return replace(task, black=black, white=white) if same else task


@dataclass(frozen=True)
class Answer:
    """`value` is as the `task` gives it, in the frame of the model's input."""

    model: Predictor
    prediction: Prediction
    task: str
    value: Any

    def facts(self, top: int) -> answers.Facts:
        names = self.model.class_names
        match self.task:
            case "detect":
                found = answers.box_facts(self._boxes(), names)
            case "segment":
                found = answers.mask_facts(self._mask(), names)
            case "classify":
                found = answers.class_facts(self.value, names, top)
            case "image":
                raise HalfbyteError("the model makes pictures; give -o OUT.png or -o FOLDER/")
            case _:
                found = {"values": self.value.ravel().tolist()}
        return {"input": self.prediction.name, **found}

    def drawn(self) -> Image.Image:
        """Return the picture with its boxes or masks, or the picture that the model made of it."""
        model = self.model
        if self.task == "image":
            made = drawing.from_pixels(self.value, model.preprocessing.bgr)
            if (frame := self._frame) is None:
                return made
            unpadded = frame.to_input(np.array([0, 0, *frame.picture_size]))
            box = unpadded * np.tile(np.divide(made.size, frame.input_size), 2)
            return made.crop(tuple(box.tolist()))
        fed = self.prediction.feeds[model.inputs[0].name]
        picture = self._picture or model.preprocessing.picture(fed, model.inputs[0])
        if picture is None or self.task not in ("detect", "segment"):
            raise HalfbyteError(
                f"only the boxes or masks of a picture can be drawn; leave -o out, or {_SAVE} the "
                "outputs"
            )
        if self.task == "segment":
            return drawing.with_mask(picture, self._mask())
        return drawing.with_boxes(picture, self._boxes(), model.class_names)

    @cached_property
    def _picture(self) -> Image.Image | None:
        return self.prediction.sample.picture

    @property
    def _frame(self) -> Frame | None:
        """Arrays are fed as they are, so they have none."""
        model, picture = self.model, self._picture
        return model.preprocessing.frame(picture.size, model.inputs[0]) if picture else None

    def _boxes(self) -> Boxes:
        boxes, frame = self.value, self._frame
        return replace(boxes, corners=frame.to_picture(boxes.corners)) if frame else boxes

    def _mask(self) -> np.ndarray:
        return frame.mask_to_picture(self.value) if (frame := self._frame) else self.value
