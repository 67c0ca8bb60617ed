"""The samples on which the file is furthest from float, with both models' answers."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from halfbyte.data.calibration import Calibration
from halfbyte.data.targets import Boxes, Target
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.float_model import FloatModel
from halfbyte.report import answers, drawing
from halfbyte.scoring.evaluator import Evaluation
from halfbyte.scoring.sample_set import truth_of
from halfbyte.tasks.boxes import above
from halfbyte.tasks.classify import class_numbers
from halfbyte.tasks.detect import CONFIDENT
from halfbyte.tasks.task import Task, array_of

_SAMPLES = 4
_CLASSES, _VALUES = 3, 5
_SIDE, _THUMBNAIL, _DETAIL = 400, 128, 96  # In pixels.
_TITLES = ("Float", "This file", "Labels")


@dataclass(frozen=True)
class Panel:
    """`image` is a data URL."""

    title: str
    lines: Sequence[str] = ()
    image: str | None = None


def worst_samples(
    model: FloatModel,
    session: Session,
    result: Evaluation,
    calibration: Calibration,
    names: Mapping[int, str],
) -> dict[str, Any]:
    """`result` is that of the file's `session` on the judged samples."""
    part, spec, rows = model.tasks.parts[0], session.inputs[0], list[dict[str, Any]]()
    for place in np.argsort(-result.distances, kind="stable")[:_SAMPLES]:
        feeds = calibration.samples[index := calibration.judged[place]]
        outputs = [part.of(runner.run(feeds)) for runner in (model.session, session)]
        # A sample of several rows has no one answer.
        single = all(len(y) == 1 for y in outputs[0]) or any(part.of(session.selected))
        found = [x[0] for own in outputs if single and (x := part.task.answers(own, 1))]
        labelled = result.parts[0].has_truth and truth_of(calibration, [index], model.tasks)
        truth = labelled[0] if labelled else None
        picture = calibration.preprocessing.picture(feeds[spec.name], spec)
        if not found:
            panels = []
        elif part.task.name == "detect":
            panels = _boxes(found, truth, picture, names)
        elif part.task.name == "segment":
            panels = _masks(found, truth, picture, names)
        elif part.task.name == "image":
            panels = _details(found, calibration.preprocessing.bgr)
        else:
            panels = _classes(found, truth, part.task, names)
        undrawn = picture and not any(panel.image for panel in panels)
        rows.append(
            {
                "name": _name(calibration, index),
                "distance": float(result.distances[place]),
                "thumbnail": _url(_fitted(picture, _THUMBNAIL)) if picture and undrawn else None,
                "panels": panels,
                "numbers": [] if panels else _numbers(*outputs),
            }
        )
    return {
        "rows": rows,
        "distance": "KL" if {x.task.distance for x in model.tasks.parts} == {"KL"} else "distance",
        "median": float(np.median(result.distances)),
        "min_score": CONFIDENT,
        "pictures": any(x["thumbnail"] or any(y.image for y in x["panels"]) for x in rows),
    }


def _name(calibration: Calibration, index: int) -> str:
    if not calibration.real and index < calibration.from_data:
        return "A synthetic image"
    name = calibration.origins[index].name
    return name if isinstance(name, str) else f"Sample {name}"


def _boxes(
    found: Sequence[Boxes],
    truth: Target | None,
    picture: Image.Image | None,
    names: Mapping[int, str],
) -> list[Panel]:
    shown = [above(boxes, CONFIDENT) for boxes in found]
    shown += [truth.value] if truth and isinstance(truth.value, Boxes) else []
    panels = []
    for title, boxes in zip(_TITLES, shown, strict=False):
        url = None
        if picture:
            scaled = replace(boxes, corners=boxes.corners * _SIDE / max(picture.size))
            url = _url(drawing.with_boxes(_fitted(picture, _SIDE), scaled, names))
        panels.append(Panel(title, answers.phrases({"boxes": boxes.classes}), url))
    return panels


def _masks(
    found: Sequence[np.ndarray],
    truth: Target | None,
    picture: Image.Image | None,
    names: Mapping[int, str],
) -> list[Panel]:
    picture = _fitted(picture or Image.new("RGB", found[0].shape[::-1], "gray"), _SIDE)
    lines = [answers.phrases(answers.mask_facts(mask, names))[:_CLASSES] for mask in found]
    if truth and (right := array_of(truth).squeeze()).ndim == 2:
        # Beside 0 alone, 255 is the foreground. Otherwise it marks what does not count.
        found = [*found, np.where(right == 255, np.isin(right, (-1, 0, 255)).all(), right.round())]
    return [
        Panel(title, own, _url(drawing.with_mask(picture, mask)))
        for title, own, mask in zip(_TITLES, [*lines, ()], found, strict=False)
    ]


def _details(found: Sequence[np.ndarray], bgr: bool | None) -> list[Panel]:
    """Show the patch that differs most, pixel for pixel. Shrinking or JPEG would hide the error."""
    change = np.abs(found[0].astype(np.int16) - found[1])
    blocks = np.asarray(Image.fromarray(change.mean(2, np.float32)).reduce(_DETAIL // 2))
    middle = (np.array(np.unravel_index(blocks.argmax(), blocks.shape)) + 0.5) * (_DETAIL // 2)
    starts = np.minimum(middle - _DETAIL // 2, np.subtract(change.shape[:2], _DETAIL)).clip(0)
    patch = tuple(slice(int(start), int(start) + _DETAIL) for start in starts)
    images = *found, (8 * change).clip(max=255).astype(np.uint8)
    return [
        Panel(title, (), _url(drawing.from_pixels(pixels[patch], bgr), ".png"))
        for title, pixels in zip((*_TITLES[:2], "Difference × 8"), images, strict=True)
    ]


def _classes(
    found: Sequence[np.ndarray], truth: Target | None, task: Task, names: Mapping[int, str]
) -> list[Panel]:
    lines = [answers.phrases(answers.class_facts(chances, names, _CLASSES)) for chances in found]
    if truth:
        several = task.labelled_metric != "top-1"
        right = np.flatnonzero(array_of(truth) > 0.5) if several else class_numbers([truth])
        lines.append([answers.label(number, names.get(number)) for number in right.tolist()])
    return list(map(Panel, _TITLES, lines))


def _numbers(wanted: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> list[tuple[Any, ...]]:
    """Return the place and both values of the first output's numbers that differ most."""
    theirs, ours = (np.atleast_1d(x[0].squeeze()).astype(np.float64) for x in (wanted, got))
    if theirs.shape != ours.shape:
        return []
    with np.errstate(invalid="ignore"):
        changes = np.where(ours == theirs, 0, np.nan_to_num(abs(ours - theirs), nan=np.inf))
    places = np.argsort(-changes.ravel(), kind="stable")[:_VALUES]
    return [
        (", ".join(map(str, np.unravel_index(k, ours.shape))), theirs.flat[k], ours.flat[k])
        for k in places
    ]


def _fitted(picture: Image.Image, side: int) -> Image.Image:
    sides = (max(round(own * side / max(picture.size)), 1) for own in picture.size)
    return picture.resize((next(sides), next(sides)))


def _url(picture: Image.Image, suffix: str = ".jpeg") -> str:
    content = base64.b64encode(drawing.encoded(picture, suffix)).decode()
    return f"data:image/{suffix[1:]};base64,{content}"
