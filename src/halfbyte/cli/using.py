"""The commands that work on a written file."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import halfbyte
from halfbyte._support.files import check_output, write_atomically
from halfbyte.cli import display, options
from halfbyte.cli.options import (
    Bgr,
    Crop,
    Data,
    File,
    Json,
    Mean,
    Metric,
    Output,
    Resize,
    Seed,
    Std,
    Threads,
)


def evaluate(
    file: Annotated[str, Argument(metavar="FILE", help="An ONNX file or timm/NAME.")],
    data: Data,
    reference: Annotated[str | None, Option(help="The float model to compare with.")] = None,
    samples: Annotated[int | None, Option(help="Score a random subset of this size.")] = None,
    metric: Metric = None,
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
            metric=metric,
            seed=seed,
            threads=threads,
            progress=progress,
            **images,
        )
    display.show(asdict(scores), display.scores, json)


def inspect(file: File, json: Json = False) -> None:
    """List layers, bits, bytes, and which layers get integer kernels.

    \b
    halfbyte inspect r18.onnx
    """
    display.show(asdict(halfbyte.inspect(file)), display.layers, json)


def export(file: File, output: Output, json: Json = False) -> None:
    """Write the same integers as plain int8 QDQ, for old runtimes and NPU toolchains.

    \b
    halfbyte export r18.onnx -o r18-int8.onnx
    """
    check_output(output, [file])
    result = halfbyte.export(file, output)
    opset = next(entry.version for entry in result.to_onnx().opset_import if not entry.domain)
    facts = {"output": str(output), "bytes": len(result.content), "opset": opset}
    display.show(facts, display.exported, json)


def run(
    file: File,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Images, folders or arrays.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the outputs as .npy or .npz.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many classes to show.")] = 5,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    crop: Crop = None,
    bgr: Bgr = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Run a file in the engine, and show its top classes or save its outputs.

    \b
    halfbyte run r18.onnx cat.jpg dog.jpg
    halfbyte run detector.onnx photos/ -o outputs.npz
    """
    from halfbyte.api import run as predict
    from halfbyte.api import sources
    from halfbyte.data.preprocessing import Preprocessing

    images = Preprocessing(**options.preprocessing(mean, std, resize, crop, bgr))
    sources.check_data(*inputs)
    if output:
        if output.suffix.lower() not in (".npy", ".npz"):
            raise halfbyte.HalfbyteError(f"outputs are arrays; end {output} in .npy or .npz")
        check_output(output, [file, *sources.input_files(*inputs)])
    engine = halfbyte.Engine(file, threads)
    predictions = predict.predict(engine, inputs, images)
    if output:
        names, done = [port.name for port in engine.get_outputs()], list(predictions)
        write_atomically(output, predict.as_file(done, names, output.suffix.lower()))
        display.show({"output": str(output), "samples": len(done)}, display.saved, json)
    else:
        rows = [predict.top_classes(*prediction, top) for prediction in predictions]
        display.show({"results": rows}, display.classes, json)


def bench(
    file: File,
    batch: Annotated[int | None, Option(help="Samples in a call. Default: 1.")] = None,
    size: Annotated[
        str | None, Option(metavar="N|H,W", help="Image size, if the model leaves it free.")
    ] = None,
    layers: Annotated[bool, Option("--layers", help="Time each layer of the engine too.")] = False,
    seconds: Annotated[float, Option(help="How long to measure.")] = 3.0,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Time a file in the engine, in ONNX Runtime, and in OpenVINO if it is installed.

    \b
    halfbyte bench r18.onnx --threads 1 --layers
    """
    sides = options.numbers("size", size)
    facts = halfbyte.bench(
        file, batch=batch, size=sides, layers=layers, seconds=seconds, threads=threads
    )
    display.show(facts, display.timings, json)
