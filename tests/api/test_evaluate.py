"""The scores that `evaluate` returns."""

import math

import numpy as np
import pytest
import torch
from models import error, pictures, run

import halfbyte

UNSEEN = pictures(64, seed=1)


def test_evaluate_equals_the_definitions(residual, quantized):
    exact, rough = run(residual, UNSEEN), run(quantized, UNSEEN)
    labels = np.where(np.arange(64) < 48, exact.argmax(1), (exact.argmax(1) + 1) % 10)
    scores = halfbyte.evaluate(quantized, (UNSEEN, labels), residual)
    p, q = (torch.from_numpy(x).double().log_softmax(1) for x in (exact, rough))
    assert (scores.samples, scores.reference_top1) == (64, 75)
    assert scores.top1 == 100 * np.mean(rough.argmax(1) == labels)
    assert scores.agreement == 100 * np.mean(rough.argmax(1) == exact.argmax(1))
    assert scores.kl == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-3)
    assert scores.snr_db == pytest.approx(
        -10 * math.log10(error(quantized, residual, UNSEEN)), 1e-3
    )
