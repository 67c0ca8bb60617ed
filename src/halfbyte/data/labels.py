"""Each image's class, from a label list or from a folder per class."""

import math
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from halfbyte.errors import HalfbyteError

_LABEL_FILES = ("labels.txt", "labels.csv", "labels.tsv")
_NUMBER = r"""["']?[+-]?\d{1,9}(?:\.0+|\.\d+[eE]\+?0\d)?["']?"""
# A name runs up to an image's suffix, and may hold separators. A number may stand before it.
_LINE = re.compile(
    r"""[\s,;|"']*(?P<name>.+?\.(?:jpe?g|jfif|jpe|a?png|bmp|gif|tiff?|webp|p[bgpnf]m|avifs?))"""
    r"""\s*["']?(?P<after>(?:[\s,;|].*)?)""",
    re.IGNORECASE,
)
_LONGEST_LINE = 4096


def find_labels(folder: Path, images: list[Path]) -> tuple[list[int] | None, int | None]:
    """Folders are numbered by their names, or else in sorted order; then their count is given."""
    lists = [path for path in sorted(folder.iterdir()) if path.name.lower() in _LABEL_FILES]
    if lists:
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
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise HalfbyteError(f"cannot read {path} as UTF-8 text; save it as that") from error
    table: dict[tuple[int, str], set[int]] = defaultdict(set)
    for number, line in enumerate(lines, 1):
        match = _LINE.fullmatch(line.strip()[:_LONGEST_LINE])
        if match:
            name, label = _entry(match, f"line {number} of {path}")
            for spelling in _spellings(name) if label is not None else ():
                table[spelling].add(label or 0)
    names = [_spellings(image.relative_to(path.parent).as_posix()) for image in images]
    owners: dict[tuple[int, str], int] = defaultdict(int)
    for spelling in (spelling for spellings in names for spelling in spellings):
        owners[spelling] += 1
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


def _entry(match: re.Match[str], place: str) -> tuple[str, int | None]:
    """The label is the one whole number after the name, or with nothing there the one before it."""
    name, fields = match["name"], re.findall(rf"(?<![^\s,;|]){_NUMBER}(?![^\s,;|])", match["after"])
    if len(fields) > 1:
        raise HalfbyteError(f"{place} has several numbers; keep only the file and its class")
    if not match["after"] and (first := re.match(rf"({_NUMBER})\s*[\s,;|]\s*[\"']?(.+)", name)):
        fields, name = [first[1]], first[2]
    elif fields and (indexed := re.match(r"\d+[,;|\t]\s*[\"']?(.+)", name)):  # A row number.
        name = indexed[1]
    number = float(fields[0].strip("\"'")) if fields else math.nan
    return name, int(number) if number.is_integer() else None
