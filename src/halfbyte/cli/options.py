"""How options look on the command line. Their names and defaults come from `api.options`."""

from collections.abc import Callable
from fractions import Fraction
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from halfbyte._support.errors import HalfbyteError
from halfbyte.recipes import METHODS
from halfbyte.recipes.effort import EFFORTS
from halfbyte.recipes.settings import GRIDS, SCALES

_UNITS = {"": 1, "m": 1, "mb": 1, "mib": 1.048576, "k": 1e-3, "kb": 1e-3, "kib": 1.024e-3}

File = Annotated[Path, typer.Argument(metavar="FILE", help="An ONNX file.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file or timm/NAME.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _numbers(name: str, text: str) -> list[float]:
    words = text.strip("[]() ").lower().replace("x", " ").replace(",", " ").split() or [text]
    try:
        return [_level(word) if name in ("mean", "std") else int(word) for word in words]
    except (ValueError, ZeroDivisionError) as error:
        raise HalfbyteError(f"--{name} is '{text}'; give numbers with commas") from error


def _level(word: str) -> float:
    numerator, _, denominator = word.partition("/")
    return float(Fraction(numerator) / Fraction(denominator or 1))


def _megabytes(name: str, text: str) -> float:
    number = text.lower().rstrip("kmib ")
    try:
        return float(number) * _UNITS[text.lower()[len(number) :].strip()]
    except (ValueError, KeyError) as error:
        raise HalfbyteError(
            f"--max-size is '{text}'; give a size such as 4, 4MB or 256kB"
        ) from error


def _kept_widths(name: str, entries: list[str]) -> dict[str, int]:
    widths = {}
    for entry in entries:
        pattern, _, bits = entry.rpartition("=")
        if not pattern or not bits.isdecimal():
            raise HalfbyteError(f"--keep is '{entry}'; give PATTERN=BITS, as in 'layer1*=8'")
        widths[pattern] = int(bits)
    return widths


class _Shown(NamedTuple):
    """The `kind` that typer reads, if not the option's own, and how to `parse` that."""

    help: str
    metavar: str | None = None
    kind: Any = None
    parse: Callable[[str, Any], Any] | None = None
    flag: str | None = None


# In the order of --help.
_OPTIONS = {
    "reference": _Shown("The float model, as an ONNX file or timm/NAME.", "MODEL", str),
    "data": _Shown("A folder of images, COCO JSON, a .npy or a .npz.", kind=Path),
    "task": _Shown(
        "What the outputs mean: classify, detect, segment, embed, regress or image.", "TASK"
    ),
    "samples": _Shown("How many samples to use."),
    "exact": _Shown("Measure every layer, however long it takes.", flag="--exact"),
    "weights": _Shown("Bits per weight, 2 to 8."),
    "activations": _Shown("Bits per layer input, 2 to 8, or 32."),
    "method": _Shown("How to round.", "|".join(METHODS)),
    "effort": _Shown("How long to spend.", "|".join(EFFORTS)),
    "keep": _Shown("Fix the bits of matching layers.", "PATTERN=BITS", list[str], _kept_widths),
    "grid": _Shown("uniform forbids trellis-coded weights.", "|".join(GRIDS)),
    "scales": _Shown("What shares a weight scale.", "|".join(SCALES)),
    "fitness": _Shown("Select by each layer's error, or by the score.", "layer|model"),
    "held_back": _Shown("Share of samples that decide what stays."),
    "generations": _Shown("Of model fitness. Layer fitness: mutations for each weight."),
    "population": _Shown("Model fitness: candidates in a generation."),
    "mutation_rate": _Shown("With --no-seeding: share of weights moved."),
    "steps": _Shown("With --no-seeding: sizes of a move.", "N,N", str, _numbers),
    "seeding": _Shown("Model fitness: use layer fitness and gradients."),
    "max_size": _Shown("Choose the best widths that fit, as in 4 or 256kB.", "MB", str, _megabytes),
    "max_drop": _Shown("Lose no more than this, in the task's metric.", "POINTS"),
    "metric": _Shown("Your own score; higher is better.", "MODULE:FUNCTION", str),
    "eval_data": _Shown("Samples to check the result on.", kind=Path),
    "time": _Shown("Stop after this long.", "SECONDS"),
    "ray": _Shown("Score on a Ray cluster, or `local`.", "ADDRESS"),
    "mean": _Shown("Subtracted from pixels in 0..1.", "M[,M,M]", str, _numbers),
    "std": _Shown("Divides them next; 1/255 gives 0..255.", "S[,S,S]", str, _numbers),
    "resize": _Shown("Short side, or a size to stretch to.", "N|H,W", str, _numbers),
    "crop": _Shown("Size of the centre crop.", "N|H,W", str, _numbers),
    "bgr": _Shown("The model's channel order.", flag="--bgr/--rgb"),
    "letterbox": _Shown("Scale to fit and pad, as YOLO does.", flag="--letterbox/--no-letterbox"),
    "full_range": _Shown("8-bit weights use ±127. Needs VNNI on x86.", flag="--full-range"),
    "allocation": _Shown("Move bits between channels and layers."),
    "widening": _Shown("Leave the costliest activations float."),
    "clipping": _Shown("aciq: clip activations analytically."),
    "correction": _Shown("aciq: restore weight mean and variance."),
    "allow_collapse": _Shown("Write the file even if it has collapsed.", flag="--allow-collapse"),
    "batch": _Shown("Samples in a call. Default: 1."),
    "size": _Shown("Image size, if the model leaves it free.", "N|H,W", str, _numbers),
    "layers": _Shown("Time each layer of the engine too.", flag="--layers"),
    "seconds": _Shown("How long to measure."),
    "seed": _Shown("Seed of every random choice."),
    "report": _Shown("Also write a page to read.", "OUT.html", Path),
    "device": _Shown("A torch device, such as cuda."),
    "threads": _Shown("Threads to use; all cores by default."),
}

Command = Callable[..., int | None]


def with_options(asked: type) -> Callable[[Command], Command]:
    """Give a command, in place of its `**options`, those of this class that `_OPTIONS` shows."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**given: Any) -> int | None:
            for name in given.keys() & _OPTIONS.keys():
                if (parse := _OPTIONS[name].parse) and given[name] is not None:
                    given[name] = parse(name, given[name])
            return command(**given)

        *own, json, _ = signature(command).parameters.values()
        declared = signature(asked).parameters
        added = [_parameter(declared[name]) for name in _OPTIONS if name in declared]
        listed = [x.replace(kind=Parameter.KEYWORD_ONLY) for x in (*own, *added, json)]
        vars(call)["__signature__"] = Signature(listed)
        call.__annotations__ = {x.name: x.annotation for x in listed}
        return call

    return decorate


def _parameter(declared: Parameter) -> Parameter:
    shown, default = _OPTIONS[declared.name], declared.default
    option = typer.Option(*filter(None, [shown.flag]), help=shown.help, metavar=shown.metavar)
    return declared.replace(
        annotation=Annotated[shown.kind or declared.annotation, option],
        default=",".join(map(str, default)) if isinstance(default, tuple) else default,
    )
