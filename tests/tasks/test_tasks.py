import numpy as np
import pytest
import torch
from models import noise

from halfbyte import HalfbyteError, tasks
from halfbyte.tasks.class_scores import ClassScores, check_numbering
from halfbyte.tasks.signal import Signal


@pytest.mark.parametrize(
    ("outputs", "task"),
    [
        ([noise(4, 5)], ClassScores(5, False)),
        ([np.full((4, 5, 1, 1), 0.2)], ClassScores(5, True)),
        ([noise(4, 1)], None),
        ([noise(4, 5, 2)], None),
        ([noise(3, 5)], None),
        ([noise(4, 5)] * 2, None),
        ([np.ones((4, 5), int)], None),
    ],
)
def test_outputs_are_recognised(outputs, task):
    found = tasks.recognise(outputs, 4)
    assert found == task if task else isinstance(found, Signal)


def test_each_probe_has_the_curvature_of_its_loss():
    white = torch.from_numpy(noise(20_000, 4))
    logits = torch.zeros(20_000, 4, requires_grad=True)
    ClassScores(4).probe(logits, white).backward()
    torch.testing.assert_close(logits.grad.T.cov(), torch.eye(4) / 4 - 1 / 16, atol=0.01, rtol=0)
    signal = torch.from_numpy(3 * noise(20_000, 4, seed=1)).requires_grad_()
    Signal().probe(signal, white).backward()
    torch.testing.assert_close(signal.grad.T.cov() * 4 * 9, torch.eye(4), atol=0.04, rtol=0)


def test_labels_in_another_numbering_are_caught():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 9, 200)
    guesses = np.where(rng.random(200) < 0.75, labels, rng.integers(0, 10, 200))
    for honest in (guesses, rng.integers(0, 10, 200), np.full(200, 3)):
        check_numbering(honest, labels, 10)
    with pytest.raises(HalfbyteError, match="one above"):
        check_numbering(guesses, labels + 1, 10)
    with pytest.raises(HalfbyteError, match="another order"):
        check_numbering(guesses, labels * 3 % 10, 10)
