"""Every verb's figures come from one evaluator, so they agree."""

import numpy as np
import pytest
from models import noise, parsed, stock_decibels, weights

import halfbyte
from halfbyte.data.targets import Target
from halfbyte.scoring.evaluator import Evaluator
from halfbyte.tasks import recognise
from halfbyte.tasks.task import Evidence


def test_all_verbs_report_the_worst_output():
    model = parsed(
        """g (float[N,3,6,6] x) => (float[N,4,6,6] y, float[N,4,6,6] z)
        { c = Conv(x, k) a = Relu(c) y = Conv(a, w) [rough] z = Conv(a, v) }""",
        k=weights(8, 3, 1, 1),
        w=weights(4, 8, 1, 1),
        v=weights(4, 8, 1, 1, seed=1),
    )
    data = noise(32, 3, 6, 6)
    result = halfbyte.quantize(model, data, method="nearest", keep={"rough": 4}, eval_data=data)
    figures = (
        result.distance.snr_db,
        halfbyte.evaluate(result, data, model).snr_db,
        halfbyte.evolve(result, model, data, held_back=0).findings["before"]["snr_db"],
    )
    good, worst = (stock_decibels(result, model, [{"x": data}], output) for output in (0, 1))
    assert good > worst + 6 and figures == pytest.approx([worst] * 3, abs=0.01)


def test_the_interval_covers_the_true_drop_nineteen_times_in_twenty():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        labels = rng.integers(0, 3, 200)
        wanted, wrong = np.eye(3)[labels], rng.random(200) < 0.2
        got = np.where(wrong[:, None], np.roll(wanted, 1, 1), wanted)
        truth = [Target(np.array(label), "") for label in labels]
        halves = slice(100), slice(100, None)
        batches = [([got[part]], [wanted[part]], 100, truth[part]) for part in halves]
        drop = Evaluator(recognise(Evidence([wanted], 200))).evaluate(batches).drop()
        assert (drop["measure"], drop["points"]) == ("top-1", pytest.approx(100 * wrong.mean()))
        covered += abs(drop["points"] - 20) <= drop["uncertainty"]
    assert 0.92 < covered / 400 < 0.98
