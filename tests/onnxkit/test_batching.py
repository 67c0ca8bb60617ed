"""A sample is what the model takes as one feed. Rows are samples only where a trial shows it."""

import numpy as np
import pytest
from models import noise, parsed, stock_decibels, weights

import halfbyte
from halfbyte.cli import main
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import read_samples
from halfbyte.onnxkit.batching import Rows
from halfbyte.onnxkit.runtime import Session

CONSTANTS = {
    "k": weights(8, 3, 1, 1),
    "last": weights(4, 8, 1, 1),
    "zero": 0,
    "axis": [0],
    "flat": [1, -1],
    "fours": [-1, 32, 4, 4],
    "limit": 1.0,
}


def model(middle, batch="N", end="y = Conv(b, last)", rank=4, **constants):
    text = f"""g (float[{batch},3,4,4] x) => (float[{",".join("?" * rank)}] y)
        {{ c = Conv(x, k) a = Relu(c) {middle} {end} }}"""
    return parsed(text, **CONSTANTS | constants)


FRAMES = "b = CumSum(a, zero)"
LISTED = "d = Conv(a, last) g = Greater(d, limit) e = Reshape(g, all) y = Compress(d, e)"
KINDS = {
    "plain": (model("b = Identity(a)"), Rows.BATCHED),
    "fixed": (model("b = Identity(a)", 4), Rows.BATCHED),
    "reshaped to one": (
        model("b = Reshape(a, flat)", end="y = MatMul(b, m)", rank=2, m=weights(5, 128).T),
        Rows.SEPARATE,
    ),
    "a list": (model("", end=LISTED, rank=1, all=[-1]), Rows.SEPARATE),
    "rows second": (model("", end="y = Transpose<perm=[1,0,2,3]>(a)"), Rows.SEPARATE),
    "rows end to end": (model("", end="y = Reshape(a, all)", rank=1, all=[-1]), Rows.SEPARATE),
    "pooled at the end": (model("", end="y = ReduceMax(a, axis)"), Rows.MIXED),
    "earlier frames": (model(FRAMES), Rows.MIXED),
    "later frames": (model("b = CumSum<reverse=1>(a, zero)"), Rows.MIXED),
    "scaled by the largest": (model("m = ReduceMax(a) b = Div(a, m)"), Rows.MIXED),
    "pooled frames": (model("b = ReduceMean(a, axis)"), Rows.MIXED),
    "two frames": (model("b = CumSum<reverse=1>(a, zero)", 2), Rows.GROUPED),
    "in fours": (model("b = Reshape(a, fours)", last=weights(4, 32, 1, 1)), Rows.GROUPED),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_trial_tells_what_rows_are(kind):
    assert Session(KINDS[kind][0], 1).rows({"x": noise(1, 3, 4, 4)}) is KINDS[kind][1]


def shapes(kind, data):
    session = Session(KINDS[kind][0], 1)
    feeds = (x.feeds(session.inputs, Preprocessing(0, 1)) for x in read_samples(data, session))
    return [len(session.completed(sample)["x"]) for sample in feeds]


def test_data_is_taken_apart_only_where_that_is_safe(caplog):
    rows, clips = noise(8, 3, 4, 4), noise(2, 4, 3, 4, 4)
    for kind in ("plain", "fixed", "reshaped to one", "a list"):
        assert shapes(kind, rows) == shapes(kind, list(clips)) == [1] * 8
    for kind in ("earlier frames", "in fours"):
        assert shapes(kind, clips) == shapes(kind, list(clips)) == [4, 4]
    assert shapes("two frames", rows[:7]) == [2] * 4
    assert shapes("in fours", rows) == [8] and not caplog.messages
    assert shapes("scaled by the largest", [(clips[0], np.arange(4))]) == [1] * 4
    assert shapes("scaled by the largest", rows) == [1] * 8 and "by itself" in caplog.text
    with pytest.raises(halfbyte.HalfbyteError, match=r"2 rows of input x .* affect each other"):
        shapes("two frames", list(rows))


def recurrent():
    return parsed(
        """g (float[N,3,4,4] x, float[2,N,8] h, float gain) => (float[N,4,4,4] y, float[2,N,8] g) {
        c = Conv(x, k) s = ReduceSum<keepdims=0>(h, axis) u = Unsqueeze(s, sides) b = Add(c, u)
        e = Mul(b, gain) a = Relu(e) y = Conv(a, last) g = Tanh(h) }""",
        sides=[2, 3],
        **CONSTANTS,
    )


def pillars():
    return parsed(
        """g (float[P,3] x, int64[P,1] cells) => (float[1,4,4,4] y) {
        m = MatMul(x, dense) r = Relu(m) s = ScatterND(empty, cells, r) t = Transpose(s)
        b = Reshape(t, map) y = Conv(b, last) }""",
        dense=weights(8, 3).T,
        empty=np.zeros((16, 8)),
        map=[1, 8, 4, 4],
        last=CONSTANTS["last"],
    )


def unbatched():
    text = "g (float[3,4,4] x) => (float[1,8,4,4] y) { u = Unsqueeze(x, axis) y = Conv(u, k) }"
    return parsed(text, **CONSTANTS)


def cloud(seed):
    cells = np.random.default_rng(seed).permutation(16)[: 6 + seed % 7, None]
    return {"x": noise(len(cells), 3, seed=seed), "cells": cells}


def state(seed):
    gain = np.array(1 + seed % 3, "f4")
    return {"x": noise(1, 3, 4, 4, seed=seed), "h": noise(2, 1, 8, seed=seed), "gain": gain}


FEEDS = {
    "frames": (model(FRAMES), lambda seed: {"x": noise(4 + seed % 3, 3, 4, 4, seed=seed)}),
    "fixed frames": (model(FRAMES, 6), lambda seed: {"x": noise(6, 3, 4, 4, seed=seed)}),
    "reshaped": (KINDS["reshaped to one"][0], lambda seed: {"x": noise(1, 3, 4, 4, seed=seed)}),
    "pillars": (pillars(), cloud),
    "state": (recurrent(), state),
    "no batch axis": (unbatched(), lambda seed: {"x": noise(3, 4, 4, seed=seed)}),
}


@pytest.mark.parametrize("kind", FEEDS)
def test_every_verb_takes_whole_feeds_and_reports_their_figure(kind):
    original, feeds = FEEDS[kind][0], [*map(FEEDS[kind][1], range(56))]
    data, unseen = feeds[:40], feeds[40:]
    result = halfbyte.quantize(original, data, eval_data=unseen)
    found = stock_decibels(result, original, unseen)
    scores = halfbyte.evaluate(result, unseen, original, metric=lambda y, truth: len(truth.names))
    assert found > 25 and (result.distance.samples, scores.metric) == (16, 16)
    assert [result.distance.snr_db, scores.snr_db] == pytest.approx([found] * 2, abs=0.01)
    assert halfbyte.sensitivity(original, data, samples=8).samples == 8
    start = halfbyte.quantize(original, data, method="nearest", keep={"*": 4})
    evolved = halfbyte.evolve(start, original, data, fitness="model", samples=32, generations=1)
    assert stock_decibels(evolved, original, unseen) > stock_decibels(start, original, unseen)


def test_run_takes_a_file_of_whole_feeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feeds = [*map(state, range(24))]
    np.savez("x.npz", **{name: [x[name] for x in feeds] for name in feeds[0]})
    (result := halfbyte.quantize(recurrent(), "x.npz")).save("q.onnx")
    with pytest.raises(SystemExit):
        main(["run", "q.onnx", "x.npz", "-o", "y.npz"])
    wanted = [Session(result.to_onnx(), 1).run(x)[0][0] for x in feeds]
    np.testing.assert_allclose(np.load("y.npz")["y"], wanted, atol=0.02 * np.ptp(wanted))


def test_of_a_dict_the_entry_that_fits_is_the_sample():
    x = noise(3, 3, 4, 4)
    batch = {"mask": x[:, 0] * 0, "id": [1, 2, 3], "boxes": noise(3, 5, 4), "image": x}
    session = Session(KINDS["plain"][0], 1)
    np.testing.assert_array_equal([s.values[0] for s in read_samples([batch], session)], x)
    with pytest.raises(halfbyte.HalfbyteError, match="with the keys x"):
        next(read_samples([{"noisy": x, "clean": x}], session))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.zeros((8, 3, 4, 4), "f4"), "all 8 samples are the same"),
        (noise(1, 3, 4, 4).repeat(5, 0), "all 5 samples are the same"),
        (np.full((1, 4, 4, 3), (9, 99, 199), "u1"), "blank"),
    ],
)
def test_samples_that_never_vary_are_refused(data, cause):
    with pytest.raises(halfbyte.HalfbyteError, match=cause):
        halfbyte.quantize(KINDS["plain"][0], data, mean=0, std=1)
