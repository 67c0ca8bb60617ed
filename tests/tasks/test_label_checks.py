import numpy as np
import pytest
from heads import BOXES, MASK_LOGITS, SCORES, joined, targets, tasks
from models import noise

from halfbyte import HalfbyteError
from halfbyte.data.targets import Boxes
from halfbyte.tasks.classify import check_numbering
from halfbyte.tasks.task import objects


def check(output, truth, name):
    task = tasks(output, names=name).lead
    task.check_labels(task.compare([output], None, targets(truth), len(output)), "labels.npz")


def refused(words):
    return pytest.raises(HalfbyteError, match=f"(?=.*labels.npz).*{words}")


def test_classes_in_another_numbering():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 9, 200)
    guesses = np.where(rng.random(200) < 0.75, labels, rng.integers(0, 10, 200))
    for honest in (guesses, rng.integers(0, 10, 200), np.full(200, 3)):
        for count in (2, 10, 200):
            check_numbering(honest[:count], labels[:count], 10, "labels.npz")
    wrong = {"one above": labels + 1, "another order": labels * 3 % 10, "outside": labels + 2}
    for words, own in wrong.items():
        with refused(words):
            check_numbering(guesses, own, 10, "labels.npz")


CORNERS = np.array([[0, 0, 20, 20], [40, 40, 70, 70]], float)
LABELS = np.arange(60).reshape(30, 2) % 12


def check_boxes(found, truth):
    task = tasks(joined(BOXES, SCORES)).lead
    task.check_labels({"found": objects(found), "truth": objects(truth)}, "labels.npz")


def pictures(classes, corners=CORNERS):
    return [Boxes(corners, own, np.full(len(own), 0.9)) for own in classes]


def test_boxes_that_are_for_something_else():
    with refused("nowhere near"):
        check_boxes(pictures(LABELS), pictures(LABELS, CORNERS + 25))
    with refused("such as 1 for 0"):
        check_boxes(pictures(LABELS + 1), pictures(LABELS))
    with refused("such as 9 for 8"):  # As COCO's ids do, they agree up to the first gap.
        check_boxes(pictures(LABELS + (LABELS > 7)), pictures(LABELS))
    with refused("has class 5, and the model has 5"):
        check(joined(BOXES, SCORES), pictures([np.array([0, 5])] * 4), "detect")


def test_honest_boxes_are_never_refused():
    everywhere = pictures(np.full((30, 50), 20), CORNERS.repeat(25, 0))
    nothing = pictures(LABELS[:, :0], CORNERS[:0])
    weak = pictures(np.where(noise(30, 2) > 0, LABELS, 3))
    for found in (pictures(LABELS), weak, everywhere, nothing):
        for truth in (pictures(LABELS), nothing):
            check_boxes(found, truth)


def test_masks():
    output = np.concatenate([MASK_LOGITS, MASK_LOGITS[:, 1:2]], 1)
    masks = output.argmax(1)
    for honest in (masks, 0 * masks, 0 * masks + 1, 0 * masks + 255):
        check(output, honest, "segment")
        check(noise(*output.shape), honest, "segment")
    with refused("one above"):
        check(output, masks + 1, "segment")
    with refused("has class 4, and the model has 4"):
        check(output, 2 * masks, "segment")
    with refused("a class number for each pixel"):
        check(output, MASK_LOGITS, "segment")


def test_targets_of_another_shape():
    with refused(r"shape \[5\], and the model gives \[6\]"):
        check(noise(4, 6), noise(4, 5), "regress")
    with refused("in the shape of the output"):
        check(noise(4, 3, 16, 16), noise(4, 3, 8, 8), "image")


def test_identities_with_no_pairs():
    with refused("no pairs"):
        check(noise(4, 64), np.arange(4)[:, None], "embed")
