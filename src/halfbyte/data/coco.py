"""COCO's labels: one JSON file with the boxes of all pictures."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte.data.frames import Frame
from halfbyte.data.layouts import Layout, by_folder
from halfbyte.data.samples import Annotation
from halfbyte.data.targets import Boxes, Target

_TRIED_NAMES = 16


@dataclass(frozen=True)
class _Entry:
    """A picture, with a row of x, y, width, height, class and crowd for each object."""

    name: str
    size: tuple[int, int]  # Zero if it is not given.
    rows: list[tuple[float, ...]] = field(default_factory=list)


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_file(path: Path) -> dict[Path, Annotation]:
    """Return the pictures that a COCO file lists, in order of name."""
    if not (entries := _entries(path)):
        raise HalfbyteError(
            f"{path} is not COCO's list of images, annotations and categories; give such a file "
            "or a folder of images"
        )
    return _annotations(path, _located(path, entries))


def find_json_files(folder: Path, pictures: Sequence[Path], layout: Layout) -> list[Path]:
    """Return the files that may label a folder's pictures, without reading them."""
    places = [folder, *by_folder(pictures), layout.find(folder, "annotations")]
    outer = folder.parent.parent if folder.parent.name.lower() == "images" else folder.parent
    if folder.name.lower() == "images":
        places += [outer, layout.find(outer, "annotations")]
    found = {x for place in set(places) if place for x in _json_files(place, layout)}
    if shared := layout.find(outer, "annotations"):
        found |= {x for x in _json_files(shared, layout) if folder.name in _split_names(x)}
    return sorted(found)


def annotations(
    folder: Path, pictures: Sequence[Path], files: Sequence[Path]
) -> list[Annotation] | None:
    """Read the one of `files` that lists pictures of the folder, if there is one."""
    known, fitting = set(pictures), {}
    # COCO's own files of keypoints and captions list the same pictures.
    for path in [x for x in files if x.name.startswith("instances_")] or files:
        located = _located(path, entries) if (entries := _entries(path)) else []
        if any(picture in known for picture, _ in located):
            fitting[path] = located
        if len(fitting) > 1:
            raise HalfbyteError(
                f"both {next(iter(fitting))} and {path} label pictures in {folder}; give one of "
                "the two files as the data"
            )
    if not fitting:
        return None
    path, located = fitting.popitem()
    listed = _annotations(path, located)
    if unlisted := next((x for x in pictures if x not in listed), None):
        raise HalfbyteError(
            f"{path} does not list {unlisted}; move that out, or give the JSON file as the data"
        )
    return [listed[picture] for picture in pictures]


def _json_files(folder: Path, layout: Layout) -> Iterator[Path]:
    return (folder / x for x in layout.names(folder).values() if x.lower().endswith(".json"))


def _split_names(path: Path) -> list[str]:
    """`instances_val2017.json` and `val2017.json` both belong to the folder `val2017`."""
    return [path.stem.split("_", 1)[-1], path.stem]


def _located(path: Path, entries: Sequence[_Entry]) -> list[tuple[Path, _Entry]]:
    """The pictures are in the one of the usual places that has most of the first few."""
    roots = [path.parent] + [path.parent.parent] * (path.parent.name.lower() == "annotations")
    splits = [Path(*parts, x) for x in _split_names(path) for parts in ((), ("images",))]
    places = [root / x for root in roots for x in (*splits, Path(), Path("images"))]
    tried = entries[:_TRIED_NAMES]
    place = max(places, key=lambda at: sum(os.path.isfile(at / x.name) for x in tried))  # noqa: PTH113
    return [(Path(os.path.normpath(place / entry.name)), entry) for entry in entries]


def _annotations(path: Path, located: Sequence[tuple[Path, _Entry]]) -> dict[Path, Annotation]:
    found: dict[Path, Annotation] = {}
    for picture, entry in sorted(located, key=lambda pair: pair[0].parts):
        if not os.path.isfile(picture):  # noqa: PTH113 - a name may be too long to look up
            raise HalfbyteError(
                f"{path} lists {entry.name}, which is missing; put it at {picture}, or remove it "
                "from the list"
            )
        if picture in found:
            raise HalfbyteError(f"{path} lists {entry.name} twice; keep one entry")
        found[picture] = partial(_target, path, entry)
    return found


def _target(path: Path, entry: _Entry, frame: Frame) -> Target:
    width, height = frame.picture_size
    if all(entry.size) and entry.size != frame.picture_size:
        raise HalfbyteError(
            f"{path} gives {entry.name} as {entry.size[0]}×{entry.size[1]}, but upright it is "
            f"{width}×{height}; use the pictures that were labelled"
        )
    rows = np.array(entry.rows, float).reshape(-1, 6)
    corners = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
    if (corners[:, :2] > frame.picture_size).any():
        raise HalfbyteError(f"{path} has a box that lies outside {entry.name}; repair or remove it")
    boxes = Boxes(corners, rows[:, 4].astype(np.int64), crowd=rows[:, 5] != 0)
    return Target(frame.boxes_to_input(boxes), f"{path} ({entry.name})")


def _entries(path: Path) -> list[_Entry]:
    """Return nothing for other kinds of JSON."""
    try:
        status = path.stat()
        return _parsed(path, status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise HalfbyteError(f"cannot read {path}: {error.strerror}; allow that") from error


@lru_cache(2)  # One command asks several times.
def _parsed(path: Path, _changed: int, _size: int) -> list[_Entry]:
    content = path.read_bytes()
    if b'"annotations"' not in content:
        return []
    try:
        data = json.loads(content, object_hook=_without_outlines)
    except (ValueError, RecursionError) as error:
        raise HalfbyteError(f"{path} is not whole JSON ({brief(error)}); save it again") from error
    keys = ("images", "annotations", "categories")
    if not (isinstance(data, dict) and all(isinstance(data.get(key), list) for key in keys)):
        return []
    try:
        return _joined(path, *(data[key] for key in keys))
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else "is not in COCO's form"
        raise HalfbyteError(f"an entry of {path} {cause}; export it again as COCO") from error


def _without_outlines(item: dict[str, Any]) -> dict[str, Any]:
    item.pop("segmentation", None)  # They are most of a file, and would fill the memory.
    return item


def _joined(path: Path, images: list[Any], objects: list[Any], kinds: list[Any]) -> list[_Entry]:
    if objects and not any("bbox" in x for x in objects):  # Captions, or panoptic segments.
        return []
    entries = {}
    for image in images:
        size = int(image.get("width") or 0), int(image.get("height") or 0)
        entries[image["id"]] = _Entry(image["file_name"].replace("\\", "/"), size)
    if len(entries) < len(images):
        raise HalfbyteError(f"{path} gives two images the same id; give each its own")
    classes = _class_numbers(kinds, {x["category_id"] for x in objects})
    for place, item in enumerate(objects):
        box, entry, kind = item["bbox"], entries.get(item["image_id"]), item["category_id"]
        if entry is None or kind not in classes:
            key = "category_id" if entry else "image_id"
            raise HalfbyteError(
                f"annotation {item.get('id', place)} of {path} has the {key} {item[key]!r}, which "
                "the file does not list; add that, or remove the annotation"
            )
        if not _is_box(box):
            raise HalfbyteError(
                f"{path} gives {entry.name} the box {str(box)[:60]}; write [x, y, width, height] "
                "in pixels"
            )
        entry.rows.append((*box, classes[kind], item.get("iscrowd") in (1, "1")))
    return list(entries.values())


def _is_box(box: Any) -> bool:
    numbers = isinstance(box, list) and all(isinstance(x, int | float) for x in box)
    return numbers and len(box) == 4 and all(abs(x) < 1e9 for x in box) and min(box[2:]) >= 0


def _class_numbers(kinds: list[Any], used: set[Any]) -> dict[Any, int]:
    """Number the ids in order. Roboflow adds an unused category, as the parent of the others."""
    parents = {x.get("supercategory") for x in kinds}
    placeholders = {
        x["id"] for x in kinds if x.get("supercategory") == "none" and x.get("name") in parents
    }
    ids = {x["id"] for x in kinds} - (placeholders - used)
    # Shorter first, so that ids written as text keep the order of their numbers.
    ordered = sorted(ids, key=lambda x: (len(x), x) if isinstance(x, str) else (0, x))
    return {kind: number for number, kind in enumerate(ordered)}
