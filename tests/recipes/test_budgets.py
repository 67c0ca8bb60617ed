"""Kinds of scales, and the two budgets."""

import re

import numpy as np
import pytest
from models import Residual, closeness, error, exported, pictures, run, settled
from torch import nn

import halfbyte
from halfbyte import HalfbyteError
from halfbyte.format.reader import read
from halfbyte.recipes.observation import Observer

DATA, UNSEEN = pictures(96, 1), pictures(200, 2)


@pytest.mark.parametrize("method", ["auto", "nearest"])
@pytest.mark.parametrize("scales", ["tensor", "fixed-point"])
def test_one_scale_a_layer(method, scales):
    model = exported(settled(Residual, nn.ReLU6))
    result = halfbyte.quantize(model, 3 * DATA, samples=64, weights=6, method=method, scales=scales)
    records = read(result.to_onnx())
    assert all(x.scale.ndim == 0 and x.scale > 0 for x in records.layers.values())
    assert all(layer.integer_kernel for layer in halfbyte.inspect(result).layers)
    assert error(result, model, 3 * UNSEEN) < (0.002 if method == "auto" else 0.4)
    np.testing.assert_array_equal(run(halfbyte.export(result), UNSEEN * 9), run(result, UNSEEN * 9))
    if scales == "fixed-point":
        everything = [*records.layers.values(), *records.activations.values()]
        assert all(np.frexp(x.scale)[0] == 0.5 for x in everything)


def test_max_size_fits_and_names_the_nearest(mixed):
    model = mixed[0]
    uniform = halfbyte.quantize(model, DATA, samples=64, weights=3, allocation=False)
    result = halfbyte.quantize(model, DATA, samples=64, max_size=len(uniform.content) / 1e6)
    assert 0.98 * len(uniform.content) < len(result.content) <= len(uniform.content)
    assert error(result, model, UNSEEN) < error(uniform, model, UNSEEN)
    with pytest.raises(HalfbyteError, match="nearest that can") as refusal:
        halfbyte.quantize(model, DATA, samples=64, max_size=0.01)
    nearest = float(str(refusal.value).split()[-1])
    smallest = halfbyte.quantize(model, DATA, samples=64, max_size=nearest, allow_collapse=True)
    assert 0.97e6 * nearest < len(smallest.content) <= 1e6 * nearest


def test_max_drop_leaves_the_most_sensitive_layers_wide(residual):
    options = {"samples": 48, "weights": 2, "metric": closeness, "method": "nearest"}
    loose = halfbyte.quantize(residual, DATA, max_drop=1e3, allow_collapse=True, **options).findings
    assert not loose["left_wide"] and loose["drop"]["samples"] == 48
    result = halfbyte.quantize(residual, DATA, max_drop=loose["drop"]["points"] / 4, **options)
    wide = result.findings["left_wide"]
    assert 0 < len(wide) < 6 and all(result.layers[name].bits.min() == 8 for name in wide)
    assert 0 < result.findings["drop"]["points"] <= loose["drop"]["points"] / 4
    with pytest.raises(HalfbyteError, match="nearest that can") as refusal:
        halfbyte.quantize(residual, DATA, max_drop=0, **options)
    nearest = float(re.search(r"can is (\S+)", str(refusal.value))[1])
    halfbyte.quantize(residual, DATA, max_drop=nearest, **options)


def test_max_drop_shares_the_float_pass_without_changing_a_try(residual, monkeypatch):
    def result():
        options = {"weights": 2, "samples": 48, "metric": closeness, "eval_data": UNSEEN}
        return halfbyte.quantize(residual, DATA, max_drop=1, **options)

    passes, run_float = [], Observer._run
    monkeypatch.setattr(Observer, "_run", lambda *a: passes.append(1) or run_float(*a))
    shared = result()
    assert len(passes) == 1
    monkeypatch.setattr(Observer, "observe", run_float)
    assert shared.findings["left_wide"] and shared.content == result().content
