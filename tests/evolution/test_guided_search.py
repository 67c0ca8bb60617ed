"""Model fitness after layer fitness: gradients give directions, and the metric selects."""

import json

import numpy as np
import pytest
import squares
from models import error, noise, parsed, pictures, run, weights

import halfbyte
from halfbyte.data.targets import Target
from halfbyte.evolution import state
from halfbyte.evolution.candidates import Rescaling
from halfbyte.evolution.guide import Guide
from halfbyte.evolution.guided_search import replaces
from halfbyte.format.reader import read
from halfbyte.format.writer import write
from halfbyte.scoring.evaluator import Evaluator
from halfbyte.tasks import recognise
from halfbyte.tasks.task import Evidence

GUIDED = {"fitness": "model", "generations": 2, "population": 2, "threads": 1}
NEAREST = {"method": "nearest", "allow_collapse": True}


def kept(result):
    return [step["kept"] for step in result.findings["history"] if "kept" in step]


def chain(outputs=4, **constants):
    text = f"""g (float[N, 4, 32] x) => (float[N, {outputs}, T] y) {{ [first] a = Conv(x, k1, b1)
        b = Relu(a) [second] c = Conv(b, k2, b2) d = Relu(c) [last] y = Conv(d, k3) }}"""
    usual = {"k1": weights(16, 4, 3), "k2": weights(16, 16, 3), "k3": weights(outputs, 16, 1)}
    return parsed(text, **usual | {"b1": np.zeros(16), "b2": np.zeros(16)} | constants)


def test_it_gains_on_unseen_data_after_layer_fitness_and_keeps_codes_and_form():
    model, data, unseen = chain(), noise(160, 4, 32), noise(200, 4, 32, seed=1)
    coarse = halfbyte.quantize(model, data, activations=4, **NEAREST)
    fitted = halfbyte.evolve(coarse, model, data, threads=1)
    result = halfbyte.evolve(coarse, model, data, **GUIDED | {"generations": 4})
    assert error(result, model, unseen) < 0.8 * error(fitted, model, unseen)
    assert abs(len(result.content) - len(coarse.content)) < 16
    assert all(layer.integer_kernel for layer in halfbyte.inspect(result).layers)
    for name, layer in result.layers.items():
        np.testing.assert_array_equal(layer.codes, fitted.layers[name].codes)


@pytest.mark.parametrize("options", [{"scales": "tensor"}, {"scales": "fixed-point"}])
def test_the_kind_of_scales_stays(options):
    model, data = chain(), noise(48, 4, 32)
    start = halfbyte.quantize(model, data, activations=4, **NEAREST, **options)
    result = halfbyte.evolve(start, model, data, held_back=0, **GUIDED)
    records = read(result.to_onnx())
    scales = np.array([x.scale for x in (*records.layers.values(), *records.activations.values())])
    assert any(kept(result)) and scales.ndim == 1
    assert (np.frexp(scales)[0] == 0.5).all() == (options["scales"] == "fixed-point")


@pytest.mark.parametrize("options", [{"method": "aciq", "activations": 4}, {"activations": 32}])
def test_layers_that_run_in_float_move_too(options):
    model, data = chain(), noise(48, 4, 32)
    start = halfbyte.quantize(model, data, weights=3, **NEAREST | options)
    fitted = halfbyte.evolve(start, model, data, held_back=0, threads=1)
    result = halfbyte.evolve(start, model, data, held_back=0, **GUIDED)
    assert error(result, model, data) < error(fitted, model, data)
    assert abs(len(result.content) - len(start.content)) < 16


def test_a_metric_with_no_gradient_moves_the_outputs_away_from_float():
    model, data, unseen = chain(1), noise(96, 4, 32), noise(64, 4, 32, seed=1)
    threshold = np.median(run(model, data))
    level = threshold - 0.2 * run(model, data).std()

    def agreement(outputs, truth):
        return 100 * np.mean((outputs[0] > threshold) == (truth.reference[0] > level))

    start = halfbyte.quantize(model, data, weights=8)
    options = GUIDED | {"generations": 4, "population": 6}
    result = halfbyte.evolve(start, model, data, metric=agreement, **options)
    before, after = (halfbyte.evaluate(x, unseen, model, metric=agreement) for x in (start, result))
    assert 100 - after.metric < 0.5 * (100 - before.metric)


def test_what_only_the_selection_samples_reward_does_not_stay():
    model, data = chain(1), noise(96, 4, 32)
    start, held_back = halfbyte.quantize(model, data, weights=8), set()

    def two_faced(outputs, truth):
        held_back.update(() if held_back else truth.names)  # The first call is on those.
        shift = np.mean(outputs[0] - truth.reference[0])
        return -abs(shift) if truth.names[0] in held_back else shift

    result = halfbyte.evolve(start, model, data, metric=two_faced, **GUIDED | {"population": 6})
    steps = result.findings["history"][-2:]
    assert all(x["selection"] > 0.005 > -0.005 > x["held_back"] for x in steps)
    assert kept(result) == [False, False]


@pytest.mark.parametrize(("lost", "replaced"), [(2, True), (20, False)])
def test_a_closer_candidate_replaces_one_whose_lead_in_points_may_be_luck(lost, replaced):
    wanted = np.tile(np.float32([0.01, 0]), (200, 1))
    evaluator = Evaluator(recognise(Evidence([wanted], 200), "classify"))
    far, close = 50 * wanted, wanted.copy()
    close[:lost] *= -1
    truth = [Target(np.array(0), "labels")] * 200
    old, new = (evaluator.evaluate([([y], [wanted], 200, truth)]) for y in (far, close))
    assert new.score == old.score - lost / 2 and replaces(new, old) == replaced


def test_a_constant_channel_keeps_its_bias_on_a_finer_input_grid():
    k2, b2 = weights(16, 16, 3), np.zeros(16)
    k2[0], b2[0] = 0, 3
    model, data = chain(k2=k2, b2=b2), noise(48, 4, 32)
    start = halfbyte.quantize(model, 4 * data, activations=4, **NEAREST)
    result = halfbyte.evolve(start, model, data, held_back=0, **GUIDED | {"generations": 8})

    def input_scale(file):
        records = read(file.to_onnx())
        node = next(node for node in records.model.graph if node.name == "second")
        return records.activations[node.inputs[0].name].scale

    layer = result.layers["second"]
    assert input_scale(result) < 0.5 * input_scale(start)
    assert layer.bias[0] * layer.scale[0] * input_scale(result) == pytest.approx(3, rel=0.02)


def test_twins_stay_equal():
    def branch(x):
        return f"{x}a = Conv({x}, k1) {x}b = Relu({x}a) {x}y = Conv({x}b, k2)"

    text = f"""g (float[N, 4, 32] l, float[N, 4, 32] r) => (float[N, 4, 32] y)
               {{ {branch("l")} {branch("r")} y = Sub(ly, ry) }}"""
    model = parsed(text, k1=weights(16, 4, 1), k2=weights(4, 16, 1))
    data = {"l": noise(48, 4, 32), "r": noise(48, 4, 32, seed=1)}
    start = halfbyte.quantize(model, {name: 3 * x for name, x in data.items()}, activations=4)
    result = halfbyte.evolve(start, model, data, held_back=0, **GUIDED)
    assert any(kept(result)) and not run(result, data["l"], data["l"]).any()


def test_the_layers_before_a_selection_give_the_gradients(monkeypatch):
    model, descents = squares.listing_detector(), []
    data = np.stack([np.asarray(x, "f4").transpose(2, 0, 1) / 255 for x, _ in squares.scenes(24)])
    advance = Guide.advance
    monkeypatch.setattr(Guide, "advance", lambda *x: descents.append(advance(*x)) or descents[-1])
    start = halfbyte.quantize(model, data, **NEAREST)
    halfbyte.evolve(start, model, data, **GUIDED | {"generations": 1})
    assert descents[0].direction.any()


def test_a_rescaling_fits_the_network_that_a_worker_reads(quantized):
    old, x = read(quantized.to_onnx()), pictures(8)
    same = Rescaling.between(old, old)
    factors = np.random.default_rng(0).uniform(0.8, 1.2, len(same.arrays))
    moved = Rescaling([(a * k).astype(a.dtype) for a, k in zip(same.arrays, factors, strict=True)])
    here, there = (run(write(moved.applied(own)), x) for own in (old, read(write(old, False))))
    np.testing.assert_array_equal(here, there)
    assert write(same.applied(old)) == write(old) and (here != run(quantized, x)).any()


def test_a_checkpoint_of_mutated_codes_goes_on_with_the_guided_search(
    tmp_path, monkeypatch, caplog
):
    """Older checkpoints have survivors of mutated codes, and no arrays of a guided search."""
    monkeypatch.setattr(state, "_WORK_PER_SAVE", 0)
    model, data, path = chain(), noise(48, 4, 32), tmp_path / "checkpoint.npz"
    start = halfbyte.quantize(model, data, activations=4, **NEAREST)
    whole = halfbyte.evolve(start, model, data, checkpoint=path, **GUIDED)
    with np.load(path) as stored:
        key = json.loads(stored["facts"].tobytes())["key"]
        layers = [{a: stored[f"{a}{i}"] for a in ("codes", "scale", "bias")} for i in range(3)]
    names = ["first", "second", "last"]
    facts = {"step": 9, "status": "", "order": names, "ranks": [[0, 1]], "history": []}
    facts |= {"met": False, "key": key, "names": [*names, "last"], "changed": 3}
    arrays = {f"{a}{i}": x for i, own in enumerate([*layers, layers[2]]) for a, x in own.items()}
    np.savez(path, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
    resumed = halfbyte.evolve(start, model, data, checkpoint=path, **GUIDED)
    assert "Resuming after step 9" in caplog.text
    assert any(kept(resumed)) and resumed.content == whole.content
