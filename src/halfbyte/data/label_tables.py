"""Split a label list into columns, and find the one that holds the class."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.pictures import picture_suffixes

_LONGEST_LINE = 4096
_SEPARATORS = ",;|\t"
_NUMBER = re.compile(r"[+-]?\d+(?:\.\d*|,0{1,2})?(?:[eE][+-]?\d+)?")
# Titles are matched as lower-case words with one space between them.
_CLASS = re.compile(
    r"((true|image|train|val|test) ?)?((label|class|target|category|cls|gt|truth)(e?s)? ?)+"
    r"(id|idx|index|number|num|no|nr|int|code|encoded)?|ground ?truth"
)
_FILE = re.compile(r"((file|image|img|picture|photo|path|f?name) ?)+(id)?")
_OTHER = re.compile(
    r"\b(k?fold|cv|split|(sub)?set|partition|train|val|valid|test|is|index|idx|id|row|line|unnamed"
    r"|order|[wh]|[xy] ?(min|max|[012])|x|width|height|channels|size|bytes|area|count|frame|group"
    r"|batch|patient|subject|camera|year|date|time|timestamp|version|weight|score|confidence"
    r"|pred|predicted|prediction)s?\b"
)

Likeness = Callable[[str], tuple[int, int] | None]


@dataclass(frozen=True)
class _Row:
    """A file's name ends in field `last`. If it holds separators, it begins in an earlier one."""

    line: int
    separator: str
    fields: list[str]
    last: int

    def name(self, first: int) -> str:
        return _bare(self.separator.join(self.fields[first : self.last + 1]))

    def cells(self, first: int) -> list[str]:
        fields = [*self.fields[:first], self.name(first), *self.fields[self.last + 1 :]]
        return [_bare(field) for field in fields]


def read_table(path: Path, likeness: Likeness) -> Iterator[tuple[str, int]]:
    """Yield names and classes. `likeness` says how well a name matches an image, if at all."""
    try:
        lines = [line[:_LONGEST_LINE] for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise HalfbyteError(f"cannot read {path} as UTF-8 text; save it as that") from error
    listed = list(_rows(lines))
    starts = [start for row in listed if (start := _name_start(row, likeness)) is not None]
    if not starts:
        return
    first = min(starts)  # The file's column.
    rows = [row for row in listed if row.last >= first and likeness(row.name(first))]
    table = [row.cells(first) for row in rows]
    line, titles = _header(lines[: rows[0].line - 1], rows[0], first)
    titled = {k: title for k, title in enumerate(titles) if k != first}
    named = [k for k, title in titled.items() if _CLASS.fullmatch(title)]
    # An empty first title is that of pandas' row numbers.
    others = {k for k, x in titled.items() if _OTHER.search(x) or (k, x) == (0, "")} - set(named)
    numeric = {k for cells in table for k, cell in enumerate(cells) if _whole(cell) is not None}
    columns = [k for k in named or titled if k in numeric and k not in others]
    if titles and not columns and (named or others):
        raise HalfbyteError(
            f"line {line} of {path} titles no column of class numbers; give one the title 'label'"
        )
    counts = [_whole(_bare(row.fields[0])) for row in listed]
    counted = first > 0 and any(counts == list(range(k, k + len(counts))) for k in (0, 1))
    for row, cells in zip(rows, table, strict=True):
        place = f"line {row.line} of {path}"
        if columns and _lines_up(row, cells, len(titles)):
            numbers = [_whole(cells[k]) if k < len(cells) else None for k in columns]
            numbers = list(set(numbers)) if named else numbers
        elif others - ({0} if counted else set()):
            raise HalfbyteError(f"{place} does not fit the header; give it one value per title")
        else:
            numbers = _untitled_numbers(cells, first, counted)
        if len(numbers) > 1:
            raise HalfbyteError(
                f"{place} has several numbers that may be the class; keep one, or add a header "
                "in which only that column is titled 'label'"
            )
        if numbers and numbers[0] is not None:
            yield cells[first], numbers[0]


def _rows(lines: list[str]) -> Iterator[_Row]:
    """A line's separator is the one after the picture's suffix, or at its end the first one."""
    suffix = "(?:" + "|".join(map(re.escape, picture_suffixes())) + r""")[ "']*"""
    ending = re.compile(rf"{suffix}(?:([{_SEPARATORS}])|$|(?<= ))", re.IGNORECASE)
    last_field = re.compile(rf"{suffix}\s*$", re.IGNORECASE)
    for number, line in enumerate(lines, 1):
        if match := ending.search(line):
            # A number and a space before the name, as in "3 cats, dogs.jpg", settle it too.
            spaced = line[match.end() :].strip() or re.match(r"\s*\d+ +\w", line)
            separator = match[1] or next((x for x in line if x in _SEPARATORS and not spaced), "")
            fields = _split(line, separator)
            if ends := [k for k, field in enumerate(fields) if last_field.search(field)]:
                yield _Row(number, separator, fields, ends[0])


def _split(line: str, separator: str) -> list[str]:
    """With no separator, fields end in spaces, which they keep."""
    if not separator:
        return re.findall(r'"[^"]*"\s*|\S+\s*', line)
    return next(csv.reader([line], delimiter=separator), [])


def _bare(field: str) -> str:
    return field.strip().strip(_SEPARATORS).strip("\"'").strip()


def _whole(cell: str) -> int | None:
    number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else 0.5
    return int(number) if number.is_integer() and abs(number) < 1e9 else None


def _name_start(row: _Row, likeness: Likeness) -> int | None:
    """Return the field from which the name matches an image best; of equals, the last."""
    matches = [(match, k) for k in range(row.last + 1) if (match := likeness(row.name(k)))]
    return max(matches)[1] if matches else None


def _words(title: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower()))


def _header(lines: list[str], row: _Row, first: int) -> tuple[int, list[str]]:
    """Return the number and titles of the line that is most like a header, and not a heading."""
    width, found = len(row.cells(first)), [(0, 0, list[str]())]
    for number, line in enumerate(lines, 1):
        separator = next((x for x in (row.separator, *_SEPARATORS) if x and x in line), "")
        titles = [_words(title) for title in _split(line.lstrip("# "), separator)]
        if first and len(titles) == width - 1 and _FILE.fullmatch(titles[first - 1]):
            titles = ["", *titles]  # R gives its row numbers no title.
        if len(titles) > max(first, 1) and not _CLASS.fullmatch(titles[first]):
            fits = len(titles) == width
            signs = (
                2 * bool(_FILE.fullmatch(titles[first]))
                + 2 * (any(map(_CLASS.fullmatch, titles)) and (fits or bool(separator)))
                + (fits and bool(separator) and sum(map(bool, titles)) > 1)
            )
            found += [(signs, number, titles)] if signs else []
    return max(found)[1:]


def _lines_up(row: _Row, cells: list[str], width: int) -> bool:
    return not any(cells[width:]) if row.separator else len(cells) == width


def _untitled_numbers(cells: list[str], first: int, counted: bool) -> list[int | None]:
    """Return what may be the class. Beside other columns, one that counts the lines is not."""
    before, after = cells[:first], re.split(f"[{_SEPARATORS}]", "\t".join(cells[first + 1 :]))
    if counted and any([*before[1:], *after]):
        before = before[1:]
    early, late = ([x for x in map(_whole, part) if x is not None] for part in (before, after))
    return [*early, *late] if late or not any(after) else []  # 17,a.jpg,cat has only an id.
