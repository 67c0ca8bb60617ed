"""What `--effort quick` leaves out, and what `high` adds."""

from dataclasses import replace

import numpy as np
import pytest
import squares
from models import error, noise, parsed, pictures, run, weights

import halfbyte
from halfbyte._support.progress import untracked
from halfbyte.data.calibration import Sampling, gather
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.format.reader import read
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes import auto
from halfbyte.recipes.stages import fitting, tuning
from halfbyte.simulate import distillation

SCENES = np.stack([np.asarray(x, "f4").transpose(2, 0, 1) / 255 for x, _ in squares.scenes(40)])


@pytest.fixture
def shifted(monkeypatch):
    """Have the fit leave biases that gradients can mend, and mend them in a few steps."""
    fit = auto.fit_layers

    def spoilt(plan, **others):
        plan = fit(plan, **others)
        records = {
            name: replace(x, bias=x.bias + (np.abs(x.codes[0]).sum() * 8).astype(x.bias.dtype))
            for name, x in plan.records.items()
        }
        return replace(plan, records=records)

    monkeypatch.setattr(auto, "fit_layers", spoilt)
    monkeypatch.setattr(distillation, "_RATE", 0.3)
    monkeypatch.setattr(tuning, "_UNSHRINKING", ())
    monkeypatch.setattr(tuning, "_ROUNDS", 2)


def test_quick_takes_fewer_samples_unless_they_are_named(residual, quantized):
    made = [
        halfbyte.quantize(residual, pictures(96), effort="quick", samples=n) for n in (None, 64)
    ]
    assert [x.notes["real_samples"] for x in made] == [48, 64]
    unseen = pictures(256, seed=1)
    assert error(made[0], residual, unseen) < 2 * error(quantized, residual, unseen)


@pytest.mark.parametrize(
    ("count", "sizes"), [(200, (64, 32, 64)), (64, (53, 4, 7)), (24, (22, 2, 0))]
)
def test_held_back_samples_are_neither_fitted_nor_checked_on(residual, count, sizes):
    wanted = Sampling(64, held_back=64)
    found = gather(Session(residual), pictures(count), None, Preprocessing(), wanted, 0, untracked)
    parts = found.fitted, found.held_out, found.held_back
    assert tuple(map(len, parts)) == sizes and len(set().union(*parts)) == sum(sizes)


def test_the_shrinking_that_pooling_would_keep_is_undone(monkeypatch):
    text = """g (float[N,8,12,12] x) => (float[N,8] y) {
        a = Conv(x, w0)  b = Relu(a)  c = Conv(b, w1)  d = Relu(c)  e = Conv(d, w2)  f = Relu(e)
        h = Conv(f, w3)  i = GlobalAveragePool(h)  y = Flatten(i) }"""
    model = parsed(text, **{f"w{k}": 1.4 * weights(8, 8, 1, 1, seed=k) for k in range(4)})
    data, unseen = (noise(96, 8, 12, 12, seed=k) + noise(96, 8, 1, 1, seed=k) for k in (0, 1))
    options = {"weights": 8, "activations": 2, "samples": 64, "task": "regress"}
    made = [halfbyte.quantize(model, data, **options)]
    # High effort finds the same by itself, where the coherence does not show it.
    monkeypatch.setattr(fitting, "_unshrinking", lambda plan, _: plan.unshrinking or 0)
    made += [halfbyte.quantize(model, data, effort=x, **options) for x in ("high", "normal")]
    normal, high, shrunk = (error(x, model, unseen) for x in made)
    assert normal < 0.9 * shrunk and high < 0.8 * shrunk


@pytest.mark.parametrize("scales", ["channel", "tensor", "fixed-point"])
def test_gradients_gain_and_keep_twins_and_the_kind_of_scales(shifted, scales):
    branch = "{0}a = Conv({0}, u)  {0}b = Relu({0}a)  {0}c = Conv({0}b, v)  {0}y = Conv({0}c, w)"
    text = f"""g (float[N,4,32] l, float[N,4,32] r) => (float[N,4,32] y) {{
        {branch.format("l")}  {branch.format("r")}  y = Sub(ly, ry) }}"""
    model = parsed(text, u=weights(16, 4, 1), v=weights(16, 16, 1), w=weights(4, 16, 1))
    left, right = noise(72, 4, 32), noise(72, 4, 32, seed=1)
    options = {"data": {"l": left, "r": right}, "scales": scales, "samples": 48}
    normal, high = (halfbyte.quantize(model, effort=x, **options) for x in ("normal", "high"))
    before, after = (
        np.square(run(x, right, left) - run(model, right, left)) for x in (normal, high)
    )
    assert after.mean() < 0.9 * before.mean() and not run(high, left, left).any()
    records = read(high.to_onnx())
    assert all(x.integer and x.scale.ndim == (scales == "channel") for x in records.layers.values())
    if scales == "fixed-point":
        parts = *records.layers.values(), *records.activations.values()
        assert {float(np.frexp(x.scale)[0]) for x in parts} == {0.5}


def test_steps_that_do_harm_are_not_kept(residual, monkeypatch):
    monkeypatch.setattr(tuning, "_UNSHRINKING", ())
    made = []
    for rate, rounds in ((5.0, 6), (0.0, 0)):
        monkeypatch.setattr(distillation, "_RATE", rate)
        monkeypatch.setattr(tuning, "_ROUNDS", rounds)
        made.append(halfbyte.quantize(residual, pictures(48), samples=32, effort="high"))
    assert made[0].content == made[1].content


def test_held_back_samples_are_fitted_too_if_tuning_gains_nothing(residual, monkeypatch):
    fit, fitted = auto.fit_layers, []
    counted = lambda plan, **x: fitted.append(len(x["calibration"].fitted)) or fit(plan, **x)  # noqa: E731
    monkeypatch.setattr(auto, "fit_layers", counted)
    monkeypatch.setattr(tuning, "_UNSHRINKING", ())
    monkeypatch.setattr(tuning, "_ROUNDS", 0)
    result = halfbyte.quantize(residual, pictures(80), samples=32, effort="high")
    assert fitted == [32, 48] and result.notes["real_samples"] == 48


@pytest.mark.parametrize("name", ["detector", "listing_detector", "segmenter", "enlarger"])
def test_high_serves_each_task(name, monkeypatch):
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    model = getattr(squares, name)()
    result = halfbyte.quantize(model, SCENES, samples=32, effort="high")
    assert result.distance.snr_db > 20


def test_high_needs_no_data_and_repeats(residual, monkeypatch):
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    options = {"samples": 16, "effort": "high", "mean": 0.5, "std": 0.5}
    first, second = (halfbyte.quantize(residual, **options) for _ in range(2))
    assert first.content == second.content and first.distance.snr_db > 10


@pytest.mark.parametrize(
    ("options", "words"),
    [({"effort": "most"}, "one of quick"), ({"effort": "high", "method": "aciq"}, "drop --method")],
)
def test_an_effort_that_cannot_be(residual, options, words):
    with pytest.raises(halfbyte.HalfbyteError, match=words):
        halfbyte.quantize(residual, pictures(4), **options)
