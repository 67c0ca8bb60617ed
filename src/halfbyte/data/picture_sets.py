"""A folder of pictures or a COCO file, with whatever kind of labels it has."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from halfbyte._support.errors import HalfbyteError
from halfbyte.data import coco, yolo
from halfbyte.data.folders import find_images
from halfbyte.data.labels import find_labels, label_lists, names_pictures
from halfbyte.data.layouts import Layout
from halfbyte.data.mask_files import MaskFiles, find_masks
from halfbyte.data.masks import MaskSet
from halfbyte.data.samples import Annotation, Sample

_NO_CLASS = re.compile(r"(jpeg)?images|(train|val|valid|test)(ing|ation)?[\W\d_]*")

log = logging.getLogger("halfbyte")


def is_picture_set(path: Path) -> bool:
    return path.is_dir() or (coco.is_json(path) and path.exists())


class PictureSet:
    """`pictures` are the samples, named from `path` as it was given. Masks are not among them."""

    def __init__(self, path: Path) -> None:
        self._path, self._layout = path, Layout()
        # Labels may lie above the folder. Links are not resolved, since a layout may be of links.
        self._root = Path(os.path.abspath(path))  # noqa: PTH100
        self._listed = None if path.is_dir() else coco.read_file(self._root)
        if self._listed is not None:
            self._masks = MaskFiles(list(self._listed), [], {})
            self.pictures = self._masks.pictures
            return
        images = find_images(path)
        absolute = [self._absolute(x) for x in images] if self._root != path else images
        self._masks = find_masks(absolute, self._layout)
        masks = set(self._masks.masks)
        self.pictures = [
            x for x, y in zip(images, absolute, strict=True) if not masks or y not in masks
        ]

    def files(self) -> list[Path]:
        """Return the pictures, and every file that their labels may be read from."""
        if self._listed is not None:
            return [self._root, *self.pictures]
        labels = (*label_lists(self._path), *self._text_files.values(), *self._json_files)
        return [*self.pictures, *self._masks.masks, *labels]

    def reader(self, labelled: bool, needed: bool = True) -> Callable[[int], Sample]:
        """Return what gives the sample of each picture, by its place."""
        truths = self._annotations() if labelled else None
        labels, classes = None, None
        if labelled and self._listed is None and (truths is None or self._has_classes_too()):
            try:
                labels, classes = find_labels(self._path, self.pictures)
            except HalfbyteError as error:
                if needed:
                    raise
                log.warning("Ignoring the labels: %s.", error)
        source = str(next(iter(label_lists(self._path)), self._path)) if labels else ""
        return lambda k: Sample(
            [self.pictures[k]],
            labels[k] if labels else None,
            classes,
            source=source,
            truth=truths[k] if truths else None,
        )

    def _absolute(self, image: Path) -> Path:
        return self._root.joinpath(*image.parts[len(self._path.parts) :])

    @cached_property
    def _text_files(self) -> dict[Path, Path]:
        return yolo.find_label_files(self._masks.pictures, self._layout)

    @cached_property
    def _json_files(self) -> list[Path]:
        return coco.find_json_files(self._root, self._masks.pictures, self._layout)

    def _annotations(self) -> Sequence[Annotation] | None:
        pictures = self._masks.pictures
        if self._listed is not None:
            return list(self._listed.values())
        if self._text_files:
            return yolo.LabelSet(self._text_files).annotations(pictures, self._layout)
        if found := coco.annotations(self._root, pictures, self._json_files):
            return found
        return MaskSet(self._masks.paired).annotations(pictures) if self._masks.masks else None

    def _has_classes_too(self) -> bool:
        """Beside boxes or masks, a label list may only name the classes, and `val` is none."""
        if lists := label_lists(self._path):
            return any(map(names_pictures, lists))
        folders = {x.parts[len(self._root.parts)] for x in self._masks.pictures}
        return len(folders) > 1 and not any(_NO_CLASS.fullmatch(x.lower()) for x in folders)
