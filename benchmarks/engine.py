"""The engine beside ONNX Runtime and OpenVINO running their own int8 model, with its accuracy."""

import itertools
import tempfile
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import peers
import typer
from accuracy import MOBILENET, RESNET18, RESNET50, VGG16, Case
from protocol import CIFAR, Task, predictor, print_header, print_row

import halfbyte
from halfbyte.api.bench import in_turns, processor, stock_runtimes

# Speed does not depend on the samples, so the larger models take only 32, with none added.
CASES = [
    *(Case(RESNET18, activations=bits) for bits in (8, 6, 4)),
    *(Case(CIFAR, activations=bits, samples=1024) for bits in (8, 6)),
    *(Case(x, 4, bits, 32) for x in (MOBILENET, RESNET50, VGG16) for bits in (6, 8)),
]
# Also timed at W4A6 on one thread: batch, and side.
OTHER_SHAPES = {RESNET18: [(16, 224), (1, 512)]}


def any_size(file: Path) -> onnx.ModelProto:
    model = onnx.load(file)
    del model.graph.value_info[:]
    for axis in (2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"side{axis}"
    return model


def speeds(ours: onnx.ModelProto, int8: onnx.ModelProto, x: np.ndarray, threads: int) -> str:
    feeds = {ours.graph.input[0].name: x}
    calls = {"halfbyte": partial(halfbyte.Engine(ours, threads).run, None, feeds)}
    own, *stock = in_turns(
        calls | stock_runtimes(int8.SerializeToString(), feeds, threads), 3
    ).values()
    return f"{own:.3g} ({' / '.join(f'{ms:.3g}' for ms in stock)}) **{min(stock) / own:.2f}x**"


def run(case: Case, task: Task, file: Path) -> None:
    int8, samples = task.scratch / "int8.onnx", task.calibration_array(16)
    if not file.exists():
        task.quantize(
            file, case.samples, f"--activations={case.activations}", f"--samples={case.samples}"
        )
    if not int8.exists():
        peers.onnx_runtime(task.float_file, int8, samples[:4], 8)
    engine, name = halfbyte.Engine(file), task.inputs[0].name
    scores = task.score(
        lambda xs: np.concatenate([engine.run(None, {name: x[None]})[0] for x in xs])
    )
    kls = f"{scores.kl:.4f} ({task.score(predictor(file)).kl:.4f})"
    models = onnx.load(file), onnx.load(int8)
    print_row([case, kls, *(speeds(*models, samples[:1], threads) for threads in (1, 2))])
    for batch, side in OTHER_SHAPES.get(case.model, []) if case.activations == 6 else []:
        x = np.resize(samples, (batch, 3, side, side))
        models = models if side == samples.shape[3] else (any_size(file), any_size(int8))
        print_row([f"the same, {batch}×{side}×{side}", "", speeds(*models, x, 1), ""])


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/ and cifar100/.")],
    only: Annotated[list[str] | None, typer.Option(help="Rows to run, as 'vgg16*'.")] = None,
    images: Annotated[int, typer.Option(help="Score a random subset of this size.")] = 100,
    files: Annotated[Path | None, typer.Option(help="Keep and reuse files in this folder.")] = None,
) -> None:
    cases = [case for case in CASES if any(fnmatch(str(case), x) for x in only or ["*"])]
    print(processor(), end="\n\n")
    timed = "ms (ONNX Runtime / OpenVINO)"
    print_header("", "KL (in ONNX Runtime)", f"one thread, {timed}", "two threads")
    for model, group in itertools.groupby(cases, lambda case: case.model):
        with tempfile.TemporaryDirectory() as scratch:
            task = Task(model, data, Path(scratch), images)
            for case in group:
                run(case, task, case.file(files or task.scratch))


if __name__ == "__main__":
    typer.run(main)
