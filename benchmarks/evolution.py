"""What `evolve` gains on unseen data, and what `--max-size` gains over uniform widths."""

import itertools
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import peers
import typer
from accuracy import RESNET18
from protocol import CIFAR, Task, predictor, print_header, print_row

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
    Case("cifar 4 bits", CIFAR, NEAREST, ("", f"{MODEL} --time=30", f"{PLAIN} --time=30")),
    Case(
        "cifar 8 bits",
        CIFAR,
        f"{NEAREST} --weights=8",
        (f"{MODEL} --time=30", f"{PLAIN} --time=30"),
    ),
    Case(
        "resnet18 fixed-point", RESNET18, f"{FIXED_POINT} --weights=6", ("", f"{PLAIN} --time=45")
    ),
    Case("resnet18 int4 QDQ", RESNET18, "onnxruntime"),
    Case("resnet18 uniform", RESNET18, "--weights=3 --no-allocation", ()),
    Case("resnet18 max-size", RESNET18, "--max-size=4.76", ()),
    Case("vgg16 fixed-point", "timm/vgg16.tv_in1k", f"{FIXED_POINT} --weights=5"),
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


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/ and cifar100/.")],
    only: Annotated[list[str] | None, typer.Option(help="Rows to run, as 'cifar*'.")] = None,
    images: Annotated[int | None, typer.Option(help="Score a random subset of this size.")] = None,
) -> None:
    cases = [case for case in CASES if any(fnmatch(case.name, x) for x in only or ["*"])]
    print_header("case", "options", "top-1", "float", "KL", "MB", "seconds", "peak GB")
    for model, group in itertools.groupby(cases, lambda case: case.model):
        with tempfile.TemporaryDirectory() as scratch:
            task = Task(model, data, Path(scratch), images)
            for case in group:
                run(case, task)


if __name__ == "__main__":
    typer.run(main)
