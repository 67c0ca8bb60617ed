"""What the check of the written file refuses, and the samples it uses."""

from dataclasses import replace

import pytest
import torch
from models import pictures
from quickly import quick
from torch import nn

import halfbyte
from halfbyte.format import writer


def test_checked_samples_take_no_part_in_the_fit(residual):
    first, second = (quick(residual, eval_data=pictures(5, seed)) for seed in (2, 3))
    assert first.to_onnx().graph == second.to_onnx().graph
    assert first.distance.samples == 5 and first.distance != second.distance


def test_a_collapsed_model_is_an_error():
    torch.manual_seed(0)
    deep = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1, bias=False) for _ in range(12)))
    options = {"weights": 2, "activations": 2, "method": "nearest"}
    with pytest.raises(halfbyte.CollapseError) as caught:
        quick(deep, **options)
    assert caught.value.model.notes["collapsed"]
    assert quick(deep, allow_collapse=True, **options) == caught.value.model


def test_a_file_that_differs_from_the_simulation_is_an_error(residual, monkeypatch):
    def faulty(records):
        layers = {name: replace(x, scale=x.scale * 1.03) for name, x in records.layers.items()}
        return writer.write(replace(records, layers=layers))

    monkeypatch.setattr("halfbyte.recipes.closing_check.write", faulty)
    with pytest.raises(halfbyte.HalfbyteError, match="differs from the simulated"):
        quick(residual, weights=8)
