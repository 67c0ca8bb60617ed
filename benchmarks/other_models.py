"""Models that nothing was tuned on, with default settings: other exporters, detectors and ViT."""

import tempfile
import time
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
import typer
from protocol import print_header, print_row

import halfbyte
from halfbyte._support.errors import HalfbyteError
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import read_samples
from halfbyte.onnxkit.runtime import model_inputs, open_session
from halfbyte.scoring.evaluator import Compared, Evaluator
from halfbyte.tasks import Part, Tasks
from halfbyte.tasks.signal import Signal, channel_spreads

BYTES = {"mean": 0, "std": 1 / 255}
HALF = {"mean": 0.5, "std": 0.5}
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
PYRAMID, HEADS = "*layer_blocks*/Conv", "*box_predictor*/Gemm"
FILES = {
    "marabou_cifar10_small": {"mean": 0, "std": 1},
    "mnist_cntk": BYTES,
    "ppocr_cls": HALF | {"resize": (48, 192)},
    "ppocrv3_det": IMAGENET | {"crop": 320},
    "squeezenet_fp16": BYTES | {"bgr": True},
    "superres_op18": BYTES,
    "yunet_n_320_320": BYTES | {"bgr": True},
}


class Picked(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, pick: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self.pick = model.eval(), pick

    def forward(self, images: torch.Tensor) -> Any:
        return self.pick(self.model(images))


def vit() -> torch.nn.Module:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Picked(model, lambda result: result.logits)


def detr() -> torch.nn.Module:
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Picked(model, lambda result: (result.logits, result.pred_boxes))


def faster_rcnn() -> onnx.ModelProto:
    """Random weights, with BatchNorm settled on noise. Only maps and heads can be judged."""
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    torch.manual_seed(0)
    options = {"min_size": 256, "max_size": 256, "rpn_post_nms_top_n_test": 100}
    model = fasterrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, box_score_thresh=0, **options
    )
    for child in model.modules():
        if isinstance(child, torch.nn.BatchNorm2d):
            child.momentum = None
        if hasattr(child, "bn3"):  # Small residual branches, as after training.
            torch.nn.init.constant_(child.bn3.weight, 0.2)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        model.backbone(torch.nn.functional.interpolate(torch.randn(4, 3, 32, 32), 256))
        boxes = Picked(model, lambda found: tuple(found[0].values()))
        names = ["boxes", "labels", "scores"]
        torch.onnx.export(
            boxes, torch.rand(1, 3, 256, 256), path := Path(folder, "model.onnx"), dynamo=False,
            output_names=names, dynamic_axes={name: {0: "found"} for name in names},
        )  # fmt: skip
        return onnx.load(path)


def head_decibels(model: onnx.ModelProto, small: halfbyte.QuantizedModel, photos: Path) -> str:
    """Compare the pyramid's maps, and the box head on the same regions."""

    def exposed(proto: onnx.ModelProto, pattern: str, side: str) -> list[str]:
        nodes = [x for x in proto.graph.node if fnmatch(x.name, pattern)]
        return [getattr(x, side)[0] for x in sorted(nodes, key=lambda node: node.name)]

    def run(proto: onnx.ModelProto, feeds: dict[str, np.ndarray], names: list[str]) -> list[Any]:
        whole = ir.from_proto(proto)
        piece = ir.convenience.extract(whole.graph, list(feeds), names)
        for value in piece.inputs:
            value.dtype = ir.DataType.FLOAT
        content = ir.to_proto(ir.Model(piece, ir_version=whole.ir_version)).SerializeToString()
        return open_session(content).run(None, feeds)

    quantized, inputs = halfbyte.export(small).to_onnx(), model_inputs(model)
    maps, heads = [], []
    for sample in read_samples(photos, inputs, limit=3):
        feeds = sample.feeds(inputs, Preprocessing(0, 1))
        (regions,) = run(model, feeds, exposed(model, "*fc6/Gemm", "input"))
        starts = _before_grid(quantized), exposed(model, "*fc6/Gemm", "input")[0]
        both = zip((quantized, model), starts, strict=True)
        ours, theirs = (run(x, feeds, exposed(x, PYRAMID, "output")) for x in (quantized, model))
        maps.append((ours, theirs, 1, None))
        ours, theirs = (run(x, {start: regions}, exposed(x, HEADS, "output")) for x, start in both)
        heads.append((ours, theirs, len(regions), None))
    return f"maps {_decibels(maps):.1f} dB, box head {_decibels(heads):.1f} dB"


def _decibels(batches: list[Compared]) -> float | None:
    outputs = enumerate(batches[0][0])
    signals = Tasks([Part(Signal(channel_spreads(y)), (index,)) for index, y in outputs])
    return Evaluator(signals).evaluate(batches).scores().snr_db


def _before_grid(model: onnx.ModelProto) -> str:
    """Return the float value that is quantized for the box head."""
    makers = {node.output[0]: node for node in model.graph.node}
    decoder = makers[next(x for x in model.graph.node if x.name.endswith("fc6/Gemm")).input[0]]
    return makers[decoder.input[0]].input[0]


def main(
    data: Annotated[Path, typer.Argument(help="Holds onnx/, coco/ and imagenet/.")],
    only: Annotated[list[str] | None, typer.Option(help="Rows to run, as 'ppocr*'.")] = None,
) -> None:
    warnings.simplefilter("ignore")
    cases: dict[str, tuple[Callable[[], Any], str, dict[str, Any], int]] = {
        name: (
            lambda name=name: data / "onnx" / f"{name}.onnx",
            "coco",
            options | {"samples": 96},
            128,
        )
        for name, options in FILES.items()
    }
    cases["faster_rcnn"] = faster_rcnn, "coco", {"mean": 0, "std": 1, "samples": 16}, 8
    cases["detr"] = detr, "coco", IMAGENET | {"crop": 480, "samples": 32}, 24
    cases["vit"] = vit, "imagenet", HALF | {"crop": 224, "samples": 48}, 150
    costs = "integer layers", "ms (float)", "engine speed", "seconds"
    print_header("", "task", "MB", "distance", *costs)
    for name, (make, folder, options, scored) in cases.items():
        if not any(fnmatch(name, pattern) for pattern in only or ["*"]):
            continue
        model, photos, started = make(), data / folder / "eval", time.perf_counter()
        try:
            small = halfbyte.quantize(model, data / folder / "calibration", **options)
        except HalfbyteError as error:
            print_row([name, "", "", f"refused: {error}", "", "", "", ""])
            continue
        seconds, times = time.perf_counter() - started, small.findings["milliseconds"]
        scores = halfbyte.evaluate(small, photos, model, samples=scored)
        distance = f"{scores.snr_db:.1f} dB" if scores.kl is None else f"KL {scores.kl:.4f}"
        if name == "vit":
            distance += f", top-1 {scores.top1:.1f} ({scores.reference_top1:.1f})"
        elif name == "faster_rcnn":
            distance = head_decibels(model, small, photos)
        kernels = [layer.integer_kernel for layer in halfbyte.inspect(small).layers]
        sizes = f"{small.notes['float_bytes'] / 1e6:.3g} → {len(small.content) / 1e6:.3g}"
        speed = f"{times['quantized']:.3g} ({times['float']:.3g})"
        timed = halfbyte.bench(small, seconds=1.5, threads=1)["milliseconds"]
        engine = f"{timed['ONNX Runtime'] / timed['halfbyte']:.2f}x"
        integer = f"{sum(kernels)} of {len(kernels)}"
        print_row([name, scores.task, sizes, distance, integer, speed, engine, f"{seconds:.0f}"])


if __name__ == "__main__":
    typer.run(main)
