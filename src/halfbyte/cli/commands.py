"""One function per command. Heavy modules load inside them, so that --help answers at once."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import halfbyte
from halfbyte.cli import display, options
from halfbyte.cli.options import Bgr, Crop, File, Json, Mean, Output, Resize, Seed, Std, Threads
from halfbyte.files import check_output

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    help="Turn a trained convolutional network into a 4-bit ONNX file without retraining.",
)

_DATA = "A folder of images, a .npy or a .npz."


@app.command()
def quantize(
    model: Annotated[str, Argument(metavar="MODEL", help="An ONNX file or timm/NAME.")],
    output: Output,
    data: Annotated[Path | None, Option(help=f"{_DATA} Default: synthetic images.")] = None,
    samples: Annotated[int, Option(help="How many samples to calibrate on.")] = 256,
    weights: Annotated[int, Option(help="Bits per weight, 2 to 8.")] = 4,
    activations: Annotated[int, Option(help="Bits per layer input, 2 to 8, or 32.")] = 8,
    method: Annotated[str, Option(metavar="auto|aciq|nearest", help="How to round.")] = "auto",
    keep: Annotated[
        list[str] | None, Option(metavar="PATTERN=BITS", help="Fix the bits of matching layers.")
    ] = None,
    eval_data: Annotated[Path | None, Option(help="Samples for the closing check.")] = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    crop: Crop = None,
    bgr: Bgr = None,
    full_range: Annotated[
        bool, Option("--full-range", help="8-bit weights use ±127. Needs VNNI on x86.")
    ] = False,
    allocation: Annotated[bool, Option(help="Move bits between channels and layers.")] = True,
    clipping: Annotated[bool, Option(help="aciq: clip activations analytically.")] = True,
    correction: Annotated[bool, Option(help="aciq: restore weight mean and variance.")] = True,
    allow_collapse: Annotated[
        bool, Option("--allow-collapse", help="Write the file even if the model collapsed.")
    ] = False,
    seed: Seed = 0,
    device: Annotated[str, Option(help="A torch device, such as cuda.")] = "cpu",
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Quantize a model, check it in ONNX Runtime, and write it.

    \b
    halfbyte quantize timm/resnet18.tv_in1k -o r18.onnx
    halfbyte quantize resnet18.onnx --data photos/ -o r18.onnx
    """
    started = time.perf_counter()
    check_output(output, [path for path in (model, data, eval_data) if path])
    with display.progress_bars() as progress:
        result = halfbyte.quantize(
            model,
            data,
            weights=weights,
            activations=activations,
            method=method,
            samples=samples,
            keep=options.kept_widths(keep),
            eval_data=eval_data,
            **options.preprocessing(mean, std, resize, crop, bgr),
            full_range=full_range,
            clipping=clipping,
            allocation=allocation,
            correction=correction,
            allow_collapse=allow_collapse,
            seed=seed,
            device=device,
            threads=threads,
            progress=progress,
        )
    result.save(output)
    seconds = round(time.perf_counter() - started, 1)
    summary = {"output": str(output), "bytes": len(result.content), "seconds": seconds}
    display.show(summary | result.notes, display.summary, json)


@app.command()
def evaluate(
    file: Annotated[str, Argument(metavar="FILE", help="An ONNX file or timm/NAME.")],
    data: Annotated[Path, Option(help=_DATA)],
    reference: Annotated[str | None, Option(help="The float model to compare with.")] = None,
    samples: Annotated[int | None, Option(help="Score a random subset of this size.")] = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    crop: Crop = None,
    bgr: Bgr = None,
    seed: Seed = 0,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Score a file in ONNX Runtime: accuracy, and distance from a reference.

    \b
    halfbyte evaluate r18.onnx --data validation/ --reference timm/resnet18.tv_in1k
    """
    images = options.preprocessing(mean, std, resize, crop, bgr)
    with display.progress_bars() as progress:
        scores = halfbyte.evaluate(
            file,
            data,
            reference,
            samples=samples,
            seed=seed,
            threads=threads,
            progress=progress,
            **images,
        )
    display.show(asdict(scores), display.scores, json)


@app.command()
def inspect(file: File, json: Json = False) -> None:
    """List layers, bits, bytes, and which layers get integer kernels."""
    display.show(asdict(halfbyte.inspect(file)), display.layers, json)


@app.command()
def export(file: File, output: Output, json: Json = False) -> None:
    """Write the same integers as plain int8 QDQ, for old runtimes and NPU toolchains."""
    check_output(output, [file])
    result = halfbyte.export(file, output)
    opset = next(entry.version for entry in result.to_onnx().opset_import if not entry.domain)
    facts = {"output": str(output), "bytes": len(result.content), "opset": opset}
    display.show(facts, display.exported, json)
