"""Where label files lie, relative to their pictures."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

PICTURE_FOLDERS = ("images", "jpegimages")

T = TypeVar("T")


class Layout:
    """Finds files whatever the case of their names. Each folder is listed only once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, str]] = {}

    def names(self, folder: Path) -> dict[str, str]:
        """Return the folder's visible names, as they are and in lower case. It need not exist."""
        if folder not in self._listings:
            names: list[str] = []
            with suppress(OSError):
                names = sorted(x for x in os.listdir(folder) if not x.startswith("."))  # noqa: PTH208
            self._listings[folder] = {x.lower(): x for x in names} | {x: x for x in names}
        return self._listings[folder]

    def find(self, folder: Path, name: str) -> Path | None:
        names = self.names(folder)
        found = names.get(name) or names.get(name.lower())
        return folder / found if found else None

    def mirrors(self, folder: Path, names: Sequence[str]) -> Iterator[tuple[Path, Path]]:
        """Yield each of `names` that lies beside the last `images` in the path of `folder`.

        With it comes the folder within it that corresponds to `folder`, as `labels/val` does to
        `images/val`.
        """
        above = (x for x in (folder, *folder.parents) if x.name.lower() in PICTURE_FOLDERS)
        if images := next(above, None):
            for name in names:
                if (root := self.find(images.parent, name)) and root.is_dir():
                    yield root, root / folder.relative_to(images)


def by_folder(pictures: Sequence[Path]) -> dict[Path, list[Path]]:
    folders: dict[Path, list[Path]] = {}
    for picture in pictures:
        folders.setdefault(picture.parent, []).append(picture)
    return folders


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """Return at most `count` items, from all parts of the list."""
    return items[:: max(1, -(-len(items) // count))]
