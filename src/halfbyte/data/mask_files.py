"""Tell masks from pictures, and pair them up."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.layouts import Layout, by_folder, spread
from halfbyte.data.masks import is_two_toned
from halfbyte.data.pictures import is_image, open_image, open_stored

# In order of preference. The last holds VOC's instances, which are no samples either.
_MASK_FOLDERS = ("masks", "segmentationclass", "labels", "annotations", "segmentationobject")
_ENDING = "_mask"
_FEW_LEVELS = 64
_JPEG_NOISE = 8
_PROBED_PAIRS = 3


@dataclass(frozen=True)
class MaskFiles:
    """`pictures` are the images that are not `masks`, and `paired` has the mask of each."""

    pictures: list[Path]
    masks: list[Path]
    paired: dict[Path, Path]


def find_masks(images: Sequence[Path], layout: Layout) -> MaskFiles:
    folders = by_folder(images)
    paired: dict[Path, Path] = {}
    roots: set[Path] = set()
    beside: dict[Path, Path] = {}
    for folder, group in folders.items():
        mirrors = list(layout.mirrors(folder, _MASK_FOLDERS))
        roots |= {root for root, _ in mirrors}
        for _, mirror in mirrors[::-1]:
            paired |= _pairs(group, _images_in(mirror, layout))
        if inner := _pairs(group, folders.get(folder / "masks", [])):
            roots.add(folder / "masks")
            paired |= inner
        beside |= _pairs(group, [x for x in group if x.stem.lower().endswith(_ENDING)])
        pngs = list(filter(_is_png, group))
        twins = _pairs([x for x in group if not _is_png(x)], pngs) if pngs else {}
        probed = spread([pair for pair in twins.items() if pair[0] not in beside], _PROBED_PAIRS)
        if 2 * sum(_is_mask_of(*pair) for pair in probed) > len(probed):
            beside |= {photo: twin for photo, twin in twins.items() if photo not in beside}
    hidden = {x for x in folders if roots and not roots.isdisjoint((x, *x.parents))}
    masks = {x for folder in hidden for x in folders[folder]} | set(beside.values())
    pictures = [x for x in images if x not in masks] if masks else list(images)
    paired = beside | paired
    paired = {x: paired[x] for x in pictures if x in paired} if paired else {}
    return MaskFiles(pictures, sorted(masks | set(paired.values())), paired)


def _is_png(path: Path) -> bool:
    return path.name.lower().endswith(".png")


def _images_in(folder: Path, layout: Layout) -> list[Path]:
    names = dict.fromkeys(layout.names(folder).values())
    return list(filter(is_image, (folder / x for x in names if not x.endswith(".txt"))))


def _pairs(pictures: Sequence[Path], masks: Sequence[Path]) -> dict[Path, Path]:
    """A mask has its picture's stem, perhaps with an ending. Of two, the PNG is taken."""
    if not (pictures and masks):
        return {}
    ordered = sorted(masks, key=_is_png)
    stems = {x.stem.lower(): x for x in ordered} | {x.stem: x for x in ordered}
    pairs = {}
    for picture in pictures:
        names = (x for stem in (picture.stem + _ENDING, picture.stem) for x in (stem, stem.lower()))
        if mask := next((stems[x] for x in names if stems.get(x, picture) != picture), None):
            pairs[picture] = mask
    return pairs


def _is_mask_of(photo: Path, twin: Path) -> bool:
    """A mask has few levels or two tones, and is no copy of the photo."""
    with suppress(HalfbyteError):
        mask = open_stored(twin)
        if mask.mode.startswith("I"):  # 16 bits hold class numbers, or else readings.
            return len(np.unique(np.asarray(mask))) <= _FEW_LEVELS
        grey = np.asarray(mask.convert("L"))
        if mask.convert("RGB").getcolors(_FEW_LEVELS) or is_two_toned(grey):
            shown = np.asarray(open_image(photo).convert("L"), np.float32)
            return shown.shape != grey.shape or bool(np.abs(shown - grey).mean() > _JPEG_NOISE)
    return False
