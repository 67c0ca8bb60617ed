"""Find the images in a folder, and their labels."""

import re
from pathlib import Path

from PIL import Image

from halfbyte.errors import HalfbyteError

_IMAGE_FORMATS = {"JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"}
_LABEL_FILES = ("labels.txt", "labels.csv")
_LABEL_LINE = re.compile(r"""["']?(.+?)["']?\s*[\s,;|]\s*["']?(-?\d+)(?:\.0+)?["']?[\s,;|]*""")


def is_image(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in _IMAGE_FORMATS


def find_images(folder: Path) -> list[Path]:
    """Return the images at any depth, in order of name. Hidden files and folders are skipped."""
    inside = [
        *folder.rglob("*"),
        *(p for d in folder.iterdir() if d.is_symlink() for p in d.glob("*")),
    ]
    images = sorted(
        {
            path
            for path in inside
            if is_image(path)
            and path.is_file()
            and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        }
    )
    if not images:
        raise HalfbyteError(f"{folder} holds no images; give a folder of images, or a .npy or .npz")
    return images


def find_labels(folder: Path, images: list[Path]) -> tuple[list[int] | None, int | None]:
    """Return each image's class, from a label list or from a folder per class.

    Folders are numbered by their names, or else in sorted order; then their count is returned too.
    """
    for path in sorted(folder.iterdir()):
        if path.name.lower() in _LABEL_FILES:
            return _listed_labels(path, images), None
    parts = [image.relative_to(folder).parts for image in images]
    if any(len(part) == 1 for part in parts):
        return None, None
    names = sorted({part[0] for part in parts})
    if all(name.isdecimal() for name in names):
        return [int(part[0]) for part in parts], None
    index = {name: number for number, name in enumerate(names)}
    return [index[part[0]] for part in parts], len(names)


def _listed_labels(path: Path, images: list[Path]) -> list[int]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise HalfbyteError(f"cannot read {path} as UTF-8 text; save it as that") from error
    table: dict[str, int] = {}
    for match in filter(None, (_LABEL_LINE.fullmatch(line.strip()) for line in lines)):
        name = match[1].replace("\\", "/").removeprefix("./")
        for key in (name, name.lower() + "\0"):  # The exact spelling wins over any other case.
            if table.setdefault(key, int(match[2])) != int(match[2]) and key == name:
                raise HalfbyteError(f"{path} gives {name} two labels; keep one")
    labels = []
    for image in images:
        name = image.relative_to(path.parent).as_posix()
        if (label := table.get(name, table.get(name.lower() + "\0"))) is None:
            raise HalfbyteError(f"{path} has no label for {name}; add a line '{name} CLASS_NUMBER'")
        labels.append(label)
    return labels
