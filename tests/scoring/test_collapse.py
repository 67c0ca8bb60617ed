"""No output escapes the closing check, and a sound model raises no alarm."""

from dataclasses import replace

import numpy as np
import pytest
from models import noise, parsed, stock_decibels, weights

import halfbyte
from halfbyte.graph import network, operators
from halfbyte.onnxkit.runtime import open_session
from halfbyte.recipes import nearest

DATA = noise(64, 3, 6, 6)
MAP = "[N,4,6,6]"


def model(outputs, body="", **constants):
    text = f"""g (float[N,3,6,6] x) => ({outputs})
        {{ c = Conv(x, k) a = Relu(c) [head] h = Conv(a, w) {body} }}"""
    return parsed(text, k=weights(8, 3, 1, 1), w=weights(4, 8, 1, 1), **constants)


def scores(classes, gain=1):
    body = "f = Flatten(a) [head] y = Gemm<transB=1>(f, w)"
    text = f"g (float[N,3,6,6] x) => (float[N,{classes}] y) {{ c = Conv(x, k) a = Relu(c) {body} }}"
    return parsed(text, k=weights(8, 3, 1, 1), w=gain * weights(classes, 288))


@pytest.fixture
def spoilt(monkeypatch):
    """Quantize finely, but with the layer `head` changed."""

    def quantize(original, change, data=DATA):
        def spoil(plan):
            return replace(plan, records={**plan.records, "head": change(plan.records["head"])})

        monkeypatch.setattr(nearest, "stages", lambda *needs: [*exact(*needs), spoil])
        return halfbyte.quantize(original, data, method="nearest", activations=32)

    exact = nearest.stages
    return quantize


def dead(layer):
    return replace(layer, codes=0 * layer.codes)


def shifted(layer):
    return replace(layer, bias=layer.bias + 20)


OUTPUTS = {
    "uint8": model(
        f"uint8{MAP} y",
        "m = Mul(h, gain) s = Add(m, half) t = Clip(s, low, high) y = Cast<to=2>(t)",
        gain=40.0,
        half=128.0,
        low=0.0,
        high=255.0,
    ),
    "bool": model(f"bool{MAP} y", "y = Greater(h, zero)", zero=0.0),
    "one flag": model(
        "bool[N] y", "m = ReduceMean<keepdims=0>(h, axes) y = Less(m, z)", axes=[1, 2, 3], z=0.0
    ),
    "one head of two": model(
        f"float{MAP} z, float{MAP} h", "z = Conv(a, v)", v=weights(4, 8, 1, 1, seed=1)
    ),
    "beside a selection": model(
        f"int64[N,1,6,6] z, float{MAP} h",
        "b = Conv(a, v) z = ArgMax<axis=1>(b)",
        v=weights(4, 8, 1, 1, seed=1),
    ),
    "minus infinity": model(
        f"float{MAP} y", "y = Where(keep, h, mask)", keep=np.arange(6) < 4, mask=-np.inf
    ),
    "a large mask": model(
        f"float{MAP} y", "y = Where(keep, h, mask)", keep=np.arange(6) < 4, mask=-1e9
    ),
    "noise": model(f"float{MAP} y", "r = RandomNormalLike<scale=0.5>(h) y = Add(h, r)"),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_each_kind_of_output_passes_when_sound_and_fails_when_dead(kind, spoilt):
    result = halfbyte.quantize(OUTPUTS[kind], DATA)
    assert result.distance.snr_db > 10 and halfbyte.evaluate(result, DATA, OUTPUTS[kind]).snr_db > 5
    with pytest.raises(halfbyte.CollapseError):
        spoilt(OUTPUTS[kind], lambda layer: replace(layer, scale=-layer.scale))


def test_the_error_names_the_dead_head(spoilt):
    with pytest.raises(halfbyte.CollapseError, match="collapsed at h "):
        spoilt(OUTPUTS["one head of two"], dead)


def test_a_head_that_finds_nothing_in_either_model_is_no_collapse(spoilt):
    silent = model(f"float{MAP} y", "s = Sub(h, nine) y = Sigmoid(s)", nine=9.0)
    assert spoilt(silent, dead).distance.snr_db < 3


def test_a_shift_of_all_outputs_is_excused_only_in_a_classifier(spoilt):
    for original, data in ((scores(10, 4), DATA), (scores(3), (DATA, np.arange(64) % 3))):
        distance = spoilt(original, shifted, data).distance
        assert distance.snr_db < 0 and distance.kl < 1e-2
    regressions = (scores(3, 4), DATA), (scores(40, 0.1), DATA)
    for original, data in (*regressions, (scores(10, 4), (DATA, noise(64, 10)))):
        with pytest.raises(halfbyte.CollapseError):
            spoilt(original, shifted, data)


def test_noise_inside_a_model_stays_random_and_keeps_its_strength():
    text = f"""g (float[N,3,6,6] x) => (float{MAP} y)
        {{ c = Conv(x, k) r = RandomNormalLike(c) a = Add(c, r) y = Conv(a, w) }}"""
    original = parsed(text, k=weights(8, 3, 1, 1), w=weights(4, 8, 1, 1))
    result = halfbyte.quantize(original, DATA)
    assert result.distance.snr_db > 25 and result == halfbyte.quantize(original, DATA)
    assert not any(x.name == "seed" for node in result.to_onnx().graph.node for x in node.attribute)
    spreads = []
    for content in (result.content, original.SerializeToString()):
        session, feeds = open_session(content, 1), {"x": DATA}
        spreads.append(np.std(session.run(None, feeds)[0] - session.run(None, feeds)[0]))
    assert spreads[0] == pytest.approx(spreads[1], rel=0.05)
    assert all(x.snr_db > 12 for x in halfbyte.sensitivity(original, DATA, samples=16).layers)


def test_rows_of_a_feed_are_compared_in_their_order():
    def frames(body):
        return model("float[?] y", f"s = CumSum(h, zero) {body}", zero=0, flat=[-1], one=1.0)

    feeds = [{"x": x} for x in noise(4, 5, 3, 6, 6)]
    first, second = frames("y = Reshape(s, flat)"), frames("n = Neg(s) y = Reshape(n, flat)")
    found = halfbyte.evaluate(first, feeds, second).snr_db
    assert found == pytest.approx(stock_decibels(first, second, feeds), abs=0.01) and found < 0


@pytest.mark.parametrize("verb", [halfbyte.quantize, halfbyte.sensitivity])
def test_a_graph_that_is_misread_is_refused(verb, monkeypatch):
    def misread(proto):
        tidied = tidy(proto)
        next(node for node in tidied.graph if node.op_type == "Relu").op_type = "Identity"
        return tidied

    original, tidy = model(f"float{MAP} h"), network.tidy
    with monkeypatch.context() as patch, pytest.raises(halfbyte.HalfbyteError, match="output h"):
        patch.setattr(network, "tidy", misread)
        verb(original, DATA)
    monkeypatch.setitem(operators._OPERATORS, "Relu", lambda node, x: 1.1 * x.relu())
    with pytest.raises(halfbyte.HalfbyteError, match="otherwise than ONNX Runtime"):
        verb(original, DATA)
