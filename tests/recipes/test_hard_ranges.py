"""Models and samples on which one plain 8-bit grid for each value would give a wrong file."""

import numpy as np
import pytest
import torch
from models import error, parsed, run

import halfbyte
from halfbyte._support.errors import HalfbyteError
from halfbyte._support.progress import untracked
from halfbyte.data.calibration import Sampling, gather
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.evolution.layer_fitness import LayerEvolution
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.float_model import FloatModel

# From f [N, 16, T] to y.
TAIL = "a = Relu(f) [second] b = Conv(a, k2) c = Relu(b) [last] y = Conv(c, k3)"
UNITS = np.array([0.1, 5, 1e-3, 1e4])[:, None]
OFFSETS = np.array([0, 1013, 0, 5e4])[:, None]


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weight(*shape, seed=0):
    return noise(*shape, seed=seed) * np.float32(np.sqrt(2 / np.prod(shape[1:])))


def with_tail(body, inputs="float[N, 4, 32] x", **constants):
    text = f"g ({inputs}) => (float[N, 4, T] y) {{ {body} {TAIL} }}"
    return parsed(text, k2=weight(16, 16, 3), k3=weight(4, 16, 1), **constants)


def quantize(model, data, **options):
    return halfbyte.quantize(model, data, threads=1, **options)


def decibels(result, model, *inputs):
    wanted = run(model, *inputs)
    return 10 * np.log10(wanted.var() / np.mean((run(result, *inputs) - wanted) ** 2))


def integer_layers(result):
    return {layer.name for layer in halfbyte.inspect(result).layers if layer.integer_kernel}


def spectrogram(compression):
    angles = np.outer(np.arange(1, 33), np.arange(64)) * np.pi / 32
    real, imaginary = ((wave(angles) * np.hanning(64))[:, None] for wave in (np.cos, np.sin))
    bands = np.maximum(0, 1 - np.abs(np.arange(32) - np.linspace(1, 30, 16)[:, None]) / 2)
    body = f"""[real] r = Conv<strides=[32]>(x, kr) [imaginary] i = Conv<strides=[32]>(x, ki)
               rr = Mul(r, r) ii = Mul(i, i) p = Add(rr, ii) [mel] m = Conv(p, bands)
               e = Add(m, tiny) {compression} [first] f = Conv(z, k1)"""
    constants = {"kr": real, "ki": imaginary, "bands": bands[..., None], "tiny": 1e-6, "root": 0.2}
    return with_tail(body, "float[N, 1, 1024] x", k1=weight(16, 16, 3), **constants)


def clips(count, seed):
    rng = np.random.default_rng(seed)
    tones = np.sin(rng.uniform(0.1, 3, (count, 1, 1)) * np.arange(1024))
    tones += noise(count, 1, 1024, seed=seed) / 100
    return (tones * 10 ** rng.uniform(-2, 0, (count, 1, 1))).astype(np.float32)


@pytest.mark.parametrize(
    "compression",
    ["z = Log(e)", "z = Pow(e, root)", "s = GlobalAveragePool(e) z = Div(m, s)"],
)
def test_a_spectrogram_keeps_the_precision_that_its_compression_needs(compression):
    model = spectrogram(compression)
    result = quantize(model, clips(48, 0))
    assert decibels(result, model, clips(16, 1)) > 19
    assert integer_layers(result) == {"first", "second", "last"}
    reasons = result.findings["left_float"]
    assert set(reasons) == {"real", "imaginary", "mel"}
    assert all("logarithm" in reason for reason in reasons.values())


def test_silence_has_a_logarithm_though_no_sample_was_quiet():
    result = quantize(spectrogram("z = Log(e)"), noise(48, 1, 1024))
    assert result.layers["mel"].bias.min() == np.float32(1e-6)
    assert "mel" not in integer_layers(result)


def test_evolve_leaves_a_filter_bank_its_zeros():
    model = spectrogram("z = Log(e)")
    start = quantize(model, clips(48, 0))
    evolved = next(
        x for x in evolution_of(start, model, clips(32, 2)).sweep(0, {}, 1) if x[0] == "mel"
    )
    assert np.array_equal(evolved.record.weight(), start.layers["mel"].weight())
    assert np.array_equal(evolved.record.bias, start.layers["mel"].bias)


def test_a_normalisation_of_ordinary_values_keeps_integer_kernels():
    body = "[first] h = Conv(x, k1) f = InstanceNormalization(h, gain, shift)"
    model = with_tail(body, k1=weight(16, 4, 3), gain=np.ones(16), shift=np.zeros(16))
    assert integer_layers(quantize(model, noise(48, 4, 32))) == {"first", "second", "last"}


def sensors(body, taps=1, offsets=OFFSETS, **constants):
    """Return a model whose weights k1 and bias b1 undo the sensors' units, and readings."""
    k1 = weight(16, 4, taps) / UNITS
    terms = {"k1": k1, "b1": -(k1 * offsets).sum((1, 2)), "rows": k1[..., 0].T, **constants}
    return with_tail(body, **terms), (noise(96, 4, 32) * UNITS + offsets).astype(np.float32)


SENSORS = {
    "plain": (sensors("[first] f = Conv(x, k1, b1)", 3), {"first"}),
    "padded": (sensors("[first] f = Conv<pads=[1,1]>(x, k1)", 3, 0 * OFFSETS), {"first"}),
    "padded with offsets": (sensors("[first] f = Conv<pads=[1,1]>(x, k1, b1)", 3), set()),
    "channels last": (
        sensors("""t = Transpose<perm=[0,2,1]>(x) [first] m = MatMul(t, rows) s = Add(m, b1)
                   f = Transpose<perm=[0,2,1]>(s)"""),
        {"first"},
    ),
    "two readers": (
        sensors("""[first] p = Conv(x, k1, b1) q = Relu(p)
                   [other] r = Conv(x, k1, b0) f = Sub(q, r)""",
                b0=1 - (weight(16, 4, 1) / UNITS * OFFSETS).sum((1, 2))),
        {"first", "other"},
    ),
    "after a filter": (
        sensors("[filter] s = Conv<group=4>(x, k0) [first] f = Conv(s, k1, b1)",
                k0=np.full((4, 1, 2), 0.5)),
        {"first"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", SENSORS)
def test_channels_in_different_units_keep_their_precision(kind):
    (model, readings), integer = SENSORS[kind]
    result = quantize(model, readings[32:])
    assert decibels(result, model, readings[:32]) > 19
    assert integer_layers(result) == integer | {"second", "last"}
    assert all("mixes ranges" in reason for reason in result.findings["left_float"].values())
    (got,) = halfbyte.Engine(result, threads=1).run(None, {"x": readings[:32]})
    for other in (got, run(halfbyte.export(result), readings[:32])):
        assert np.mean((other - run(result, readings[:32])) ** 2) < 1e-3 * got.var()


def evolution_of(result, model, data):
    session = Session(model, 1)
    samples = gather(session, data, None, Preprocessing(), Sampling(32), 0, untracked)
    original = FloatModel(model, session, None, samples, torch.device("cpu"))
    return LayerEvolution(result.to_onnx(), original, samples, 0, untracked)


@pytest.mark.parametrize("own_conversion", [False, True])
def test_evolve_aims_at_the_weights_in_the_files_units(own_conversion):
    if own_conversion:
        body = "s = Add(x, shift) t = Div(s, unit) [first] f = Conv(t, k0)"
        model, readings = sensors(body, shift=-OFFSETS, unit=UNITS, k0=weight(16, 4, 1))
    else:
        model, readings = SENSORS["plain"][0]
    start = quantize(model, readings[32:], keep={"first": 3})
    aim = evolution_of(start, model, readings).problem("first").weight
    assert np.linalg.norm(aim - start.layers["first"].weight()) < 0.3 * np.linalg.norm(aim)
    evolved = halfbyte.evolve(start, model, readings, threads=1)
    assert evolved.findings["after"]["snr_db"] > 12


PLAIN = with_tail("[first] f = Conv(x, k1)", k1=weight(16, 4, 3))


@pytest.mark.parametrize("wild", [[-300], [1e6, -9999, 60], [-9999] * 12])
def test_wild_readings_do_not_set_the_grids(wild, caplog):
    readings, unseen = noise(96, 4, 32), noise(32, 4, 32, seed=1)
    clean = decibels(quantize(PLAIN, readings), PLAIN, unseen)
    readings[np.arange(len(wild)) * 5, 1, 3] = wild
    given = readings.copy()
    result = quantize(PLAIN, readings)
    assert decibels(result, PLAIN, unseen) > clean - 1.5
    assert result.distance.snr_db > clean - 3
    assert "stray readings" in caplog.text and np.array_equal(readings, given)


def test_a_reading_that_is_wild_only_for_its_own_sensor_is_found():
    model, readings = SENSORS["plain"][0]
    readings = readings.copy()
    readings[40, 1, 3] = 0
    result = quantize(model, readings[32:], eval_data=readings[:32])
    assert decibels(result, model, readings[:32]) > 19


@pytest.mark.parametrize("kind", ["heavy tails", "a few long faults", "many spikes"])
def test_tails_and_faults_stay_covered(kind, caplog):
    readings, rng = noise(96, 4, 32), np.random.default_rng(0)
    if kind == "heavy tails":
        readings = rng.standard_t(3, readings.shape).astype(np.float32)
    elif kind == "a few long faults":
        readings[:3, 1] += 60
    else:
        readings[:12, 1, 3] = rng.uniform(40, 60, 12)
    worst = readings[np.abs(readings).max((1, 2)).argsort()[-3:]]
    assert error(quantize(PLAIN, readings, eval_data=worst), PLAIN, worst) < 0.02
    assert not caplog.text


@pytest.mark.parametrize("level", [0, 1])
def test_what_depends_on_an_input_that_never_varies_stays_float(level, caplog):
    body = "[first] p = Conv(x, k1) [memory] q = Conv(state, k0) f = Add(p, q)"
    inputs = "float[N, 4, 32] x, float[N, 8, 32] state"
    model = with_tail(body, inputs, k1=weight(16, 4, 1), k0=weight(16, 8, 1))
    data = {"x": noise(48, 4, 32), "state": np.full((48, 8, 32), level, np.float32)}
    result = quantize(model, data)
    assert decibels(result, model, noise(8, 4, 32), 5 * noise(8, 8, 32)) > 18
    assert integer_layers(result) == {"first"} and result.layers["second"].bits.max() == 4
    assert all("state never varies" in x for x in result.findings["left_float"].values())
    (line,) = caplog.messages
    assert "Input state" in line and "integer kernels" in line


def test_a_constant_input_that_feeds_no_layer_changes_nothing(caplog):
    text = f"""g (float[N, 4, 32] x, float[N, 1, 1] gain) => (float[N, 4, T] z)
               {{ [first] f = Conv(x, k1) {TAIL} z = Mul(y, gain) }}"""
    model = parsed(text, k1=weight(16, 4, 3), k2=weight(16, 16, 3), k3=weight(4, 16, 1))
    result = quantize(model, {"x": noise(48, 4, 32), "gain": np.ones((48, 1, 1), np.float32)})
    assert integer_layers(result) == {"first", "second", "last"} and not caplog.text


def siamese():
    def branch(x):
        return f"""[{x}1] {x}a = Conv({x}, k1) {x}b = Relu({x}a)
                   [{x}2] {x}c = Conv<pads=[1,1]>({x}b, k2) {x}d = Add({x}c, {x}b) {x}e = Relu({x}d)
                   [{x}3] {x}f = Conv({x}e, k3) {x}g = Relu({x}f) [{x}4] {x}y = Conv({x}g, k4)"""

    text = f"""g (float[N, 4, 32] l, float[N, 4, 32] r) => (float[N, 4, 32] y)
               {{ {branch("l")} {branch("r")} y = Sub(ly, ry) }}"""
    uneven = np.geomspace(0.05, 1, 16)[:, None, None]
    shared = {"k2": weight(16, 16, 3), "k3": weight(16, 16, 1), "k4": weight(4, 16, 1)}
    return parsed(text, k1=weight(16, 4, 1) * uneven, **shared)


@pytest.mark.parametrize("options", [{}, {"activations": 5}, {"scales": "tensor"}])
def test_twin_branches_give_equal_results_for_equal_inputs(options):
    model, left, right = siamese(), noise(48, 4, 32), 3 * noise(48, 4, 32, seed=1)
    result = quantize(model, {"l": left, "r": right}, **options)
    assert not run(result, right, right).any()
    assert decibels(result, model, right, left) > 12 and len(integer_layers(result)) == 8


def test_evolve_keeps_twins_equal():
    model, data = siamese(), {"l": noise(48, 4, 32), "r": noise(48, 4, 32, seed=1)}
    records = {x[0]: x[1] for x in evolution_of(quantize(model, data), model, data).sweep(0, {}, 4)}
    for depth in "1234":
        left, right = records[f"l{depth}"], records[f"r{depth}"]
        assert np.array_equal(left.weight(), right.weight()) and (left.bias == right.bias).all()


@pytest.mark.parametrize("level", [-99, 3])
def test_activations_that_are_the_same_on_every_sample(level):
    body = """[first] p = Conv(x, k1) [idle] q = Conv(p, k0, level) r = Relu(q)
              [after] s = Conv(r, k4, b4) f = Add(p, s)"""
    constants = {"k0": weight(2, 16, 1) * (level < 0), "level": np.full(2, float(level))}
    model = with_tail(body, k1=weight(16, 4, 1), k4=weight(16, 2, 1), b4=noise(16), **constants)
    result = quantize(model, noise(48, 4, 32), weights=8)
    assert decibels(result, model, noise(8, 4, 32)) > 28 and len(integer_layers(result)) == 5
    assert result.layers["after"].codes.any()


@pytest.mark.parametrize("method", ["auto", "nearest"])
def test_an_infinity_is_reported_at_a_value_of_the_users(method):
    model = with_tail("loudness = Log(x) f = Conv(loudness, k1)", k1=weight(16, 4, 1))
    readings = np.exp(noise(32, 4, 32))
    readings[:8, 0, 0] = 0
    with pytest.raises(HalfbyteError, match="infinity at loudness;"):
        quantize(model, readings, method=method)
