"""Banner et al.'s table, rebuilt from 32 calibration images and set beside the published losses."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import torch
import typer
from protocol import Task, predictor, print_header, print_row
from torch import Tensor

from halfbyte._support.progress import untracked
from halfbyte.api.opening import Opening
from halfbyte.api.options import Quantize
from halfbyte.data.calibration import Sampling
from halfbyte.format.writer import write
from halfbyte.methods.allocation import allocate_bits
from halfbyte.onnxkit.nodes import after_clamp, name_of
from halfbyte.recipes.aciq import stages
from halfbyte.recipes.observation import Observer
from halfbyte.recipes.plan import Plan

STEPS = ("clipping", "allocation", "correction")
# Weight bits, activation bits, and the methods that are on.
ROWS = [
    (8, 4, ()),
    (8, 4, ("clipping",)),
    (8, 4, ("allocation",)),
    (8, 4, ("clipping", "allocation")),
    (4, 8, ()),
    (4, 8, ("correction",)),
    (4, 8, ("allocation",)),
    (4, 8, ("correction", "allocation")),
    (4, 4, ()),
    (4, 4, STEPS),
]
# ImageNet top-1 in the paper: float, then each row.
PUBLISHED = {
    "resnet18": (69.7, 61.5, 66.6, 65.0, 68.0, 59.7, 67.4, 66.7, 68.3, 51.6, 67.0),
    "resnet50": (76.1, 68.3, 71.8, 71.3, 73.6, 72.5, 74.8, 75.0, 75.3, 62.0, 73.8),
    "inception_v3": (77.2, 70.9, 72.7, 74.3, 75.1, 38.4, 59.5, 61.4, 68.2, 30.6, 66.4),
    "vgg16": (71.6, 68.8, 70.1, 69.7, 70.7, 70.5, 71.0, 71.0, 71.2, 67.2, 70.5),
}


def rounded_up(ranges: Tensor, bits: int, least: int) -> Tensor:
    """Share out 2^bits bins a channel by α^(2/3), and round each width up, as the authors did."""
    if bits == 8:
        return torch.full_like(ranges, bits)
    shares = ranges.double().clamp(min=1e-30) ** (2 / 3)
    return (bits + (shares / shares.mean()).log2().ceil()).clamp(least, 8).long()


def mean_widths(plan: Plan) -> tuple[float, float]:
    """Return the mean bits of a weight and of an output value, without the first and last layer."""
    layers = [x for x in plan.layers if not plan.widths[x.name].end]
    grids = [plan.grids[name_of(after_clamp(x.output))] for x in layers]
    weights = np.average(
        [plan.records[x.name].bits.mean() for x in layers], weights=[x.weight.size for x in layers]
    )
    sizes = [math.prod(plan.network.shapes[name_of(x.output)]) for x in layers]
    return float(weights), float(np.average([x.bits.mean() for x in grids], weights=sizes))


def written_rows(
    task: Task, published: list[float], only: list[str]
) -> Iterator[tuple[str, Path, str, float]]:
    """Yield each row's name, file, mean widths and published top-1. The model is observed once."""
    asked = Quantize(task.float_file, task.calibration_array(32), method="aciq")
    opening = Opening(asked, asked.model, asked.data)
    calibration = opening.gather(Sampling(32, held_out=0))
    with opening.float_model(calibration) as model:
        observer = Observer(calibration, model.loss, asked.seed, untracked)
        for (weights, activations, on), theirs in zip(ROWS, published, strict=True):
            steps: dict[str, Any] = {step: step in on for step in STEPS}
            settings = replace(asked, weights=weights, activations=activations, **steps)
            name = f"W{weights}A{activations} {' + '.join(on) or 'min-max'}"
            rules = {name: allocate_bits}
            if "allocation" in on:
                rules[f"{name}, rounded up"] = rounded_up
            for row, rule in rules.items():
                if any(fnmatchcase(row, pattern) for pattern in only):
                    plan = Plan.start(model.network, settings)
                    for stage in stages(calibration, observer, untracked, rule):
                        plan = stage(plan)
                    file = task.scratch / f"{row}.onnx"
                    onnx.save(write(plan.quantization(), packed=False), file)
                    yield row, file, "W{:.2f} A{:.2f}".format(*mean_widths(plan)), theirs


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/.")],
    model: Annotated[list[str] | None, typer.Option(help=" or ".join(PUBLISHED))] = None,
    images: Annotated[int | None, typer.Option(help="Score a random subset of this size.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Rows to run, as in 'W4A4*'.")] = None,
) -> None:
    print_header("model", "setting", "mean widths", "points lost", "published", "KL")
    for name in model or PUBLISHED:
        with tempfile.TemporaryDirectory() as scratch:
            task = Task(f"timm/{name}.tv_in1k", data, Path(scratch), images)
            exact, *published = PUBLISHED[name]
            # All files are written first, so that the float model is gone while they are scored.
            for row, file, widths, theirs in list(written_rows(task, published, only or ["*"])):
                scores = task.score(predictor(file))
                losses = scores.reference_top1 - scores.top1, exact - theirs
                print_row([name, row, widths, *(f"{x:.1f}" for x in losses), f"{scores.kl:.3f}"])


if __name__ == "__main__":
    typer.run(main)
