"""Tiny models of each task, through the public functions."""

import numpy as np
import pytest
import squares
from models import parsed, run, weights

import halfbyte

SCENES = squares.scenes(24)
X = np.stack([np.asarray(image, "f4").transpose(2, 0, 1) / 255 for image, _ in SCENES])
MASKS = ((X[:, 2] == 0) * (1 + X[:, 1])).astype(int)
VECTORS = squares.pooled(weights(6, 3))
EMBEDDER = squares.pooled(weights(64, 3) @ [[1, -1, 0], [0, 1, -1], [-1, 0, 1]])
# The model, its data, what --task must say, its metric, and the float model's score.
CASES = {
    "detect": (squares.detector(), SCENES, None, "mAP", 100),
    "list": (squares.listing_detector(), SCENES, None, "mAP", 100),
    "segment": (squares.segmenter(), (X, MASKS), None, "mIoU", 100),
    "image": (squares.enlarger(), (X, X.repeat(2, 2).repeat(2, 3) + 0.01), None, "PSNR", 40),
    "regress": (VECTORS, (X, run(VECTORS, X) + 0.5), None, "mean error", 0.5),
    "embed": (EMBEDDER, (X, np.arange(24) % 2), "embed", "verification rate", 100),
}
each = pytest.mark.parametrize("name", CASES)


def given(name):
    return {"task": CASES[name][2]} | (squares.PIXELS if CASES[name][1] is SCENES else {})


@each
def test_the_metric_with_labels(name):
    model, data, _, measure, score = CASES[name]
    found = halfbyte.evaluate(model, data, **given(name))
    assert (found.measure, found.metric) == (measure, pytest.approx(score, 1e-3))


@each
def test_a_drop_is_held_without_labels_and_the_file_remembers_its_task(name):
    model, task = CASES[name][0], name.replace("list", "detect")
    asked = task if name in ("regress", "embed") else None
    result = halfbyte.quantize(model, X, method="nearest", max_drop=5, task=asked)
    drop = result.findings["drop"]
    assert drop["points"] <= 5 and "float" in drop["measure"]
    scores = halfbyte.evaluate(result, X, reference=model)
    assert (scores.task, scores.measure) == (task, drop["measure"])


def test_layers_are_ranked_by_the_loss_where_boxes_cannot_be_decoded():
    text = """g (float[N,3,64,64] x) => (float[N,7,8,8] y) {
        a = Conv<strides=[8,8]>(x, w)  b = Relu(a)  y = Conv(b, v, bias) }"""
    bias = [0, 0, 0, 0, -5, -4, -4.0]
    model = parsed(text, w=weights(8, 3, 8, 8), v=weights(7, 8, 1, 1), bias=bias)
    found = halfbyte.sensitivity(model, X)
    assert found.measure == "loss" and [x.drop > 0 for x in found.layers] == [True, True]


def test_a_regressor_with_no_targets_is_not_judged_by_its_largest_output():
    with pytest.raises(halfbyte.HalfbyteError, match="give --task"):
        halfbyte.quantize(VECTORS, X, max_drop=1)


@pytest.mark.parametrize(
    ("model", "data", "words"),
    [(squares.segmenter(), SCENES, "has boxes"), (squares.detector(), (X, MASKS), "is no label")],
)
def test_labels_of_another_kind(model, data, words):
    with pytest.raises(halfbyte.HalfbyteError, match=words):
        halfbyte.evaluate(model, data, **squares.PIXELS)
