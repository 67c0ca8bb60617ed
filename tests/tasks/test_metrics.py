"""Each metric against a slow and obvious one, and each probe against its loss."""

import itertools

import numpy as np
import pytest
import torch
from heads import (
    BOXES,
    CORNERS,
    GIVEN_OBJECT,
    MASK_LOGITS,
    OBJECTNESS,
    OFFSETS,
    PICTURES,
    SCORES,
    by_stride,
    joined,
    logit,
    softmax,
    targets,
    tasks,
)  # fmt: skip
from models import noise
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from halfbyte.data.targets import Boxes
from halfbyte.tasks import boxes
from halfbyte.tasks.classify import Classify
from halfbyte.tasks.embed import Embed
from halfbyte.tasks.image import Restore
from halfbyte.tasks.multi_label import MultiLabel
from halfbyte.tasks.segment import Segment


def score(task, output, truth):
    return task.score(task.compare([output], None, targets(truth), len(output)))


def scattered(rng, count):
    starts = rng.uniform(0, 30, (count, 2))
    return np.hstack([starts, starts + rng.uniform(30, 50, (count, 2))])


def coco(pictures):
    rows = [(image, x, k) for image, x in enumerate(pictures) for k in range(len(x.classes))]
    collection = COCO()
    collection.dataset = {
        "images": [{"id": k} for k in range(len(pictures))],
        "categories": [{"id": k} for k in range(4)],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": x.classes[k],
                "bbox": [*x.corners[k, :2], *(x.corners[k, 2:] - x.corners[k, :2])],
                "area": 1,
                "score": 0 if x.scores is None else x.scores[k],
                "iscrowd": x.crowd is not None and x.crowd[k],
            }
            for number, (image, x, k) in enumerate(rows, 1)
        ],
    }
    collection.createIndex()
    return collection


@pytest.mark.parametrize("seed", range(3))
def test_map_is_cocos(seed):
    rng, truth, found = np.random.default_rng(seed), [], []
    for count in (0, 1, 3, 9, 5, 7):
        corners, classes = scattered(rng, count), rng.integers(0, 3, count)
        truth.append(Boxes(corners, classes, crowd=rng.random(count) < 0.15))
        corners = np.vstack([corners + rng.normal(0, 2, corners.shape), scattered(rng, 4)])
        found.append(Boxes(corners, np.r_[classes, 0:4], rng.random(count + 4)))
    judge = COCOeval(coco(truth), coco(found), "bbox")
    for step in (judge.evaluate, judge.accumulate, judge.summarize):
        step()
    assert boxes.mean_average_precision(found, truth) == pytest.approx(100 * judge.stats[0])


def test_suppression():
    def overlap(a, b):
        width, height = (max(min(a[k + 2], b[k + 2]) - max(a[k], b[k]), 0) for k in (0, 1))
        areas = sum((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
        return width * height / (areas - width * height)

    rng, kept = np.random.default_rng(0), []
    corners, scores = scattered(rng, 60), rng.random((60, 2)) ** 8
    for row, label in sorted(np.ndindex(scores.shape), key=lambda x: -scores[x]):
        rivals = [overlap(corners[row], corners[k]) for k, own in kept if own == label]
        if scores[row, label] > 0.001 and max(rivals, default=0) <= 0.65:
            kept.append((row, label))
    found, (rows, labels) = boxes.suppressed(corners, scores), np.transpose(kept)
    assert len(kept) < (scores > 0.001).sum() and found.classes.tolist() == labels.tolist()
    np.testing.assert_array_equal(found.corners, corners[rows])


def test_mean_iou_enlarges_the_output_and_skips_void_pixels():
    output = noise(3, 4, 5, 6)
    masks = np.random.default_rng(0).choice([0, 1, 2, 255], (3, 10, 12))
    chosen = output.argmax(1).repeat(2, 1).repeat(2, 2)
    pairs = [(a, b) for a, b in zip(chosen.flat, masks.flat, strict=True) if b != 255]
    shares = [pairs.count((k, k)) / sum(k in pair for pair in pairs) for k in range(4)]
    assert score(Segment(1, 4, False), output, masks) == pytest.approx(100 * np.mean(shares))


def test_verification_rate():
    who = np.arange(40) % 8
    output, cosines = noise(8, 16)[who] + noise(40, 16), {True: [], False: []}
    for (a, first), (b, second) in itertools.permutations(zip(output, who, strict=True), 2):
        cosines[first == second].append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    rate = 100 * np.mean(np.array(cosines[True]) > np.quantile(cosines[False], 0.99))
    assert 0 < rate < 100 and score(Embed(), output, who[:, None]) == pytest.approx(rate)


@pytest.mark.parametrize("as_bytes", [False, True])
def test_psnr(as_bytes):
    pixels = (255 * PICTURES).astype("u1")
    right = pixels / 127.5 - 1
    output = right + noise(*right.shape) * np.arange(1, 5)[:, None, None, None] / 50
    each = [10 * np.log10(4 / np.mean((a - b) ** 2)) for a, b in zip(output, right, strict=True)]
    found = score(Restore(1, -1, 1), output, pixels if as_bytes else right)
    assert found == pytest.approx(np.mean(each))


def test_mean_error():
    output, right = noise(6, 4), noise(6, 4, seed=1)
    wanted = sum(abs(a - b) for a, b in zip(output.flat, right.flat, strict=True)) / 24
    assert score(tasks(output, truth=right).lead, output, right) == pytest.approx(wanted)


def test_f1():
    output, right, each = noise(40, 3), noise(40, 3, seed=1) > 0.5, []
    for row, labels in zip(output, right, strict=True):
        ours, theirs = set(np.flatnonzero(row > 0)), set(np.flatnonzero(labels))
        each.append(2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours | theirs else 1)
    assert score(MultiLabel(3, False, "F1"), output, right) == pytest.approx(100 * np.mean(each))


def curvature(task, outputs, changes):
    """Return E[(g·δ)²] exactly: the probe is linear in its noise, so it is a squared gradient."""
    tensors, draws = [torch.tensor(y, requires_grad=True) for y in outputs], []

    def draw(like):
        draws.append(torch.zeros_like(like, requires_grad=True))
        return draws[-1]

    gradients = torch.autograd.grad(task.probe(tensors, draw), tensors, create_graph=True)
    along = sum((g * torch.tensor(d)).sum() for g, d in zip(gradients, changes, strict=True))
    return sum(float(x.square().sum()) for x in torch.autograd.grad(along, draws))


RAW = joined(OFFSETS, logit(OBJECTNESS), logit(GIVEN_OBJECT))


@pytest.mark.parametrize(
    ("outputs", "options"),
    [
        ([joined(BOXES, OBJECTNESS, GIVEN_OBJECT)], {}),
        ([joined(OFFSETS, OBJECTNESS, GIVEN_OBJECT)], {}),
        ([CORNERS, SCORES], {}),
        (by_stride(RAW), {}),
        ([MASK_LOGITS], {}),
        ([softmax(MASK_LOGITS)], {}),
        ([PICTURES], {}),
        ([noise(4, 128)], {"names": "embed"}),
        ([noise(4, 6)], {"names": "regress"}),
        ([noise(4, 6)], {"truth": noise(4, 6, seed=1) > 0}),
        ([noise(4, 6, 9)], {}),
    ],
)
def test_each_probe_has_the_curvature_of_its_loss(outputs, options):
    task = tasks(*outputs, **options).lead
    changes = [y * noise(*y.shape, seed=2) / 1000 for y in outputs]
    moved = [y + change for y, change in zip(outputs, changes, strict=True)]
    loss = task.losses(moved, outputs, 4).sum()
    twice = loss if task.name in ("regress", "unknown") else 2 * loss  # These give twice theirs.
    assert twice > 0 and curvature(task, outputs, changes) == pytest.approx(twice, 0.02)


@pytest.mark.parametrize(
    ("task", "output"),
    [
        (Classify(5), np.zeros((4, 5), "f4")),  # Softening leaves even chances as they are.
        (Classify(5, True), np.full((4, 5), 0.2, "f4")),
        (MultiLabel(5, False), noise(4, 5)),
    ],
)
def test_the_probe_of_class_scores_has_the_curvature_of_kl(task, output):
    change = noise(4, 5, seed=1) / 1000
    divergence = task.compare([output + change], [output], None, 4)["KL"].sum()
    assert curvature(task, [output], [change]) == pytest.approx(2 * divergence, 0.02)
