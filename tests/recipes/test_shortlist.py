"""The shortcut for deep networks, against measuring every layer."""

import json

import numpy as np
import onnx
import pytest
import torch
from models import closeness, exported, pictures
from torch import nn

import halfbyte
from halfbyte.cli import main
from halfbyte.recipes import shortlist

DATA = pictures(48, side=8)
LAYERS = 24


class Step(nn.Module):
    def __init__(self, strength):
        super().__init__()
        self.conv, self.strength = nn.Conv2d(8, 8, 3, padding=1), strength

    def forward(self, x):
        return x + self.strength * self.conv(x.relu())


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    steps = (Step(0.8 ** float(rank)) for rank in torch.randperm(LAYERS - 1))
    return exported(nn.Sequential(nn.Conv2d(3, 8, 3), *steps), (3, 8, 8))


@pytest.fixture
def slow(monkeypatch):
    """Take any model to be slow to measure, and let fewer layers contend."""
    monkeypatch.setattr(shortlist, "_QUICK_PRODUCTS", 0)
    monkeypatch.setattr(shortlist, "_ROUNDS", ((8, 1 / 4), (6, 1 / 2), (4, 1)))


def test_the_worst_are_measured_as_ever_and_the_rest_estimated(deep, slow):
    options = {"activations": 4, "weights": 3}
    exact = halfbyte.sensitivity(deep, DATA, exact=True, **options)
    found = halfbyte.sensitivity(deep, DATA, **options)
    assert len(exact.layers) == LAYERS and not exact.estimated and 5 <= len(found.layers) <= 8
    for ours, theirs in zip(found.layers[:5], exact.layers, strict=False):
        assert ours.name == theirs.name and ours.drop == pytest.approx(theirs.drop, rel=1e-3)
    shares = {x.name: x.drop / exact.layers[0].drop for x in exact.layers}
    assert sorted(x.name for x in (*found.layers, *found.estimated)) == sorted(shares)
    assert all(0.4 < x.share / shares[x.name] < 2.5 for x in found.estimated)
    assert (np.diff([x.share for x in found.estimated]) <= 0).all()


def test_layers_that_no_gradient_reaches_are_run(deep, slow, monkeypatch):
    monkeypatch.setattr(shortlist, "estimated_losses", lambda *_: {})
    found = halfbyte.sensitivity(deep, DATA[:1], activations=32)
    exact = halfbyte.sensitivity(deep, DATA[:1], activations=32, exact=True)
    assert [x.name for x in (*found.layers, *found.estimated)] == [x.name for x in exact.layers]


def test_a_quick_model_is_measured_whole(deep):
    assert len(halfbyte.sensitivity(deep, DATA[:2], activations=32).layers) == LAYERS


def test_a_users_metric_is_never_estimated(deep, slow):
    found = halfbyte.sensitivity(deep, DATA[:2], activations=32, metric=closeness)
    assert len(found.layers) == LAYERS


def test_the_command_and_the_page_say_what_is_estimated(deep, slow, tmp_path, monkeypatch, capsys):
    def printed(options):
        with pytest.raises(SystemExit) as stop:
            main(f"sensitivity deep.onnx --data x.npy --activations 32 {options}".split())
        assert not stop.value.code
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    onnx.save(deep, "deep.onnx")
    np.save("x.npy", DATA[:4])
    text = printed("--report page.html")
    rest = LAYERS - text.count("±")
    assert rest > 0 and f"These {rest} are estimates" in text
    assert f"The {rest} estimated layers" in (tmp_path / "page.html").read_text()
    assert json.loads(printed("--exact --json"))["estimated"] == []
