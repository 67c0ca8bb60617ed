"""Sensitivity, kinds of scales, and the two budgets."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from models import Residual, closeness, error, exported, pictures, run, settled
from torch import nn

import halfbyte
from halfbyte import HalfbyteError
from halfbyte._support.spill import FeedBuffer, MemoryBudget
from halfbyte.format.reader import read
from halfbyte.format.writer import write
from halfbyte.recipes.observation import observe
from halfbyte.scoring.metrics import Tally, check_labels
from halfbyte.simulate.rerun import ENGINE, Rerunner, Trial

DATA, UNSEEN = pictures(96, 1), pictures(200, 2)


@pytest.mark.parametrize("stage_weights", [1, 200_000, 10**9])
@pytest.mark.parametrize("device", [None, ENGINE, torch.device("cpu")])
def test_rerunning_the_tail_equals_running_the_whole(mixed, device, stage_weights, monkeypatch):
    monkeypatch.setattr("halfbyte.simulate.rerun._STAGE_WEIGHTS", stage_weights)
    network, batches = read(mixed[1].to_onnx()), FeedBuffer(MemoryBudget(0))
    batches.extend({"input": part} for part in np.split(DATA[:10], [4, 8]))
    rerunner = Rerunner(network, batches, MemoryBudget(0), 2, device)
    for name in np.array(list(network.layers))[[2, 3, 7, 5, 0]]:
        changed = replace(network.layers[name], codes=network.layers[name].codes // 2)
        whole = write(replace(network, layers=network.layers | {name: changed}))
        (parts,) = rerunner.run(name, [Trial(changed)], lambda _, outputs: outputs[0])
        wanted = run(whole, DATA[:10])
        np.testing.assert_allclose(
            np.concatenate(parts), wanted, atol=0.1 * wanted.std() * bool(device)
        )
        rerunner.accept(name, changed)
        network.layers[name] = changed


def test_sensitivity_equals_rounding_one_layer_of_the_module():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(1152, 5)
    )
    labels = module(torch.from_numpy(DATA)).argmax(1).numpy()
    result = halfbyte.sensitivity(module, (DATA, labels), weights=3, activations=32)
    assert (result.ranked_by, result.float_score, result.samples) == ("top-1", 100, 96)
    assert [x.drop for x in result.layers] == sorted((x.drop for x in result.layers), reverse=True)
    for row in result.layers:
        rounded, tally = copy.deepcopy(module), Tally()
        weight = rounded[int(row.name.split("/")[1])].weight.detach().flatten(1)
        scale = torch.maximum(weight.amax(1, True) / 3, weight.amin(1, True) / -4)
        weight.copy_((weight / scale).round() * scale)
        got, wanted = ([m(torch.from_numpy(DATA)).numpy(force=True)] for m in (rounded, module))
        tally.add(96, got, wanted, labels)
        assert row.kl == pytest.approx(tally.scores().kl, rel=1e-2)
        assert row.drop == pytest.approx(100 - tally.scores().top1)


def test_sensitivity_by_distance_and_by_metric(residual):
    by_kl = halfbyte.sensitivity(residual, DATA, activations=4)
    assert by_kl.ranked_by == "KL" and by_kl.layers[0].kl == max(x.kl for x in by_kl.layers)
    by_metric = halfbyte.sensitivity(residual, DATA, metric=closeness)
    assert by_metric.layers[0].drop > by_metric.layers[0].uncertainty > 0
    maps = halfbyte.sensitivity(settled(Residual).stem, DATA)
    assert maps.ranked_by == "noise" and 10 < maps.layers[0].snr_db < 40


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

    shared = result()
    monkeypatch.setattr(
        "halfbyte.recipes.auto.observe",
        lambda job, *rest: observe(replace(job, observed=None), *rest),
    )
    assert shared.findings["left_wide"] and shared.content == result().content


def test_labels_in_another_numbering_are_caught():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 9, 200)
    guesses = np.where(rng.random(200) < 0.75, labels, rng.integers(0, 10, 200))
    for honest in (guesses, rng.integers(0, 10, 200), np.full(200, 3)):
        check_labels(honest, labels, 10)
    with pytest.raises(HalfbyteError, match="one above"):
        check_labels(guesses, labels + 1, 10)
    with pytest.raises(HalfbyteError, match="another order"):
        check_labels(guesses, labels * 3 % 10, 10)
