"""Outputs as trained models give them, for pictures of 96 × 128 with known answers."""

import numpy as np
from models import noise

from halfbyte.data.targets import Target
from halfbyte.tasks import recognise
from halfbyte.tasks.task import Evidence

HEIGHT, WIDTH, STRIDES, SAMPLES = 96, 128, (8, 16, 32), 4
PICTURES = np.kron(noise(SAMPLES, 3, 6, 8) / 6 + 0.5, np.ones((16, 16), "f4")).clip(0, 1)
CELLS = np.array([(x, y, k) for k in STRIDES for y, x in np.ndindex(96 // k, 128 // k)], "f4")
OBJECTS, CLASSES = [19, 140, 229], [2, 0, 4]

OFFSETS = 0.5 + noise(SAMPLES, len(CELLS), 4) / 4
CENTRES = (OFFSETS[..., :2] + CELLS[:, :2]) * CELLS[:, 2:]
SIZES = np.exp(OFFSETS[..., 2:]) * CELLS[:, 2:]
CORNERS = np.concatenate([CENTRES - SIZES / 2, CENTRES + SIZES / 2], -1)
BOXES = np.concatenate([CENTRES, SIZES], -1)
OBJECTNESS = np.full((SAMPLES, len(CELLS), 1), 1e-4, "f4")
OBJECTNESS[:, OBJECTS, 0] = 0.95, 0.8, 0.6
GIVEN_OBJECT = 0.05 + noise(SAMPLES, len(CELLS), 5).clip(-2, 2) / 100
GIVEN_OBJECT[:, OBJECTS, CLASSES] = 0.9
SCORES = OBJECTNESS * GIVEN_OBJECT

REGION = np.zeros((SAMPLES, 1, HEIGHT, WIDTH), "f4")
REGION[..., 20:70, 30:90] = 1
MASK_LOGITS = np.concatenate([4 - 8 * REGION, 0 * REGION - 2, 8 * REGION - 4], 1)


def joined(*parts):
    return np.concatenate(parts, -1, dtype="f4")


def logit(p):
    return np.log(p / (1 - p))


def softmax(x, axis=1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def by_stride(table):
    """Return [samples, attributes, rows, columns] for each stride."""
    levels = ((table[:, CELLS[:, 2] == k].swapaxes(1, 2), k) for k in STRIDES)
    return [x.reshape(SAMPLES, -1, HEIGHT // k, WIDTH // k) for x, k in levels]


def targets(values):
    return [Target(value, "labels.npz") for value in values]


def tasks(*outputs, names=None, pictures=PICTURES, truth=None, sigmoid=False, selected=False):
    flags = ([flag] * len(outputs) for flag in (sigmoid, selected))
    truth = None if truth is None else targets(truth)
    return recognise(Evidence(outputs, len(outputs[0]), pictures, truth, *flags), names)
