"""What `auto` does for a task: where it fits, what it widens, and what it leaves unclipped."""

import numpy as np
import pytest
import squares
import torch
from models import closeness, error, noise, parsed, run, weights

import halfbyte
from halfbyte.graph.latency import Latency
from halfbyte.graph.network import Network
from halfbyte.recipes import auto, budget


def spiky_chain(gate="r{k} = Relu(c{k})"):
    """Eleven layers, the second of which adds an offset that the third takes away."""
    body = "r0 = Conv(x, first) c1 = Conv(r0, w1, up) r1 = Sum(c1) c2 = Conv(r1, w2, down)"
    constants = {"first": weights(16, 3, 3, 3), "up": np.full(16, 40.0)}
    for k in range(1, 11):
        body += f" c{k} = Conv(r{k - 1}, w{k}) " * (k > 2) + f" {gate.format(k=k)}" * (k > 1)
        shape = (16, 16, 1, 1) if k < 3 else (48, 16 if k == 3 else 48, 3, 3)
        constants[f"w{k}"] = 1.4 * weights(*shape, seed=k)
    constants["down"] = -40 * constants["w2"].sum((1, 2, 3))
    text = f"g (float[N,3,24,24] x) => (float[N,48,6,6] y) {{ {body} y = Identity(r10) }}"
    return parsed(text, **constants)


DATA, UNSEEN = noise(40, 3, 24, 24), noise(16, 3, 24, 24, seed=1)


def test_the_activation_that_costs_most_stays_float():
    model, options = spiky_chain(), {"weights": 8, "samples": 32}
    wide = halfbyte.quantize(model, DATA, **options)
    narrow = halfbyte.quantize(model, DATA, widening=False, **options)
    assert wide.findings["wide"][0] in ("c1", "r1") and not narrow.findings["wide"]
    assert wide.findings["left_float"].keys() - narrow.findings["left_float"] == {"w1", "w2"}
    assert error(wide, model, UNSEEN) < error(narrow, model, UNSEEN) / 2
    assert len(wide.content) <= len(narrow.content)


def test_a_change_in_latency_is_the_same_taken_locally_or_whole():
    gate = "s{k} = Sigmoid(c{k}) m{k} = Mul(c{k}, s{k}) r{k} = MaxPool<kernel_shape=[1,1]>(m{k})"
    network = Network(spiky_chain(gate), {"x": DATA[:1]}, torch.device("cpu"))
    latency, rng, names = Latency(network), np.random.default_rng(0), list(network.shapes)
    for _ in range(100):
        coded = {name for name in names if rng.random() < 0.8}
        taken = set(rng.choice(names, 3))
        local, whole = (
            latency.of(coded - taken, around) - latency.of(coded, around)
            for around in (taken, None)
        )
        assert local == pytest.approx(whole, abs=1e-3)
    assert latency.of(set(names)) < latency.of(set())


def test_a_last_sigmoid_keeps_its_small_probabilities():
    text = """g (float[N,3,8,8] x) => (float[N,2,8,8] y) {
        a = Conv(x, u)  b = Relu(a)  c = Conv(b, v, bias)  y = Sigmoid(c) }"""
    model = parsed(text, u=weights(8, 3, 1, 1), v=1.5 * weights(2, 8, 1, 1), bias=np.full(2, -9.0))
    data = noise(40, 3, 8, 8)
    got, wanted = (np.log(run(x, data) + 1e-6) for x in (halfbyte.quantize(model, data), model))
    assert wanted.min() < -12 and np.abs(got - wanted).max() < 0.3


def test_a_detector_is_fitted_on_its_objects(monkeypatch):
    seen, fit = [], auto.fit_layers
    monkeypatch.setattr(auto, "fit_layers", lambda x, **k: seen.append(x.observed) or fit(x, **k))
    halfbyte.quantize(squares.detector(), [x for x, _ in squares.scenes(24)], **squares.PIXELS)
    objectness = np.concatenate(list(list(seen[0].targets.values())[-1].rows))[:, 4]
    assert (objectness > -5).mean() > 0.3  # One cell in 64 has an object.


def test_reading_a_shape_does_not_stop_channel_factors():
    text = """g (float[N,3,8,8] x) => (float[N,8,8,8] y) { a = Conv(x, u)  b = Relu(a)
        c = Conv(b, v)  s = Shape(b)  y = Reshape(c, s) }"""
    gains = np.geomspace(1, 100, 8).reshape(-1, 1, 1)
    model = parsed(text, u=weights(8, 3, 1, 1) * gains[:, None], v=weights(8, 8, 1, 1) / gains)
    first = next(iter(halfbyte.quantize(model, noise(40, 3, 8, 8)).layers.values()))
    assert first.output_factors is not None


def test_max_drop_widens_activations_where_weights_are_not_enough():
    model, options = spiky_chain(), {"weights": 8, "samples": 16, "metric": closeness}
    usual = halfbyte.quantize(model, DATA, max_drop=100, **options).findings
    most = 0.8 * usual["drop"]["points"]
    found = halfbyte.quantize(model, DATA, max_drop=most, **options).findings
    assert found["drop"]["points"] <= most and len(found["wide"]) > len(usual["wide"])
    with pytest.raises(halfbyte.HalfbyteError, match="cannot be met"):
        halfbyte.quantize(model, DATA, max_drop=most, widening=False, **options)


@pytest.mark.parametrize("tries", [1, 2])
def test_max_drop_keeps_its_best_when_it_is_stopped(residual, monkeypatch, tries):
    options = {"weights": 2, "metric": closeness, "method": "nearest", "max_drop": 1}
    data, made, write = noise(32, 3, 16, 16), [], budget.write

    def interrupting(*arguments, **keywords):
        if len(made) == tries:
            raise KeyboardInterrupt
        return made.append(1) or write(*arguments, **keywords)

    monkeypatch.setattr(budget, "write", interrupting)
    if tries == 1:  # Nothing has met the budget yet.
        with pytest.raises(KeyboardInterrupt):
            halfbyte.quantize(residual, data, **options)
    else:
        found = halfbyte.quantize(residual, data, **options).findings
        assert found["stopped"] == "interrupted" and found["drop"]["points"] <= 1
