import os
import runpy
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from models import Residual, closeness, error, exported, pictures, run, settled
from onnxruntime import quantization as ort

import halfbyte
from halfbyte import HalfbyteError
from halfbyte.evolution import cluster, state
from halfbyte.format.reader import read
from halfbyte.format.writer import write
from halfbyte.methods.evolution import mutate
from halfbyte.scoring.evaluator import Evaluation

DATA, UNSEEN = pictures(80, 1), pictures(200, 2)
QUICK = {"samples": 64, "population": 2, "generations": 1}


@pytest.fixture(scope="module")
def rough(residual):
    return halfbyte.quantize(residual, DATA, method="nearest", weights=3, allow_collapse=True)


def stopping(after, failure):
    def track(items, description, total=None):
        for index, item in enumerate(items):
            if description == "Evolving" and index == after:
                raise failure
            yield item

    return track


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scales": "tensor"},
        {"scales": "fixed-point", "weights": 6},
        {"activations": 32},
        {"method": "aciq", "weights": 3},
    ],
)
def test_evolution_gains_on_unseen_data_and_keeps_the_form(residual, options):
    start = halfbyte.quantize(
        residual, DATA, allow_collapse=True, **{"method": "nearest", **options}
    )
    result = halfbyte.evolve(start, residual, DATA, samples=64)
    assert result.findings["gained"]
    assert error(result, residual, UNSEEN) < 0.8 * error(start, residual, UNSEEN)
    assert abs(len(result.content) - len(start.content)) < 16
    for name, layer in result.layers.items():
        old = start.layers[name]
        assert (layer.bits == old.bits).all() and layer.scale.shape == old.scale.shape
        assert layer.integer == old.integer
        assert options.get("scales") != "fixed-point" or np.frexp(layer.scale)[0] == 0.5


def test_channel_factors_and_mixed_widths_are_respected(mixed):
    model, sound = mixed
    assert any(layer.input_factors is not None for layer in sound.layers.values())
    records, rng = read(sound.to_onnx()), np.random.default_rng(0)
    for name, layer in records.layers.items():  # Lose a third of the codes, for evolve to find.
        kept = rng.random(layer.codes.shape) > 1 / 3
        middle = sum(layer.trellis.symbol_limits(layer.bits)) // 2 if layer.trellis else 0
        records.layers[name] = layer.with_stored(np.where(kept, layer.stored, middle))
    start, least = write(records), error(sound, model, UNSEEN)
    assert error(start, model, UNSEEN) > 10 * least
    result = halfbyte.evolve(start, model, DATA, samples=64, held_back=0)
    assert error(result, model, UNSEEN) < 1.5 * least
    for name, layer in result.layers.items():
        for field in ("bits", "input_factors", "output_factors"):
            np.testing.assert_array_equal(getattr(layer, field), getattr(sound.layers[name], field))


def test_layers_within_winograd_range_stay_there(residual):
    start = halfbyte.quantize(residual, DATA, samples=32, weights=5, activations=6)
    result = halfbyte.evolve(start, residual, DATA, samples=32, held_back=0)
    largest = [np.abs(x.codes).max() for name, x in result.layers.items() if "body" in name]
    assert result.content != start.content and largest == [127 // 9] * 2


@pytest.mark.parametrize(
    ("kind", "per_channel"), [("QInt4", True), ("QInt4", False), ("QUInt4", True)]
)
def test_onnx_runtimes_files_improve_and_get_integer_kernels(
    residual, model_file, kind, per_channel
):
    feeds = ({"input": sample[None]} for sample in DATA)

    class Reader(ort.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    theirs = onnx.version_converter.convert_version(residual, 21)
    theirs.ir_version = 10
    for node in theirs.graph.node:  # Layers are paired by their weights too.
        node.name = f"other{node.name}"
    file = model_file.with_name("theirs.onnx")
    ort.quantize_static(
        theirs, file, Reader(), per_channel=per_channel, weight_type=ort.QuantType[kind]
    )
    result = halfbyte.evolve(file, model_file, DATA, samples=64)
    assert error(result, residual, UNSEEN) < 0.5 * error(onnx.load(file), residual, UNSEEN)
    assert len(result.content) <= file.stat().st_size
    assert all(x.integer_kernel and x.weight_bits == 4 for x in halfbyte.inspect(result).layers)
    assert all(x.scale.ndim == per_channel for x in result.layers.values())


# A gain must pass 1.6 standard errors if asked for once, and 2.5 if for each of 8 layers.
@pytest.mark.parametrize(
    ("standard_errors", "held_back", "kept"),
    [(-4, 0, True), (-4, 0.2, False), (1, 0.2, False), (2.1, 0.2, False), (3, 0.2, True)],
)
def test_a_change_stays_only_if_held_back_samples_show_a_clear_gain(
    residual, quantized, standard_errors, held_back, kept
):
    far, luck = 10 * error(quantized, residual, UNSEEN), {}

    def reward_for_damage(outputs, truth):
        damaged = -closeness(outputs, truth) / 100 > far
        if len(truth.names) > 8:  # The selection samples.
            return float(damaged)
        # The 8 held-back samples gain ±1 about their mean, whose standard error is then 1/√7.
        signs = [luck.setdefault(name, (-1) ** len(luck)) for name in truth.names]
        return damaged * (standard_errors / np.sqrt(7) + np.mean(signs))

    options = {**QUICK, "samples": 32, "fitness": "model", "seeding": False, "mutation_rate": 1}
    result = halfbyte.evolve(
        quantized, residual, DATA[:40], metric=reward_for_damage, held_back=held_back, **options
    )
    assert any(step.get("kept") for step in result.findings["history"]) == kept
    assert result.findings["gained"] == (result.content != quantized.content) == kept


def test_a_layer_fit_that_the_held_back_samples_score_lower_is_not_kept(residual, rough):
    result = halfbyte.evolve(rough, residual, DATA, metric=lambda *x: -closeness(*x), **QUICK)
    assert not result.findings["gained"] and result.content == rough.content


def test_model_fitness_follows_a_metric_away_from_float(residual, quantized):
    def first_class(outputs, truth):
        assert len(truth.names) == len(outputs[0]) == len(truth.inputs[0])
        return (outputs[0] - truth.reference[0])[:, 0].mean()

    options = {"fitness": "model", "seeding": False, "samples": 64, "metric": first_class}
    result = halfbyte.evolve(quantized, residual, DATA, **options)
    assert run(result, UNSEEN)[:, 0].mean() > run(quantized, UNSEEN)[:, 0].mean() + 0.01


def test_the_papers_mutation():
    codes = np.zeros((100, 1000), np.int8)
    mutant = mutate(codes, np.array(-8), np.array(1), 0.02, (1, 2), np.random.default_rng(0))
    values, counts = np.unique(mutant, return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1] and not codes.any()
    np.testing.assert_allclose(counts, [500, 500, 98000, 1000], rtol=0.15)


@pytest.mark.parametrize(
    ("fitness", "seeding", "after"),
    [("layer", True, 3), ("model", True, 5), ("model", True, 10), ("model", False, 6)],
)
def test_a_killed_run_resumes_to_the_same_bytes(
    residual, rough, tmp_path, monkeypatch, caplog, fitness, seeding, after
):
    monkeypatch.setattr(state, "_WORK_PER_SAVE", 0)
    options = {**QUICK, "fitness": fitness, "seeding": seeding, "generations": 2, "held_back": 0}
    whole = halfbyte.evolve(rough, residual, DATA, **options)
    options["checkpoint"] = tmp_path / "checkpoint"
    with pytest.raises(SystemError):
        halfbyte.evolve(rough, residual, DATA, progress=stopping(after, SystemError), **options)
    resumed = halfbyte.evolve(rough, residual, DATA, **options)
    assert f"Resuming after step {after}" in caplog.text
    assert (
        resumed.content == whole.content
        and resumed.findings["history"] == whole.findings["history"]
    )


@pytest.mark.parametrize("change", ["data", "seed", "damage"])
def test_another_runs_checkpoint_is_not_used(residual, rough, tmp_path, caplog, change):
    path = tmp_path / "checkpoint"
    halfbyte.evolve(rough, residual, DATA, checkpoint=path, progress=stopping(4, KeyboardInterrupt))
    if change == "damage":
        path.write_bytes(path.read_bytes()[:2000])
    data, seed = DATA + 1e-3 * (change == "data"), int(change == "seed")
    result = halfbyte.evolve(rough, residual, data, seed=seed, checkpoint=path)
    assert "starting afresh" in caplog.text
    assert result.content == halfbyte.evolve(rough, residual, data, seed=seed).content


def test_interruption_and_time_give_the_best_so_far(residual, rough):
    result = halfbyte.evolve(rough, residual, DATA, progress=stopping(6, KeyboardInterrupt))
    assert (result.findings["stopped"], result.findings["steps"]) == ("interrupted", 6)
    assert error(result, residual, UNSEEN) < error(rough, residual, UNSEEN)
    findings = halfbyte.evolve(rough, residual, DATA, fitness="model", time=1e-3).findings
    assert (findings["stopped"], findings["steps"]) == ("time", 1)


def test_max_drop_ends_the_papers_loop(residual, rough, monkeypatch):
    drops, real = iter([0, 0, 5, *[0] * 9]), Evaluation.drop
    monkeypatch.setattr(Evaluation, "drop", lambda self: real(self) | {"points": next(drops)})
    result = halfbyte.evolve(rough, residual, DATA, held_back=0, max_drop=1)
    assert (result.findings["stopped"], result.findings["steps"]) == ("max-drop", 1)
    changed = [(x.codes != rough.layers[name].codes).any() for name, x in result.layers.items()]
    assert changed == [True] + [False] * 7


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Stop, here and in Ray's processes, any call to the outside, and fail if one was tried."""
    guard, log, home = Path(__file__).parents[1] / "offline", tmp_path / "log", tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(guard), prepend=os.pathsep)
    monkeypatch.setenv("OFFLINE_LOG", str(log))
    monkeypatch.setenv("HOME", str(home))
    runpy.run_path(str(guard / "sitecustomize.py"))
    yield
    notes = log.read_text()
    assert "stopped socket" not in notes and "default_worker.py" in notes
    # That process asks the metadata addresses, and a short run could end before it does.
    assert "dashboard.py" not in notes
    assert not (home / ".ray").exists()


@pytest.mark.usefixtures("offline")
def test_ray_stays_on_the_machine_whatever_the_environment_says(monkeypatch):
    import ray
    from ray._private.accelerators import tpu
    from ray._raylet import AuthenticationMode, AuthenticationTokenLoader, get_authentication_mode

    psutil = import_module("psutil")  # Ray brings its own.
    asked = []
    monkeypatch.setattr(tpu, "_get_tpu_metadata", lambda key: asked.append(key))
    monkeypatch.setattr(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "mine")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"TPU": 4}')
    before = dict(os.environ)

    with cluster.connected("local", 1):
        assert ray.get(ray.remote(ray.util.get_node_ip_address).remote()) == "127.0.0.1"
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [x for process in family for x in process.net_connections()]
        hosts = [x.laddr.ip.removeprefix("::ffff:") for x in sockets if x.status == "LISTEN"]
        assert len(hosts) >= 4 and set(hosts) == {"127.0.0.1"}

        # To another process this is a user's own cluster, which takes its token and no other.
        script = (
            "import sys; from halfbyte.evolution.cluster import connected\n"
            "with connected(sys.argv[1], None) as ray: print(ray.cluster_resources()['CPU'])"
        )
        line = [sys.executable, "-c", script, ray.get_runtime_context().gcs_address]
        assert subprocess.run(line, capture_output=True, timeout=90).stdout == b"1.0\n"
        stranger = os.environ | {"RAY_AUTH_TOKEN": "mine"}
        refusal = subprocess.run(line, env=stranger, capture_output=True, timeout=90).stderr
        assert b"HalfbyteError: cannot reach Ray" in refusal and b"token" in refusal

    assert not asked and dict(os.environ) == before
    assert get_authentication_mode() == AuthenticationMode.DISABLED
    assert AuthenticationTokenLoader.instance().get_raw_token(ignore_auth_mode=True) == "mine"


@pytest.mark.usefixtures("offline")
def test_ray_gives_the_same_bytes_and_survives_a_killed_worker(residual, rough, monkeypatch):
    options = {**QUICK, "fitness": "model", "seeding": False, "held_back": 0, "threads": 2}
    threaded = halfbyte.evolve(rough, residual, DATA, **options)
    assert (
        threaded.content
        == halfbyte.evolve(rough, residual, DATA, **options | {"threads": 1}).content
    )
    assert (
        threaded.content == halfbyte.evolve(rough, residual, DATA, ray="local", **options).content
    )

    guided = options | {"seeding": True}
    unshared = halfbyte.evolve(rough, residual, DATA, **guided).content

    marks, killed = cluster.RayScorer.results, []

    def deadly(self, changes):
        if self._accepted and not killed:
            killed.append(ray.get(self.workers[0][1].__ray_call__.remote(lambda _: os.getpid())))
            os.kill(killed[0], signal.SIGKILL)
        return marks(self, changes)

    monkeypatch.setattr(cluster.RayScorer, "results", deadly)
    with cluster.connected("local", 4) as ray:  # Two rows of two shards.
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        result = halfbyte.evolve(rough, residual, DATA, ray="auto", **options)
        assert halfbyte.evolve(rough, residual, DATA, ray="auto", **guided).content == unshared
    assert killed and result.content == threaded.content


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(residual, rough):
    result = halfbyte.evolve(rough, residual, DATA, fitness="model", device="cuda", **QUICK)
    assert error(result, residual, UNSEEN) < 0.5 * error(rough, residual, UNSEEN)


def test_bad_input_is_named(residual, rough):
    other = settled(Residual)
    for parameter in other.parameters():
        torch.nn.init.normal_(parameter.detach(), std=0.1)
    for arguments, options, cause in [
        ((rough, exported(other), DATA), {}, "resembles"),
        ((rough, exported(settled(Residual, width=32)), DATA), {}, "resembles"),
        ((residual, residual, DATA), {}, "no quantized layers"),
        ((rough, rough, DATA), {}, "already quantized"),
        ((halfbyte.export(rough), residual, DATA), {}, "int8 export"),
        ((rough, residual, DATA), {"max_drop": 0, "metric": closeness}, "nearest that can"),
        ((rough, residual, DATA[:5]), {}, "at least 20 samples"),
        ((rough, residual, DATA), {"ray": "local"}, "--fitness model"),
        ((rough, residual, DATA), {"mutation_rate": 2}, "--mutation-rate"),
        ((rough, residual, DATA), {"metric": "nowhere:f"}, "cannot load --metric"),
        ((rough, residual, DATA), {"metric": lambda outputs: 1}, "TypeError"),
        ((rough, residual, DATA), {"metric": lambda outputs, truth: np.nan}, "finite"),
    ]:
        with pytest.raises(HalfbyteError, match=cause):
            halfbyte.evolve(*arguments, **options)
