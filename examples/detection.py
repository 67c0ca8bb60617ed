"""Quantize FastestDet, and score it by COCO's mAP@0.5 through a metric of one's own.

    pip install pycocotools
    python examples/detection.py COCO

COCO holds `fastestdet.onnx`, images in `calibration/` and `eval/`, and YOLO text files in
`eval_boxes/`. The command line takes the same metric:

    halfbyte evaluate small.onnx --data COCO/eval --metric examples/detection.py:mean_precision
"""

import contextlib
import io
import sys
from pathlib import Path

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import batched_nms, box_convert

import halfbyte

IMAGES = {"mean": 0, "std": 1, "resize": (352, 352), "bgr": True}


def detections(output: np.ndarray) -> list[list[float]]:
    """Decode one image's [85, cells, cells] into rows of x, y, width, height, score and class."""
    cells = torch.from_numpy(output).flatten(1).T
    side = output.shape[1]
    corners = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
    boxes = torch.cat([(corners + cells[:, 1:3].tanh()) / side, cells[:, 3:5].sigmoid()], 1)
    chances, classes = cells[:, 5:].max(1)
    scores = cells[:, 0].clamp(min=0) ** 0.6 * chances.clamp(min=0) ** 0.4
    kept = batched_nms(box_convert(boxes, "cxcywh", "xyxy"), scores, classes, 0.45)[:100]
    return torch.column_stack([box_convert(boxes, "cxcywh", "xywh"), scores, classes])[
        kept
    ].tolist()


def mean_precision(outputs: list[np.ndarray], truth: halfbyte.Truth) -> float:
    """Return mAP@0.5 in points. Overlap does not depend on the image's size, so boxes are 0..1."""
    wanted, found = [], []
    for image, (name, output) in enumerate(zip(truth.names, outputs[0], strict=True)):
        path = Path(name)
        boxes = path.parent.with_name(f"{path.parent.name}_boxes") / f"{path.stem}.txt"
        for line in boxes.read_text().splitlines() if boxes.exists() else []:
            kind, x, y, width, height = map(float, line.split())
            box = [x - width / 2, y - height / 2, width, height]
            entry = {"image_id": image, "category_id": int(kind), "bbox": box}
            wanted.append(entry | {"id": len(wanted) + 1, "area": 1, "iscrowd": 0})
        found += [[image, *row] for row in detections(output)]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(truth.names))],
            "categories": [{"id": kind} for kind in range(80)],
            "annotations": wanted,
        }
        coco.createIndex()
        scoring = COCOeval(coco, coco.loadRes(np.array(found)), "bbox")
        scoring.params.iouThrs, scoring.params.areaRng = np.array([0.5]), [[0, 2]]
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"][..., -1]
    return 100 * precision[precision >= 0].mean()


def main(folder: Path) -> None:
    model, data = folder / "fastestdet.onnx", folder / "calibration"

    def report(name: str, small: halfbyte.QuantizedModel) -> None:
        scores = halfbyte.evaluate(small, folder / "eval", model, metric=mean_precision)
        print(
            f"{name}: mAP@0.5 {scores.metric:.2f} (float {scores.reference_metric:.2f}), "
            f"{scores.snr_db:.1f} dB, {len(small.content) / 1e3:.0f} kB",
            flush=True,
        )

    for bits in (6, 4):
        options = {"weights": bits, "allow_collapse": True, **IMAGES}
        nearest = halfbyte.quantize(model, data, method="nearest", **options)
        report(f"W{bits}A8 nearest", nearest)
        report(f"W{bits}A8 nearest, then evolve", halfbyte.evolve(nearest, model, data))
        report(f"W{bits}A8 default", halfbyte.quantize(model, data, **options))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
