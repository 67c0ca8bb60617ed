"""The commands that start from a float model."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import halfbyte
from halfbyte._support.files import check_output
from halfbyte.cli import display, options
from halfbyte.cli.options import (
    Activations,
    Bgr,
    Crop,
    Data,
    Device,
    Json,
    Mean,
    Metric,
    Model,
    Output,
    Report,
    Resize,
    Scales,
    Seed,
    Std,
    Threads,
    Weights,
)


def quantize(
    model: Model,
    output: Output,
    data: Annotated[Path | None, Option(help="Images, .npy or .npz. Default: synthetic.")] = None,
    samples: Annotated[int, Option(help="How many samples to calibrate on.")] = 256,
    weights: Weights = 4,
    activations: Activations = 8,
    method: Annotated[str, Option(metavar="auto|aciq|nearest", help="How to round.")] = "auto",
    keep: Annotated[
        list[str] | None, Option(metavar="PATTERN=BITS", help="Fix the bits of matching layers.")
    ] = None,
    scales: Scales = "channel",
    max_size: Annotated[
        str | None, Option(metavar="MB", help="Choose the best widths that fit, as in 4 or 256kB.")
    ] = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Leave layers at 8 bits to lose no more.")
    ] = None,
    metric: Metric = None,
    eval_data: Annotated[Path | None, Option(help="Samples to check the result on.")] = None,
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
    report: Report = None,
    device: Device = "cpu",
    threads: Threads = None,
    json: Json = False,
) -> int:
    """Quantize a model, check it in ONNX Runtime, and write it.

    \b
    halfbyte quantize timm/resnet18.tv_in1k -o r18.onnx
    halfbyte quantize resnet18.onnx --data photos/ -o r18.onnx
    halfbyte quantize resnet18.onnx --data photos/ --max-size 4 -o r18.onnx
    """
    started = time.perf_counter()
    _check_outputs(output, report, [model], [data, eval_data], metric)
    with display.progress_bars() as progress:
        result = halfbyte.quantize(
            model,
            data,
            weights=weights,
            activations=activations,
            method=method,
            samples=samples,
            keep=options.kept_widths(keep),
            scales=scales,
            max_size=options.megabytes(max_size),
            max_drop=max_drop,
            metric=metric,
            eval_data=eval_data,
            **options.preprocessing(mean, std, resize, crop, bgr),
            full_range=full_range,
            clipping=clipping,
            allocation=allocation,
            correction=correction,
            allow_collapse=allow_collapse,
            seed=seed,
            report=report,
            device=device,
            threads=threads,
            progress=progress,
        )
    result.save(output)
    facts = _written(output, result.content, started) | result.notes | result.findings
    display.show(facts, display.summary, json)
    return int("report_error" in facts)


def _check_outputs(
    output: Path, report: Path | None, models: list[str | Path], data: list[Any], metric: Any
) -> None:
    from halfbyte.api.sources import check_data, input_files
    from halfbyte.onnxkit.files import check_onnx_name

    check_data(*data)
    check_output(output, [*models, *input_files(*data, metric=metric)])
    check_onnx_name(output)
    if report and report.resolve() == output.resolve():
        raise halfbyte.HalfbyteError(f"--report and -o are both {output}; give two names")


def _written(output: Path, content: bytes, started: float) -> dict[str, Any]:
    seconds = round(time.perf_counter() - started, 1)
    return {"output": str(output), "bytes": len(content), "seconds": seconds}


def evolve(
    file: Annotated[Path, Argument(metavar="FILE", help="A halfbyte file, or a QDQ file.")],
    reference: Annotated[str, Option(metavar="MODEL", help="The float model it came from.")],
    data: Data,
    output: Output,
    fitness: Annotated[
        str, Option(metavar="layer|model", help="Select by each layer's error, or by the score.")
    ] = "layer",
    samples: Annotated[int, Option(help="How many samples to select on.")] = 256,
    held_back: Annotated[float, Option(help="Share of samples that decide what stays.")] = 0.2,
    generations: Annotated[
        int | None, Option(help="For each layer. Layer fitness: mutations for each weight.")
    ] = None,
    population: Annotated[int, Option(help="Model fitness: candidates in a generation.")] = 4,
    mutation_rate: Annotated[float, Option(help="Model fitness: share of weights moved.")] = 0.02,
    steps: Annotated[str, Option(metavar="N,N", help="Model fitness: sizes of a move.")] = "1,2",
    seeding: Annotated[bool, Option(help="Model fitness: breed with layer fitness.")] = True,
    metric: Metric = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Stop before losing more than this.")
    ] = None,
    seconds: Annotated[
        float | None, Option("--time", metavar="SECONDS", help="Stop after this long.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Score on a Ray cluster, or `local`.")
    ] = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    crop: Crop = None,
    bgr: Bgr = None,
    seed: Seed = 0,
    report: Report = None,
    device: Device = "cpu",
    threads: Threads = None,
    json: Json = False,
) -> int:
    """Improve a quantized model, keeping its size. After a kill, the same command resumes.

    \b
    halfbyte evolve int4.onnx --reference resnet18.onnx --data photos/ -o better.onnx
    """
    started = time.perf_counter()
    _check_outputs(output, report, [file, reference], [data], metric)
    checkpoint = output.with_name(f"{output.name}.halfbyte-checkpoint")
    with display.progress_bars() as progress:
        result = halfbyte.evolve(
            file,
            reference,
            data,
            fitness=fitness,
            samples=samples,
            held_back=held_back,
            generations=generations,
            population=population,
            mutation_rate=mutation_rate,
            steps=options.numbers("steps", steps),
            seeding=seeding,
            metric=metric,
            max_drop=max_drop,
            time=seconds,
            checkpoint=checkpoint,
            ray=ray,
            **options.preprocessing(mean, std, resize, crop, bgr),
            seed=seed,
            report=report,
            device=device,
            threads=threads,
            progress=progress,
        )
    result.save(output)
    if not (interrupted := result.findings["stopped"] == "interrupted"):
        checkpoint.unlink(missing_ok=True)
    facts = _written(output, result.content, started) | result.findings
    display.show(facts, display.evolution, json)
    return 130 if interrupted else int("report_error" in facts)


def sensitivity(
    model: Model,
    data: Data,
    weights: Weights = 4,
    activations: Activations = 8,
    scales: Scales = "channel",
    samples: Annotated[int, Option(help="How many samples to measure on.")] = 128,
    metric: Metric = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    crop: Crop = None,
    bgr: Bgr = None,
    seed: Seed = 0,
    report: Report = None,
    device: Device = "cpu",
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Quantize each layer alone, and rank the layers by what that costs.

    \b
    halfbyte sensitivity resnet18.onnx --data photos/ --weights 3
    """
    with display.progress_bars() as progress:
        result = halfbyte.sensitivity(
            model,
            data,
            weights=weights,
            activations=activations,
            scales=scales,
            samples=samples,
            metric=metric,
            **options.preprocessing(mean, std, resize, crop, bgr),
            seed=seed,
            report=report,
            device=device,
            threads=threads,
            progress=progress,
        )
    display.show(asdict(result), display.ranking, json)
