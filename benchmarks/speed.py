"""Time every verb through the command and through Python, with peak memory, beside its peer."""

import tempfile
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Annotated, Any

import halfbyte  # noqa: F401  It turns telemetry off, and so comes first.

# isort: split
import numpy as np
import onnxruntime
import onnxruntime.quantization
import peers
import typer
from accuracy import RESNET18, VGG16
from protocol import CIFAR, Task, measure, print_header, print_row

# Nothing was tuned on the last.
MODELS = (CIFAR, RESNET18, VGG16, "timm/inception_v3.tv_in1k")
# Each verb as a command, and as a call in a process that has imported what it needs.
VERBS = {
    "quantize": (
        "quantize {float} --data {data} --samples {n} --allow-collapse -o {ours}",
        "quantize(F, D, samples=N, allow_collapse=True).save(Q)",
    ),
    "quantize --method nearest": (
        "quantize {float} --data {data} --method nearest --allow-collapse -o {rough}",
        "quantize(F, D, method='nearest', allow_collapse=True).save(R)",
    ),
    "evolve": (
        "evolve {rough} --reference {float} --data {data} --samples {n} --held-back 0.25 -o {out}",
        "evolve(R, F, D, samples=N, held_back=0.25).save(OUT)",
    ),
    "sensitivity": ("sensitivity {float} --data {data}", "sensitivity(F, D)"),
    "evaluate": ("evaluate {ours} --data {data} --reference {float}", "evaluate(Q, D, F)"),
    "inspect": ("inspect {ours}", "inspect(Q)"),
    "export": ("export {ours} -o {out}", "export(Q, OUT)"),
    "run": (
        "run {ours} {data}",
        "Engine(Q); [it.run(None, {it.inputs[0].name: x[None]}) for x in np.load(D)]",
    ),
    "bench": ("bench {ours} --seconds 0.5", "bench(Q, seconds=0.5)"),
}
SCRIPT = """
import time, pathlib, numpy as np, halfbyte, halfbyte.evolution.run
F, D, N, Q, R, OUT = {float!r}, {data!r}, {n}, {ours!r}, {rough!r}, {out!r}
started = time.perf_counter()
it = halfbyte.{call}
pathlib.Path({log!r}).write_text(str(time.perf_counter() - started))
"""


def peer_seconds(verb: str, task: Task, names: dict[str, Any], brevitas: bool) -> str:
    """Time the same job in Python without halfbyte, where another tool does it."""
    images = np.load(names["data"])

    def plain(*files: str) -> None:
        for session in map(onnxruntime.InferenceSession, files):
            for image in images:
                session.run(None, {task.inputs[0].name: image[None]})

    output = Path(names["out"])
    jobs = {
        "quantize --method nearest": partial(
            peers.onnx_runtime, task.float_file, output, images, 4
        ),
        "evaluate": partial(plain, names["ours"], names["float"]),
        "run": partial(plain, names["ours"]),
    }
    if brevitas and not task.cifar:
        jobs["quantize"] = partial(peers.brevitas, task.name, images, 4, 8)
    return f"{timeit(jobs[verb], number=1):.1f}" if verb in jobs else ""


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/ and cifar100/.")],
    only: Annotated[list[str] | None, typer.Option(help="Models to run, as '*vgg*'.")] = None,
    brevitas: Annotated[bool, typer.Option(help="Time Brevitas beside quantize.")] = False,
    samples: int = 16,
) -> None:
    print(f"--help: {min(measure(['-m', 'halfbyte', '--help'])[0] for _ in range(3)):.2f} s\n")
    print_header("model", "verb", "command, s", "peak GB", "Python, s", "peer in Python, s")
    chosen = [x for x in MODELS if any(fnmatch(x, pattern) for pattern in only or ["*"])]
    for turn, model in enumerate([CIFAR, *chosen]):
        with tempfile.TemporaryDirectory() as scratch:
            task = Task(model, data, Path(scratch))
            names = {x: f"{scratch}/{x}.onnx" for x in ("ours", "rough", "out", "float")}
            names |= {"data": f"{scratch}/data.npy", "log": f"{scratch}/seconds", "n": samples}
            np.save(names["data"], task.calibration_array(samples))
            for verb, (command, call) in VERBS.items():
                if not turn and verb not in ("quantize", "run"):
                    continue
                seconds, peak = measure(["-m", "halfbyte", *command.format(**names).split()])
                if turn:  # The first only compiles the kernels.
                    measure(["-c", SCRIPT.format(call=call, **names)])
                    figures = seconds, peak, float(Path(names["log"]).read_text())
                    peer = peer_seconds(verb, task, names, brevitas)
                    print_row([model, verb, *(f"{x:.1f}" for x in figures), peer])


if __name__ == "__main__":
    typer.run(main)
