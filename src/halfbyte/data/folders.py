"""Find the images in a folder."""

from pathlib import Path

from PIL import Image

from halfbyte.errors import HalfbyteError

_IMAGE_FORMATS = {"JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"}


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
