"""What `evolve` gains on unseen data, and what `--max-size` gains over uniform widths."""

import itertools
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import numpy as np
import peers
import typer
from accuracy import RESNET18
from edge_scoring import Judge, load_scorer
from protocol import CIFAR, Task, measure, predictor, print_header, print_row

MODEL = "--fitness=model"
PLAIN = f"{MODEL} --no-seeding --held-back=0"


@dataclass(frozen=True)
class Case:
    """`start` holds options of `quantize`, or names a peer. Each of `runs` evolves that start."""

    name: str
    model: str
    start: str
    runs: tuple[str, ...] = ("",)


NEAREST = "--method=nearest --allow-collapse"
FIXED_POINT = f"{NEAREST} --scales=fixed-point"
CASES = [
    Case("cifar 4 bits", CIFAR, NEAREST, ("", MODEL, f"{PLAIN} --time=30")),
    Case("cifar W4A6", CIFAR, f"{NEAREST} --activations=6", ("", MODEL)),
    Case(
        "cifar 8 bits",
        CIFAR,
        f"{NEAREST} --weights=8",
        (MODEL, f"{PLAIN} --time=30"),
    ),
    Case(
        "resnet18 fixed-point", RESNET18, f"{FIXED_POINT} --weights=6", ("", f"{PLAIN} --time=45")
    ),
    Case("resnet18 int4 QDQ", RESNET18, "onnxruntime"),
    Case("resnet18 uniform", RESNET18, "--weights=3 --no-allocation", ()),
    Case("resnet18 max-size", RESNET18, "--max-size=4.76", ()),
    Case("vgg16 fixed-point", "timm/vgg16.tv_in1k", f"{FIXED_POINT} --weights=5"),
]
EDGE_CASES = [
    Case("selfie nearest", "selfie", NEAREST, ("", MODEL)),
    Case("selfie auto", "selfie", "", ("", MODEL)),
]


def run(case: Case, task: Task) -> None:
    start, evolved = task.scratch / "start.onnx", task.scratch / "evolved.onnx"
    samples = 1024 if task.cifar else 256

    def report(options: str, file: Path, cost: tuple[float, float]) -> None:
        scores = task.score(predictor(file))
        accuracy = f"{scores.top1:.2f}", f"{scores.reference_top1:.2f}", f"{scores.kl:.4f}"
        size = f"{file.stat().st_size / 1e6:.3f}"
        print_row([case.name, options, *accuracy, size, f"{cost[0]:.0f}", f"{cost[1]:.1f}"])

    if case.start.startswith("--"):
        report(case.start, start, task.quantize(start, samples, *case.start.split()))
    else:
        report(case.start, start, peers.run(case.start, task, start, samples, 4, 8)[0])
    for options in case.runs:
        report(f"evolve {options}", evolved, task.evolve(start, evolved, samples, *options.split()))


def run_edge(case: Case, data: Path, scratch: Path) -> None:
    scorer = load_scorer(data)
    model, judge = scorer.MODELS[case.model], Judge(scorer, case.model)
    np.save(samples := scratch / "samples.npy", model.calibration(128))
    start, evolved = scratch / "start.onnx", scratch / "evolved.onnx"

    def report(title: str, file: Path, *command: object) -> None:
        seconds, peak = measure(["-m", "halfbyte", *command, "--data", samples, "-o", file])
        metric, errors = judge.judge(file)
        scores = f"{metric:.2f}", f"{judge.float_metric:.2f}", f"{errors['RMS']:.4g}"
        size = f"{file.stat().st_size / 1e6:.3f}"
        print_row([case.name, title, *scores, size, f"{seconds:.0f}", f"{peak:.1f}"])

    report(case.start, start, "quantize", model.file, *case.start.split())
    for options in case.runs:
        command = "evolve", start, "--reference", model.file, *options.split()
        report(f"evolve {options}", evolved, *command)


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/, cifar100/ and edge/.")],
    only: Annotated[list[str] | None, typer.Option(help="Rows to run, as 'cifar*'.")] = None,
    images: Annotated[int | None, typer.Option(help="Score a random subset of this size.")] = None,
) -> None:
    cases, edge_cases = (
        [case for case in table if any(fnmatch(case.name, x) for x in only or ["*"])]
        for table in (CASES, EDGE_CASES)
    )
    print_header("case", "options", "metric", "float", "KL or RMS", "MB", "seconds", "peak GB")
    for model, group in itertools.groupby(cases, lambda case: case.model):
        with tempfile.TemporaryDirectory() as scratch:
            task = Task(model, data, Path(scratch), images)
            for case in group:
                run(case, task)
    for case in edge_cases:
        with tempfile.TemporaryDirectory() as scratch:
            run_edge(case, data, Path(scratch))


if __name__ == "__main__":
    typer.run(main)
