"""Accuracy, size, time and memory of the default method, with optional peers and latency."""

import itertools
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import peers
import typer
from protocol import CIFAR, Task, latencies, predictor, print_header, print_row

import halfbyte

RESNET18, RESNET50 = "timm/resnet18.tv_in1k", "timm/resnet50.tv_in1k"
MOBILENET, VGG16 = "timm/mobilenetv2_100.ra_in1k", "timm/vgg16.tv_in1k"


@dataclass(frozen=True)
class Case:
    model: str
    weights: int = 4
    activations: int = 8
    samples: int = 256
    tool: str = "auto"
    effort: str = "normal"

    def __str__(self) -> str:
        model = self.model.removeprefix("timm/").split(".")[0]
        data = f"{self.samples} samples" if self.samples else "no data"
        how = self.tool if self.effort == "normal" else f"{self.tool}, {self.effort}"
        return f"{model} W{self.weights}A{self.activations}, {data}, {how}"

    def file(self, folder: Path) -> Path:
        return folder / f"{str(self).replace('/', ' ')}.onnx"


CASES = [
    Case(RESNET18),
    Case(RESNET18, activations=6),
    Case(RESNET18, activations=4),
    Case(RESNET18, 3),
    Case(RESNET18, 3, 3),
    Case(RESNET18, 2, 4),
    *(Case(RESNET18, samples=count) for count in (0, 8, 32, 1000)),
    Case(RESNET18, effort="quick"),
    Case(RESNET18, activations=4, effort="high"),
    Case(RESNET18, 2, 4, effort="high"),
    Case(RESNET18, tool="nearest"),
    Case(RESNET18, 8, tool="onnxruntime"),
    Case(RESNET18, tool="onnxruntime"),
    Case(RESNET18, tool="brevitas"),
    Case(RESNET18, activations=4, tool="brevitas"),
    Case(RESNET50),
    Case(RESNET50, activations=4),
    Case(MOBILENET),
    Case(MOBILENET, activations=4),
    Case(MOBILENET, activations=4, effort="high"),
    Case(MOBILENET, tool="onnxruntime"),
    Case("timm/efficientnet_b0.ra_in1k"),
    Case("timm/mobilenetv3_small_100.lamb_in1k"),
    Case(CIFAR, samples=1024),
    Case(VGG16),
]


def run(case: Case, task: Task, file: Path, latency: bool, options: list[str]) -> list[object]:
    if case.tool in ("auto", "nearest"):
        bits = f"--weights={case.weights}", f"--activations={case.activations}"
        how = f"--method={case.tool}", f"--effort={case.effort}", "--allow-collapse"
        cost = task.quantize(file, case.samples, *how, *bits, *options)
        scores = task.score(predictor(file))
    else:
        cost, scores = peers.run(
            case.tool, task, file, case.samples, case.weights, case.activations
        )
    row: list[object] = [case, f"{scores.top1:.2f}", f"{scores.reference_top1:.2f}"]
    row += [f"{scores.agreement:.1f}", f"{scores.kl:.4f}", f"{cost[0]:.0f}", f"{cost[1]:.1f}"]
    if case.tool == "brevitas":
        return [*row, "", "simulated"]
    found = halfbyte.inspect(file)
    kernels = [layer.integer_kernel for layer in found.layers if layer.operator == "Conv"]
    row += [f"{found.bytes / 1e6:.3f}", f"{sum(kernels)} of {len(kernels)}"]
    if latency:
        int8, samples = task.scratch / "int8.onnx", task.calibration_array(8)
        if not int8.exists():
            peers.onnx_runtime(task.float_file, int8, samples, 8)
        row += [
            f"{ms:.2f} / {base:.2f}"
            for ms, base in latencies([file, int8], {task.inputs[0].name: samples[:1]}).values()
        ]
    return row


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/ and cifar100/.")],
    only: Annotated[
        list[str] | None, typer.Option(help="Rows to run, as 'resnet18 W4A8*'.")
    ] = None,
    with_peers: Annotated[bool, typer.Option("--peers", help="Run the peers too.")] = False,
    latency: Annotated[bool, typer.Option(help="Time each file beside its int8 model.")] = False,
    images: Annotated[int | None, typer.Option(help="Score a random subset of this size.")] = None,
    files: Annotated[Path | None, typer.Option(help="Keep the files in this folder.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(help="For quantize, as in --option=--seed=1.")
    ] = None,
) -> None:
    cases = [
        case
        for case in CASES
        if any(fnmatch(str(case), pattern) for pattern in only or ["*"])
        and (with_peers or case.tool in ("auto", "nearest"))
    ]
    timed = ("ONNX Runtime ms / int8", "OpenVINO ms / int8") if latency else ()
    sizes = "seconds", "peak GB", "MB", "integer convolutions"
    print_header("", "top-1", "float", "agreement", "KL", *sizes, *timed)
    for model, group in itertools.groupby(cases, lambda case: case.model):
        with tempfile.TemporaryDirectory() as scratch:
            task = Task(model, data, Path(scratch), images)
            for case in group:
                print_row(run(case, task, case.file(files or task.scratch), latency, option or []))


if __name__ == "__main__":
    typer.run(main)
