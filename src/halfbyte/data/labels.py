"""Each image's class, from a label list or from a folder per class."""

import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.label_tables import read_table
from halfbyte.data.pictures import picture_suffixes

_LABEL_FILES = ("labels.txt", "labels.csv", "labels.tsv")


def label_lists(folder: Path) -> list[Path]:
    """Return the files that the labels of a folder's images are read from."""
    return [path for path in sorted(folder.iterdir()) if path.name.lower() in _LABEL_FILES]


def names_pictures(label_list: Path) -> bool:
    """Say whether a list labels pictures. One that cannot be read may."""
    with suppress(OSError):
        content = label_list.read_bytes().lower()
        return any(suffix.encode() in content for suffix in picture_suffixes())
    return True


def find_labels(folder: Path, images: list[Path]) -> tuple[list[int] | None, int | None]:
    """Folders are numbered by their names, or else in sorted order; then their count is given."""
    if lists := label_lists(folder):
        labels, *others = (_listed_labels(path, images) for path in lists)
        if any(other != labels for other in others):
            raise HalfbyteError(f"{lists[0]} and {lists[1].name} disagree; keep one label list")
        return labels, None
    parts = [image.relative_to(folder).parts for image in images]
    if any(len(part) == 1 for part in parts):
        return None, None
    names = sorted({part[0] for part in parts})
    if all(name.isdecimal() for name in names):
        return [int(part[0]) for part in parts], None
    index = {name: number for number, name in enumerate(names)}
    return [index[part[0]] for part in parts], len(names)


def _spellings(name: str) -> list[tuple[int, str]]:
    """Return ways to match a path, the strictest first: exactly, in any case, by its last parts."""
    exact = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
    parts = exact.casefold().split("/")
    return list(enumerate([exact, "/".join(parts), "/".join(parts[-2:]), parts[-1]]))


def _listed_labels(path: Path, images: list[Path]) -> list[int]:
    names = [_spellings(image.relative_to(path.parent).as_posix()) for image in images]
    owners = Counter(spelling for spellings in names for spelling in spellings)

    def likeness(name: str) -> tuple[int, int] | None:
        return next(((-x[0], len(x[1])) for x in _spellings(name) if x in owners), None)

    table: dict[tuple[int, str], set[int]] = defaultdict(set)
    for name, label in read_table(path, likeness):
        for spelling in _spellings(name):
            table[spelling].add(label)
    labels = []
    for spellings in names:
        name = spellings[0][1]
        found = next((table[x] for x in spellings if x in table and owners[x] == 1), set())
        if not found:
            raise HalfbyteError(f"{path} has no label for {name}; add a line '{name} CLASS_NUMBER'")
        if len(found) > 1:
            raise HalfbyteError(f"{path} gives {name} two labels; keep one")
        labels.append(min(found))
    return labels
