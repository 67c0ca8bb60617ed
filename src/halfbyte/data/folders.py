"""Find the images in a folder."""

from collections.abc import Iterator
from pathlib import Path

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.pictures import ORIGINAL_SUFFIXES, holds_picture, is_image

_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN")


def find_images(folder: Path) -> list[Path]:
    """Return the images at any depth, in order of name. Hidden files and folders are skipped.

    A picture that cannot be decoded is an error, unless a copy of it lies beside it.
    """
    try:
        files = sorted(_files(folder, ()))
    except OSError as error:
        raise HalfbyteError(
            f"cannot read {error.filename}: {error.strerror}; allow that, or move it out"
        ) from error
    originals = {path for path in files if path.suffix.lower() in ORIGINAL_SUFFIXES}
    copies = {(x.parent, x.stem.lower()) for x in files if is_image(x) and x not in originals}
    images = []
    for path in files:
        if (
            path in originals
            and {(path.parent, x.lower()) for x in (path.stem, path.name)} & copies
        ):
            continue
        if is_image(path):
            images.append(path)
        elif path in originals or (not path.suffix and holds_picture(path)):
            raise HalfbyteError(
                f"cannot read pictures like {path}; save each as .png or .jpg, or move them out"
            )
    if not images:
        raise HalfbyteError(f"{folder} holds no images; give a folder of images, or a .npy or .npz")
    return images


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Follow links, except those that lead back up. A broken link counts as a file."""
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in above):
        return
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in _SYSTEM_FOLDERS:
            continue
        if path.is_dir():
            yield from _files(path, (*above, real))
        elif path.is_file() or not path.exists():
            yield path
