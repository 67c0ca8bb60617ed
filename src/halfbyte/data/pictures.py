"""Decode a picture into what it looks like, or refuse it by name."""

import re
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat

from halfbyte._support.errors import HalfbyteError, brief

# Pillow tells a format by content, and hands some to an outside program. These it decodes itself.
_FORMATS = "JPEG PNG BMP DIB GIF TIFF WEBP PPM AVIF JPEG2000 PCX QOI SGI SUN PSD DDS TGA"
# What cameras, scanners and editors write. Of a raw file, Pillow would decode only the thumbnail.
_ORIGINALS = (
    "heic heics heif hif avif jxl jxr wdp hdp jls bpg exr hdr pam dcm dicom fit fits svs ndpi czi "
    "nd2 psd psb xcf eps svg 3fr arw cr2 cr3 crw dcr dng erf gpr iiq kdc mef mos mrw nef nrw orf "
    "pef raf raw rw2 rwl sr2 srf srw x3f"
)
ORIGINAL_SUFFIXES = frozenset(f".{suffix}" for suffix in _ORIGINALS.split())
_WHITE = 65535


@cache
def picture_suffixes() -> dict[str, str]:
    """Return the format of each suffix that is read."""
    known = Image.registered_extensions() | {".mpo": "JPEG", ".jif": "JPEG"}
    return {suffix: name for suffix, name in known.items() if name in _FORMATS.split()}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in picture_suffixes()


def holds_picture(path: Path) -> bool:
    """Say whether a file's content is a picture, whatever its name."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" or bool(Image.open(file, formats=_formats()))
    return False


def open_image(source: Path | Image.Image) -> Image.Image:
    """Return a new picture, upright and in 8-bit grey or RGB."""
    return _upright(source, lambda image: _opaque(_in_eight_bits(image)))


def open_stored(path: Path) -> Image.Image:
    """Return a picture upright, with the values that it stores, such as palette indices."""
    return _upright(path, Image.Image.copy)


def _upright(
    source: Path | Image.Image, decode: Callable[[Image.Image], Image.Image]
) -> Image.Image:
    name = source if isinstance(source, Path) else getattr(source, "filename", "") or "in memory"
    try:
        # Pillow warns of large pictures, and refuses those of over 179 million pixels.
        with (
            warnings.catch_warnings(action="ignore"),
            _opened(source) if isinstance(source, Path) else nullcontext(source) as image,
        ):
            picture = decode(image)
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except HalfbyteError as error:
        raise HalfbyteError(f"cannot use image {name}: {error}") from error
    except Exception as error:  # The decoders' errors share no narrower base class.
        raise HalfbyteError(
            f"cannot read image {name}: {brief(error)}; save it as PNG or JPEG, or remove it"
        ) from error
    picture.info = {}  # Turning a picture writes its other tags again, and those may be damaged.
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


@cache
def _formats() -> list[str]:
    return [name for name in _FORMATS.split() if name in picture_suffixes().values()]


def _opened(path: Path) -> Image.Image:
    if path.suffix.lower() in ORIGINAL_SUFFIXES and not is_image(path):
        raise ValueError("its format is not supported")
    return Image.open(path, formats=_formats())


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """16-bit white is 65535 in every picture, so a dark one is never brightened."""
    if image.format == "EPS":
        raise ValueError("its format is not supported")
    if not (image.width and image.height):
        raise ValueError("it has no pixels")
    if image.mode == "F":
        raise HalfbyteError(
            "its float pixels have no known range; scale it to 8 bits, or give float arrays"
        )
    if not _is_deep(image):
        return image
    grey = image.mode.startswith("I")
    low, high = _extremes(image)
    if low < 0 or high > _WHITE:
        raise HalfbyteError(
            f"its pixels of {low}..{high} have no known range; scale it to 8 bits, or give float "
            "arrays"
        )
    if (high or not grey) and not (_fills_16_bits(image) or _has_bright_neighbour(image)):
        raise HalfbyteError(
            f"its pixels reach only {high} of {_WHITE}, so it may hold fewer than 16 bits; scale "
            "the pictures to 8 bits, or give float arrays"
        )
    if not grey:
        return image
    levels = (np.asarray(image) >> 8).astype(np.uint8)  # Pillow would clip, and not scale.
    white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(~levels if white_is_zero else levels)


def _is_deep(image: Image.Image) -> bool:
    """Of 16-bit colour Pillow keeps the upper bytes, which only its plan for decoding shows."""
    plan = str([tile[3] for tile in getattr(image, "tile", [])])
    return image.mode.startswith("I") or bool(re.search(rf";16[BLN]|, {_WHITE}\)", plan))


def _extremes(image: Image.Image) -> tuple[int, int]:
    grey = image.mode.startswith("I")
    pixels = np.asarray(image) if grey else np.asarray(image.convert("RGB"), np.uint16) << 8
    return int(pixels.min()), int(pixels.max())


def _fills_16_bits(image: Image.Image) -> bool:
    """Sensors give up to 14 bits. Mode I may also be signed, with 15 bits above zero."""
    return 1 << (15 if image.mode == "I" else 14) <= _extremes(image)[1] <= _WHITE


def _has_bright_neighbour(image: Image.Image) -> bool:
    if not (name := getattr(image, "filename", "")):
        return False
    folder = Path(name).absolute().parent
    return _holds_16_bits(folder, folder.stat().st_mtime_ns)


@lru_cache(256)
def _holds_16_bits(folder: Path, _changed: int) -> bool:
    for path in folder.iterdir():
        if is_image(path) and path.is_file():
            with suppress(Exception), _opened(path) as image:  # A damaged one shows nothing.
                if _is_deep(image) and _fills_16_bits(image):
                    return True
    return False


def _opaque(image: Image.Image) -> Image.Image:
    """Drop alpha, unless the drawing is in it: then the colours hardly vary, next to alpha."""
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    image.load()
    if image.has_transparency_data:
        image = image.convert("LA" if mode == "L" else "RGBA")
        statistics = ImageStat.Stat(image)
        (*colours, alpha), (low, high) = statistics.var, statistics.extrema[-1]
        if high - low > 255 / 8 and max(colours) < alpha / 8**2:
            raise HalfbyteError(
                "its drawing is only in the transparency; paste it on the background that the "
                "model expects"
            )
    return image.convert(mode)
