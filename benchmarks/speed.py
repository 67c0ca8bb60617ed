"""Time every verb through the command and through Python, with peak memory, beside its peer."""

import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import numpy as np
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
import time, pathlib, numpy as np, halfbyte, halfbyte.workflows.evolving.run
F, D, N, Q, R, OUT = {float!r}, {data!r}, {n}, {ours!r}, {rough!r}, {out!r}
started = time.perf_counter()
it = halfbyte.{call}
pathlib.Path({log!r}).write_text(str(time.perf_counter() - started))
"""


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/ and cifar100/.")],
    only: Annotated[list[str] | None, typer.Option(help="Models to run, as '*vgg*'.")] = None,
    verb: Annotated[list[str] | None, typer.Option(help="Verbs to run.")] = None,
    samples: int = 16,
) -> None:
    print(f"--help: {min(measure(['-m', 'halfbyte', '--help'])[0] for _ in range(3)):.2f} s\n")
    print_header("model", "verb", "command, s", "peak GB", "Python, s", "peer, s")
    for model in (x for x in MODELS if any(fnmatch(x, pattern) for pattern in only or ["*"])):
        with tempfile.TemporaryDirectory() as scratch:
            task = Task(model, data, Path(scratch))
            names = {x: f"{scratch}/{x}.onnx" for x in ("ours", "rough", "out", "float")}
            names |= {"data": f"{scratch}/data.npy", "log": f"{scratch}/seconds", "n": samples}
            np.save(names["data"], images := task.calibration_array(samples))
            for name, (command, call) in VERBS.items():
                if verb and name not in verb:
                    continue
                seconds, peak = measure(["-m", "halfbyte", *command.format(**names).split()])
                measure(["-c", SCRIPT.format(call=call, **names)])
                in_python, peer = float(Path(names["log"]).read_text()), ""
                if name.endswith("nearest"):
                    started = time.perf_counter()
                    peers.onnx_runtime(task.float_file, Path(names["out"]), images, 4)
                    peer = f"{time.perf_counter() - started:.1f}"
                print_row([model, name, f"{seconds:.1f}", f"{peak:.1f}", f"{in_python:.1f}", peer])


if __name__ == "__main__":
    typer.run(main)
