"""Accuracy of a trained network, measured on the written file in stock ONNX Runtime."""

import numpy as np
import pytest
import torch
from models import exported, noise, pictures, run
from torch import nn

import halfbyte

CLASSES = 16
METHODS = "auto", "nearest"


def labelled(count, seed):
    """Faint gratings, whose direction and pitch are the class, on smooth clutter and grain."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    angle, pitch = np.pi * (labels % 8) / 8, np.where(labels < 8, 1.0, 1.5)
    rows, columns = np.mgrid[:12, :12][..., None]
    phase = pitch * (rows * np.cos(angle) + columns * np.sin(angle)) + rng.uniform(0, 7, count)
    gratings = np.sin(phase).transpose(2, 0, 1)[:, None]
    grain = noise(count, 3, 12, 12, seed=seed)
    return (pictures(count, seed, side=12) + 0.6 * gratings + 0.7 * grain).astype("f4"), labels


def train(seed, steps=200, batch=64):
    def block(inputs, outputs, size, **options):
        conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
        return conv, nn.BatchNorm2d(outputs), nn.ReLU()

    torch.manual_seed(seed)
    module = nn.Sequential(
        *block(3, 12, 3),
        *block(12, 16, 3, stride=2),
        *block(16, 16, 3, stride=2),
        *block(16, 16, 1),
        *block(16, 16, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, CLASSES),
    )
    optimizer = torch.optim.Adam(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps)
    samples, labels = (torch.from_numpy(x).split(batch) for x in labelled(steps * batch, 0))
    for x, y in zip(samples, labels, strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()
        schedule.step()
    return exported(module, (3, 12, 12))


@pytest.fixture(scope="module")
def trained():
    return train(seed=0)


def divergence(reference, logits):
    p, q = (torch.from_numpy(x).double().log_softmax(1) for x in (reference, logits))
    return float((p.exp() * (p - q)).sum(1).mean())


# At 4 bits rounding may cost no top-1, by luck. There the lead shows in changed answers and in KL.
@pytest.mark.parametrize(
    ("bits", "most_drop", "most_kl", "least_lead"),
    [(4, 0.7, 0.0025, -0.5), (3, 1, 0.009, 1), (2, 2, 0.04, 15)],
)
def test_auto_keeps_the_accuracy_that_nearest_loses(trained, bits, most_drop, most_kl, least_lead):
    (calibration, _), (unseen, labels) = labelled(160, seed=1), labelled(4000, seed=2)
    options = {"weights": bits, "samples": 128, "allow_collapse": True}
    files = [halfbyte.quantize(trained, calibration, method=x, **options) for x in METHODS]
    exact, auto, nearest = (run(model, unseen) for model in (trained, *files))

    def top1(logits):
        return 100 * np.mean(logits.argmax(1) == labels)

    assert 80 < top1(exact) < 99  # It has learnt the task, and some answers are close calls.
    assert top1(auto) > top1(exact) - most_drop
    assert top1(auto) > top1(nearest) + least_lead
    changed = [np.mean(logits.argmax(1) != exact.argmax(1)) for logits in (auto, nearest)]
    assert changed[0] < 0.6 * changed[1]
    assert divergence(exact, auto) < min(most_kl, divergence(exact, nearest) / 4)
