import numpy as np
import pytest
from heads import (
    BOXES,
    CLASSES,
    CORNERS,
    GIVEN_OBJECT,
    MASK_LOGITS,
    OBJECTNESS,
    OBJECTS,
    OFFSETS,
    PICTURES,
    REGION,
    SCORES,
    by_stride,
    joined,
    logit,
    softmax,
    tasks,
)  # fmt: skip
from models import noise

from halfbyte import HalfbyteError
from halfbyte.scoring.evaluator import Evaluator
from halfbyte.tasks.boxes import above
from halfbyte.tasks.task import sigmoid


def cases(table):
    return pytest.mark.parametrize("outputs", table.values(), ids=table)


def turned(table):
    return table.swapaxes(1, 2)


def extra(width):
    return noise(4, 252, width)


SIDES = np.float32([128, 96, 128, 96])
V5, V8 = joined(BOXES, OBJECTNESS, GIVEN_OBJECT), joined(BOXES, SCORES)
RAW = joined(OFFSETS, logit(OBJECTNESS), logit(GIVEN_OBJECT))
ANCHORED = by_stride(np.tile(RAW, 3))
FIVE_AXES = [np.moveaxis(y.reshape(4, 3, 10, *y.shape[2:]), 2, 4) for y in ANCHORED]
BEST = SCORES * (SCORES.max(2, keepdims=True) == SCORES)
DECODED = {
    "YOLOv5": [V5],
    "YOLOv5 in float16": [V5.astype("f2")],
    "YOLOv5 with its raw heads": [V5, *FIVE_AXES],
    "YOLOv6": [joined(BOXES, OBJECTNESS**0, SCORES)],
    "YOLOX": [joined(OFFSETS, OBJECTNESS, GIVEN_OBJECT)],
    "YOLOv8": [turned(V8)],
    "YOLOv8 in rows": [V8],
    "YOLOv8 in fractions": [turned(joined(BOXES / SIDES, SCORES))],
    "YOLOv8 with masks": [turned(joined(V8, extra(32))), noise(4, 32, 24, 32)],
    "YOLOv8 with keypoints": [turned(joined(V8, 50 + extra(51)))],
    "boxes, scores": [BOXES, SCORES],
    "scores, corners": [turned(SCORES), CORNERS / SIDES],
    "y first": [CORNERS[..., [1, 0, 3, 2]], SCORES],
    "logits": [CORNERS, logit(SCORES)],
    "background": [joined(1 - BEST.sum(2, keepdims=True), BEST), CORNERS],
    "separate with masks": [CORNERS, SCORES, extra(32), noise(4, 32, 24, 32)],
}


def assert_finds_the_objects(found, outputs, classes=CLASSES):
    boxes = above(found.lead.answers(found.parts[0].of(outputs), 4)[3], 0.25)
    assert boxes.classes.tolist() == classes
    np.testing.assert_allclose(boxes.corners, CORNERS[3, OBJECTS], atol=0.1)
    np.testing.assert_allclose(boxes.scores, SCORES[3, OBJECTS, CLASSES], atol=1e-3)


@cases(DECODED)
def test_heads_that_are_decoded(outputs):
    assert_finds_the_objects(tasks(*outputs), outputs)


ONE = SCORES.max(2, keepdims=True)


@cases({"YOLOv5": [joined(BOXES, ONE / 0.9, 0 * ONE + 0.9)], "v8": [turned(joined(BOXES, ONE))]})
def test_heads_of_one_class(outputs):
    assert_finds_the_objects(tasks(*outputs), outputs, [0, 0, 0])


BOX, SCORE = CORNERS[:, OBJECTS], SCORES[:, OBJECTS, CLASSES][..., None]
LABEL = np.tile(CLASSES, (4, 1))[..., None]


@cases(
    {
        "padded": [np.pad(joined(BOX, SCORE, LABEL), [(0, 0), (0, 20), (0, 0)])],
        "fractions": [joined(BOX / SIDES, SCORE, LABEL)],
        "class first": [joined(LABEL, SCORE, BOX)],
        "YOLOv7": [joined(0 * LABEL, BOX, LABEL, SCORE)],
        "OpenVINO": [joined(0 * LABEL, LABEL, SCORE, BOX / SIDES)[:, None]],
        "mask weights": [joined(BOX, SCORE, LABEL, noise(4, 3, 32))],
        "torchvision": [BOX, LABEL[..., 0], SCORE[..., 0]],
        "RT-DETR": [LABEL[..., 0], BOX, SCORE[..., 0]],
        "MMDetection": [joined(BOX, SCORE), LABEL[..., 0]],
    }
)
def test_lists_of_chosen_boxes(outputs):
    assert_finds_the_objects(tasks(*outputs, selected=True), outputs)


def test_an_empty_list_is_a_detectors_only_if_told():
    empty, full = np.zeros((4, 3, 6), "f4"), [joined(BOX, SCORE, LABEL)]
    assert tasks(empty, selected=True).names == "unknown"
    assert_finds_the_objects(tasks(empty, selected=True, names="detect"), full)


@cases(
    {
        "anchors": ANCHORED,
        "channels last": [np.moveaxis(y, 1, 3) for y in ANCHORED],
        "five axes": FIVE_AXES,
        "YOLOX by stride": by_stride(RAW),
        "YOLOv8 by stride": by_stride(joined(extra(64), logit(SCORES))),
        "YOLOv8 in six": by_stride(extra(64)) + by_stride(logit(SCORES)),
        "NanoDet": [joined(SCORES, extra(32))],
        "FastestDet": by_stride(joined(0.2 + OBJECTNESS / 2, extra(4), GIVEN_OBJECT))[:1],
        "rotated": [turned(joined(V8, extra(1)))],
        "untrained, 255 wide": by_stride(extra(255) / 99 + noise(255) / 9),
        "untrained, five axes": [noise(*y.shape) / 9 for y in FIVE_AXES],
    }
)
def test_heads_that_only_guide_the_fit(outputs):
    found = tasks(*outputs)
    assert found.names == "detect" and len(found.parts) == 1
    with pytest.raises(HalfbyteError, match="cannot be decoded"):
        found.require_metric("--max-drop")


def test_raw_heads_beside_decoded_ones_need_no_metric():
    assert [part.task.measured for part in tasks(V5, *FIVE_AXES).parts] == [True, False]
    tasks(V5, *FIVE_AXES).require_metric("--max-drop")


@cases(
    {
        "logits": [MASK_LOGITS],
        "float16": [MASK_LOGITS.astype("f2")],
        "softmax": [softmax(MASK_LOGITS)],
        "channels last": [np.moveaxis(MASK_LOGITS, 1, 3)],
        "coarse": [MASK_LOGITS[..., ::8, ::8]],
        "two classes": [MASK_LOGITS[:, ::2]],
        "one logit": [MASK_LOGITS[:, 2:]],
        "one chance": [sigmoid(MASK_LOGITS[:, 2])],
        "argmax": [MASK_LOGITS.argmax(1)],
        "auxiliary": [MASK_LOGITS, MASK_LOGITS / 2],
    }
)
def test_segmenters(outputs):
    found = tasks(*outputs)
    assert found.names == "segment"
    assert (found.lead.answers(outputs[:1], 4)[0] > 0).mean() == pytest.approx(REGION.mean(), 0.2)


ROWS, COLUMNS = np.mgrid[:96, :128].astype("f4")
SLOPE = 0 * REGION + ROWS / 96
PEAK = 0 * REGION + np.exp(-((ROWS - 40) ** 2 + (COLUMNS - 50) ** 2) / 100)
FEATURES = (extra(24) * noise(24, seed=1) + noise(24, seed=2)).clip(0)


@cases(
    {
        "depth": [1 + 9 * SLOPE],
        "depth from a sigmoid": [SLOPE],
        "heatmap": [PEAK],
        "heatmaps": [np.tile(PEAK, (1, 17, 1, 1))],
        "flow": [np.concatenate([9 * REGION - 4, 9 * SLOPE], 1)],
        "pyramid": by_stride(FEATURES),
        "pyramid with no ReLU": by_stride(extra(64)),
        "faint tokens": [FEATURES / 50],
        "text": [softmax(5 * noise(4, 40, 97), 2)],
    }
)
def test_what_only_resembles_a_task(outputs):
    assert tasks(*outputs, sigmoid=outputs[0].max() <= 1).names == "unknown"


def test_the_best_few_classes_are_no_boxes():
    chances, classes = np.tile(np.float32([0.5, 0.2, 0.1, 0.05, 0.01]), (4, 1)), np.arange(20)
    assert tasks(chances, classes.reshape(4, 5), selected=True).names == "unknown"


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1), (0, 255)])
def test_the_range_of_a_picture(black, white):
    task = tasks(black + (white - black) * PICTURES.repeat(2, 2).repeat(2, 3)).lead
    assert (task.name, task.black, task.white) == ("image", black, white)


def logits(classes):
    y = noise(16, classes) + 10 * np.eye(classes, dtype="f4")[np.arange(16) % classes]
    return y - y.mean(1, keepdims=True) if classes < 10 else y


@pytest.mark.parametrize("classes", [2, 3, 10, 64, 100, 256])
@pytest.mark.parametrize("form", [np.copy, softmax, lambda y: np.log(softmax(y))])
def test_classifiers(classes, form):
    found = tasks(form(logits(classes)))
    assert found.described == "classify" and found.lead.classes == classes
    found.require_metric("--max-drop")


VECTORS = noise(16, 128)


@pytest.mark.parametrize(
    ("output", "options", "described", "metric"),
    [
        (VECTORS, {}, "embed", "verification rate"),
        (VECTORS.clip(0), {}, "embed", "verification rate"),
        (np.sign(VECTORS[:, :25]) / 5, {}, "embed", "verification rate"),
        (VECTORS - VECTORS.mean(1, keepdims=True), {}, "classify", "top-1"),
        (0.5 + VECTORS[:, :10] / 9, {}, "regress", "mean error"),
        (VECTORS[:, :3], {"truth": noise(16, 3)}, "regress", "mean error"),
        (VECTORS[:, :3], {"truth": np.arange(16)[:, None] % 3}, "classify", "top-1"),
        (VECTORS[:, :1], {"truth": np.arange(16)[:, None] % 2}, "classify", "top-1"),
        (VECTORS[:, :5], {"truth": noise(16, 5) > 0}, "classify", "F1"),
        (sigmoid(3 * VECTORS[:, :5]), {"sigmoid": True}, "classify", "F1"),
        (noise(16, 8, 50), {"truth": noise(16, 8, 50), "pictures": None}, "regress", "mean error"),
        (VECTORS[:, :3], {"names": "embed"}, "embed", "verification rate"),
        (VECTORS, {"names": "regress"}, "regress", "mean error"),
    ],
)
def test_vectors(output, options, described, metric):
    found = tasks(output, **options)
    assert (found.described, found.lead.labelled_metric) == (described, metric)


@pytest.mark.parametrize("width", [1, 2, 6, 9])
def test_a_short_vector_in_doubt_has_no_metric(width):
    with pytest.raises(HalfbyteError, match="give --task"):
        tasks(5 * noise(16, width)).require_metric("--max-drop")


@pytest.mark.parametrize("width", [10, 63, 200])
def test_a_long_vector_in_doubt_must_hold_its_drop_as_classes_and_as_numbers(width):
    wanted = 5 * noise(64, width)
    evaluator = Evaluator(tasks(wanted))
    shifted, jumbled = wanted + 2.5, np.where(wanted == wanted.max(1)[:, None], wanted - 2, wanted)
    drops = [evaluator.evaluate([([y], [wanted], 64, None)]).drop() for y in (shifted, jumbled)]
    assert [x["measure"] for x in drops] == ["noise", "agreement"]
    assert drops[0]["points"] == pytest.approx(25, rel=0.15)


def test_several_heads():
    outputs = noise(4, 3), MASK_LOGITS, softmax(noise(4, 5))
    assert tasks(*outputs[1:]).names == "segment,classify"
    assert tasks(*outputs, names="regress,segment,classify").described == "regress,segment,classify"
    assert tasks(*outputs, truth=REGION[:, 0].astype(int)).lead.name == "segment"
    assert tasks(*outputs, names="segment").parts[0].outputs == (1,)
    with pytest.raises(HalfbyteError, match="2 tasks and the model has 3"):
        tasks(*outputs, names="regress,segment")


@pytest.mark.parametrize("name", ["detect", "segment", "image"])
def test_a_task_that_the_shapes_rule_out(name):
    with pytest.raises(HalfbyteError, match=rf"\[128\] do not suit --task {name}"):
        tasks(VECTORS, names=name)


@pytest.mark.parametrize(
    "name", [None, "classify", "detect", "embed", "image", "regress", "segment"]
)
@pytest.mark.parametrize("selected", [False, True])
def test_any_shape_has_a_task_or_a_refusal(name, selected):
    rng = np.random.default_rng(0)
    for _ in range(150):
        sides = (
            rng.choice([1, 3, 4, 6, 12, 16], rng.integers(4)) for _ in range(rng.integers(1, 4))
        )
        forms = np.copy, sigmoid, np.zeros_like, lambda y: y - 5, lambda y: (y > 0).astype(int)
        outputs = [forms[rng.integers(5)](noise(4, *own)) for own in sides]
        try:
            found = tasks(*outputs, names=name, selected=selected)
        except HalfbyteError:
            assert name
            continue
        assert sorted(k for part in found.parts for k in part.outputs) == [*range(len(outputs))]
        for part in found.parts:
            own = part.of(outputs)
            assert all(len(x) == 4 for x in part.task.compare(own, own, None, 4).values())
