import copy
import math
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from models import Residual, error, exported, parsed, pictures, run, settled
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import halfbyte
from halfbyte.data import calibration
from halfbyte.format import writer
from halfbyte.recipes import layer_problem

UNSEEN = pictures(64, seed=1)
RNG = np.random.default_rng(0)


def quick(model, data=None, **options):
    return halfbyte.quantize(model, pictures(52) if data is None else data, samples=48, **options)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
@pytest.mark.parametrize("activations", [8, 4])
def test_auto_beats_nearest_on_integer_kernels(activation, activations):
    model = exported(settled(Residual, activation))
    auto = quick(model, activations=activations)
    nearest = quick(model, activations=activations, method="nearest", allow_collapse=True)
    assert error(auto, model, UNSEEN) < 0.5 * error(nearest, model, UNSEEN)
    for result in (auto, nearest):
        assert all(layer.integer_kernel for layer in halfbyte.inspect(result).layers)


@pytest.mark.parametrize("bits", range(2, 9))
def test_widths_mean_what_they_say(residual, bits):
    result = quick(residual, weights=bits, activations=bits, method="nearest", allow_collapse=True)
    layers = halfbyte.inspect(result).layers
    expected = [8, *[bits] * 6, 8]
    assert [x.weight_bits for x in layers] == [x.input_bits for x in layers] == expected
    for layer, width in zip(result.layers.values(), expected, strict=True):
        assert max(-(2 ** (width - 1)), -63) <= layer.codes.min() < layer.codes.max()
        assert layer.codes.max() <= min(2 ** (width - 1) - 1, 63)
    assert len(result.content) < sum(layer.bytes for layer in layers) + 9000


def test_moving_bits_pays_and_grows_no_total(mixed):
    model, moved = mixed
    options = {"samples": 64, "weights": 3, "activations": 4, "allow_collapse": True}
    uniform = halfbyte.quantize(model, pictures(96), allocation=False, **options)
    nearest = halfbyte.quantize(model, pictures(96), method="nearest", **options)
    assert any(len(set(layer.bits)) > 1 for layer in moved.layers.values())
    assert len(moved.content) <= len(nearest.content)
    assert error(moved, model, UNSEEN) < error(uniform, model, UNSEEN)
    inner = halfbyte.inspect(moved).layers[1:-1]
    channels = {"left.1": 32, "mix": 40}
    sizes = [next((n for k, n in channels.items() if k in x.name), 128) for x in inner]
    assert np.dot(sizes, [x.input_bits for x in inner]) <= 4 * sum(sizes)


def test_narrow_activations_keep_3x3_layers_within_winograd_range(mixed):
    doubled = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
    for info in halfbyte.inspect(mixed[1]).layers[1:3]:
        assert np.abs(doubled @ mixed[1].layers[info.name].codes @ doubled.T).max() <= 127
        assert info.input_bits <= 6


def test_each_of_the_papers_methods_helps(residual):
    def loss(weights, activations, *on):
        steps = {step: step in on for step in ("clipping", "allocation", "correction")}
        bits = {"weights": weights, "activations": activations}
        result = quick(residual, method="aciq", allow_collapse=True, **bits, **steps)
        assert not any(layer.integer_kernel for layer in halfbyte.inspect(result).layers)
        inner = list(result.layers.values())[1:-1]
        assert all(layer.bits.mean() == weights for layer in inner)
        return error(result, residual, UNSEEN)

    assert loss(8, 3, "clipping") < loss(8, 3) > loss(8, 3, "allocation")
    assert loss(3, 8, "correction") < loss(3, 8)


def test_the_papers_allocation_follows_its_rule_and_lowers_the_weight_error(residual):
    options = {"method": "aciq", "activations": 32, "correction": False, "allow_collapse": True}
    moved, uniform = (quick(residual, allocation=x, **options).layers for x in (True, False))
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in residual.graph.initializer}
    inner = [node for node in residual.graph.node if node.op_type == "Conv"][1:]
    ratios = []
    for node in inner:
        exact, bits = stored[node.input[1]], moved[node.name].bits
        # One constant c gives every width as round(⅔·log2 range + c), short of the limits.
        excess = bits - 2 / 3 * np.log2(np.ptp(exact.reshape(len(exact), -1), axis=1))
        assert excess[bits > 2].max() - excess[bits < 8].min() < 1.001
        assert bits.mean() == 4 and set(uniform[node.name].bits) == {4}
        ours, plain = (np.square(x[node.name].weight() - exact).sum() for x in (moved, uniform))
        ratios.append(ours / plain)
    assert max(ratios) < 1.1 and np.mean(ratios) < 0.7


def test_keep_overrides_layers_by_name(residual):
    result = quick(residual, keep={"body": 6, "*/mix/*": 32, "head": 5})
    found = {layer.name.split("/")[1]: layer for layer in halfbyte.inspect(result).layers}
    assert [found[name].weight_bits for name in ("body", "mix", "head")] == [6, 32, 5]
    assert not found["mix"].integer_kernel


def test_onnx_runtime_does_not_round_a_layer_that_is_kept_float(residual):
    result = quick(residual, keep={"body.0": 32}, method="nearest")
    kernels = [layer.integer_kernel for layer in halfbyte.inspect(result).layers]
    assert kernels == [True, False, *[True] * 6]


def test_the_same_seed_gives_the_same_bytes_in_memory_or_spilled(residual, quantized, monkeypatch):
    monkeypatch.setattr(calibration, "MEMORY_BUDGET", 0)
    assert halfbyte.quantize(residual, pictures(96), samples=64).content == quantized.content
    assert (
        halfbyte.quantize(residual, pictures(96), samples=64, seed=1).content != quantized.content
    )


def test_inputs_and_outputs_are_unchanged(residual, quantized):
    graph = quantized.to_onnx().graph
    assert (graph.input, graph.output) == (residual.graph.input, residual.graph.output)


def test_a_module_and_a_loader_are_left_untouched():
    module = settled(Residual).train()
    before = copy.deepcopy(module.state_dict())
    loader = DataLoader(TensorDataset(torch.from_numpy(pictures(60)), torch.zeros(60)), 7)
    result = quick(module, loader)
    assert module.training and torch.is_grad_enabled()
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert error(result, exported(module), UNSEEN) < 0.01


def _normalised(module):
    nn.utils.weight_norm(module.body[1])
    prune.identity(module.mix[0], "weight")
    return module


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        lambda module: torch.compile(module, backend="eager"),
        lambda module: torch.jit.trace(module, torch.zeros(1, 3, 16, 16)),
        _normalised,
    ],
)
def test_modules_as_training_leaves_them(residual, wrap):
    assert (
        error(quick(wrap(settled(Residual)), method="nearest", weights=8), residual, UNSEEN) < 0.01
    )


def test_outputs_are_named_after_their_keys():
    class Heads(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return {"scores": y.mean((2, 3)), "maps": [y, -y], "input": x}

    graph = quick(Heads(3, 4, 3), method="nearest").to_onnx().graph
    outputs = graph.output
    assert graph.input[0].name == "input"
    assert [x.name for x in outputs] == ["scores", "maps_0", "maps_1", "input_output"]
    assert [len(x.type.tensor_type.shape.dim) for x in outputs] == [2, 4, 4, 4]


def test_a_proto_is_left_untouched(residual):
    before = residual.SerializeToString()
    quick(residual)
    assert residual.SerializeToString() == before


def test_no_data_needs_the_input_range_and_says_what_it_did(residual, caplog):
    with pytest.raises(halfbyte.HalfbyteError, match="--mean and --std"):
        halfbyte.quantize(residual)
    result = halfbyte.quantize(residual, mean=0.5, std=0.25, samples=64)
    assert caplog.messages == ["No --data: calibrating on 64 synthetic images."]
    assert result.notes["preprocessing"] == {"mean": [0.5], "std": [0.25]}
    assert error(result, residual, UNSEEN) < 0.05


def test_checked_samples_take_no_part_in_the_fit(residual):
    first, second = (quick(residual, eval_data=pictures(5, seed)) for seed in (2, 3))
    assert first.to_onnx().graph == second.to_onnx().graph
    assert first.distance.samples == 5 and first.distance != second.distance


@pytest.mark.parametrize("method", ["auto", "nearest", "aciq"])
def test_dead_channels_and_tiny_filters_with_a_large_bias(method):
    module = settled(Residual)
    with torch.no_grad():
        conv = module.body[1]
        conv.weight[0], conv.weight[1], conv.bias[1] = 0, 1e-25, 3.0
        module.left[0][1].weight[:4] = module.left[0][1].bias[:4] = 0
        module.right[1].weight[:] = module.right[1].bias[:] = 0
    model = exported(module)
    assert error(quick(model, method=method, weights=7), model, UNSEEN) < 0.005


def test_layers_too_wide_for_a_whole_hessian(residual, monkeypatch):
    monkeypatch.setattr(layer_problem, "WIDEST", 60)
    assert error(quick(residual), residual, UNSEEN) < 0.01


def test_matmul_on_tokens_and_a_batch_size_that_is_built_in():
    model = parsed(
        """g (float[2,6,16] x) => (float[6,2,8] y) {
            t = Transpose<perm=[1,0,2]>(x) a = MatMul(t, w1) b = Add(a, bias) c = Gelu(b)
            d = MatMul(c, w2) e = Relu(d) y = MatMul(e, w3) }""",
        w1=RNG.normal(size=(16, 24)),
        bias=RNG.normal(size=24),
        w2=RNG.normal(size=(24, 12)),
        w3=RNG.normal(size=(12, 8)),
    )
    samples = RNG.normal(size=(63, 6, 16)).astype("f4")
    result = halfbyte.quantize(model, samples, weights=6)
    assert [x.integer_kernel for x in halfbyte.inspect(result).layers] == [True] * 3
    assert error(result, model, samples[:2]) < 0.01
    np.testing.assert_array_equal(
        run(halfbyte.export(result), samples[:2]), run(result, samples[:2])
    )


def test_a_collapsed_model_is_an_error():
    torch.manual_seed(0)
    deep = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1, bias=False) for _ in range(12)))
    options = {"weights": 2, "activations": 2, "method": "nearest"}
    with pytest.raises(halfbyte.CollapseError) as caught:
        quick(deep, **options)
    assert caught.value.model.notes["collapsed"]
    assert quick(deep, allow_collapse=True, **options) == caught.value.model


def test_a_file_that_differs_from_the_simulation_is_an_error(residual, monkeypatch):
    def faulty(records):
        layers = {name: replace(x, scale=x.scale * 1.03) for name, x in records.layers.items()}
        return writer.write(replace(records, layers=layers))

    monkeypatch.setattr("halfbyte.recipes.verification.write", faulty)
    with pytest.raises(halfbyte.HalfbyteError, match="differs from the simulated"):
        quick(residual, weights=8)


def test_evaluate_equals_the_definitions(residual, quantized):
    exact, rough = run(residual, UNSEEN), run(quantized, UNSEEN)
    labels = np.where(np.arange(64) < 48, exact.argmax(1), (exact.argmax(1) + 1) % 10)
    scores = halfbyte.evaluate(quantized, (UNSEEN, labels), residual)
    p, q = (torch.from_numpy(x).double().log_softmax(1) for x in (exact, rough))
    assert (scores.samples, scores.reference_top1) == (64, 75)
    assert scores.top1 == 100 * np.mean(rough.argmax(1) == labels)
    assert scores.agreement == 100 * np.mean(rough.argmax(1) == exact.argmax(1))
    assert scores.kl == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-3)
    assert scores.snr_db == pytest.approx(
        -10 * math.log10(error(quantized, residual, UNSEEN)), 1e-3
    )


def test_a_model_is_never_saved_over_its_source(model_file):
    before = model_file.read_bytes()
    with pytest.raises(halfbyte.HalfbyteError, match="also an input"):
        quick(model_file, method="nearest").save(model_file)
    assert model_file.read_bytes() == before
    onnx.checker.check_model(model_file)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["auto", "nearest", "aciq"])
def test_cuda_is_as_accurate_as_the_cpu(residual, method):
    cpu, cuda = (quick(residual, method=method, activations=6, device=d) for d in ("cpu", "cuda"))
    assert error(cuda, residual, UNSEEN) < 1.5 * error(cpu, residual, UNSEEN)


def test_a_few_pictures_are_topped_up_and_arrays_are_not(residual):
    def made(data, samples):
        options = {"mean": 0.5, "std": 50 / 255, "eval_data": pictures(2, seed=2)}
        return halfbyte.quantize(residual, data, samples=samples, **options)

    few = pictures(2)
    assert made(few, 2) == made(few, 64)
    alone, topped = (made((few * 50 + 128).clip(0, 255).astype("u1"), n) for n in (2, 64))
    assert topped.notes["real_samples"] == 2
    assert error(topped, residual, UNSEEN) < error(alone, residual, UNSEEN)


def test_a_large_last_layer_is_packed_in_seven_bits_with_the_same_codes():
    torch.manual_seed(0)
    module = settled(Residual, width=64)
    module.head[2] = nn.Linear(32, 2000)
    last = list(quick(module).layers.values())[-1]
    assert set(last.bits) == {7} and np.abs(last.codes).max() == 63


def test_one_dimensional_sensor_models():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv1d(4, 16, 5), nn.ReLU(), nn.Conv1d(16, 16, 3, 2), nn.ReLU(), nn.Conv1d(16, 4, 3)
    )
    signals = RNG.normal(size=(80, 4, 40)).cumsum(2).astype("f4")
    result = quick(module, signals[:60])
    assert all(layer.integer_kernel for layer in halfbyte.inspect(result).layers)
    assert error(result, exported(module, (4, 40)), signals[60:]) < 0.01
