"""Options that several commands share, and how their text is parsed."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer

from halfbyte._support.errors import HalfbyteError

_UNITS = {"": 1, "m": 1, "mb": 1, "mib": 1.048576, "k": 1e-3, "kb": 1e-3, "kib": 1.024e-3}


def _image_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


File = Annotated[Path, typer.Argument(metavar="FILE", help="An ONNX file.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")]
Mean = Annotated[str | None, _image_option("M[,M,M]", "Subtracted from pixels in 0..1.")]
Std = Annotated[str | None, _image_option("S[,S,S]", "Divides them next; 1/255 gives 0..255.")]
Resize = Annotated[str | None, _image_option("N|H,W", "Short side, or a size to stretch to.")]
Crop = Annotated[str | None, _image_option("N|H,W", "Size of the centre crop.")]
Bgr = Annotated[bool | None, typer.Option("--bgr/--rgb", help="The model's channel order.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file or timm/NAME.")]
Data = Annotated[Path, typer.Option(help="A folder of images, a .npy or a .npz.")]
Weights = Annotated[int, typer.Option(help="Bits per weight, 2 to 8.")]
Activations = Annotated[int, typer.Option(help="Bits per layer input, 2 to 8, or 32.")]
Scales = Annotated[
    str, typer.Option(metavar="channel|tensor|fixed-point", help="What shares a weight scale.")
]
Metric = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your own score; higher is better.")
]
Report = Annotated[Path | None, typer.Option(metavar="OUT.html", help="Also write a page to read.")]
Device = Annotated[str, typer.Option(help="A torch device, such as cuda.")]
Seed = Annotated[int, typer.Option(help="Seed of every random choice.")]
Threads = Annotated[int | None, typer.Option(help="Threads to use; all cores by default.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def preprocessing(
    mean: str | None, std: str | None, resize: str | None, crop: str | None, bgr: bool | None
) -> dict[str, Any]:
    """Return the image options as the keyword arguments of the Python verbs."""
    texts = {"mean": mean, "std": std, "resize": resize, "crop": crop}
    return {"bgr": bgr} | {name: numbers(name, text) for name, text in texts.items()}


def numbers(name: str, text: str | None) -> Any:
    if text is None:
        return None
    words = text.strip("[]() ").lower().replace("x", " ").replace(",", " ").split() or [text]
    try:
        return [_level(word) if name in ("mean", "std") else int(word) for word in words]
    except (ValueError, ZeroDivisionError) as error:
        raise HalfbyteError(f"--{name} is '{text}'; give numbers with commas") from error


def _level(word: str) -> float:
    numerator, _, denominator = word.partition("/")
    return float(Fraction(numerator) / Fraction(denominator or 1))


def megabytes(text: str | None) -> float | None:
    if text is None:
        return None
    number = text.lower().rstrip("kmib ")
    try:
        return float(number) * _UNITS[text.lower()[len(number) :].strip()]
    except (ValueError, KeyError) as error:
        raise HalfbyteError(
            f"--max-size is '{text}'; give a size such as 4, 4MB or 256kB"
        ) from error


def kept_widths(entries: list[str] | None) -> dict[str, int]:
    widths = {}
    for entry in entries or []:
        pattern, _, bits = entry.rpartition("=")
        if not pattern or not bits.isdecimal():
            raise HalfbyteError(f"--keep is '{entry}'; give PATTERN=BITS, as in 'layer1*=8'")
        widths[pattern] = int(bits)
    return widths
