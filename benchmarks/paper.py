"""Banner et al.'s table, rebuilt from 32 calibration images and set beside the published losses."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from protocol import Task, predictor, print_header, print_row

import halfbyte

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
    (4, 4, ("clipping", "allocation", "correction")),
]
# ImageNet top-1 in the paper: float, then each row.
PUBLISHED = {
    "resnet18": (69.7, 61.5, 66.6, 65.0, 68.0, 59.7, 67.4, 66.7, 68.3, 51.6, 67.0),
    "resnet50": (76.1, 68.3, 71.8, 71.3, 73.6, 72.5, 74.8, 75.0, 75.3, 62.0, 73.8),
    "inception_v3": (77.2, 70.9, 72.7, 74.3, 75.1, 38.4, 59.5, 61.4, 68.2, 30.6, 66.4),
    "vgg16": (71.6, 68.8, 70.1, 69.7, 70.7, 70.5, 71.0, 71.0, 71.2, 67.2, 70.5),
}


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/.")],
    model: Annotated[list[str] | None, typer.Option(help=" or ".join(PUBLISHED))] = None,
    images: Annotated[int | None, typer.Option(help="Score a random subset of this size.")] = None,
) -> None:
    print_header("model", "setting", "points lost", "published", "KL")
    for name in model or PUBLISHED:
        with tempfile.TemporaryDirectory() as scratch:
            task = Task(f"timm/{name}.tv_in1k", data, Path(scratch), images)
            samples, file = task.calibration_array(33), Path(scratch, "quantized.onnx")
            exact, *published = PUBLISHED[name]
            for (weights, activations, methods), theirs in zip(ROWS, published, strict=True):
                halfbyte.quantize(
                    task.float_file,
                    samples[:32],
                    eval_data=samples[32:],
                    method="aciq",
                    weights=weights,
                    activations=activations,
                    allow_collapse=True,
                    **{step: step in methods for step in ("clipping", "allocation", "correction")},
                ).save(file)
                scores = task.score(predictor(file))
                setting = f"W{weights}A{activations} {' + '.join(methods) or 'min-max'}"
                losses = scores.reference_top1 - scores.top1, exact - theirs
                print_row([name, setting, *(f"{x:.1f}" for x in losses), f"{scores.kl:.3f}"])


if __name__ == "__main__":
    typer.run(main)
