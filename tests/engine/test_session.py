from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from models import Residual, error, exported, pictures, run, settled
from torch import nn

import halfbyte
from halfbyte import Engine, HalfbyteError
from halfbyte.engine import plan, runners

SAMPLES = pictures(200, 3)


def outputs(engine, x):
    return engine.run(None, {"input": x})[0]


def test_a_whole_model_is_as_close_to_float_as_in_onnx_runtime(mixed):
    model, quantized = mixed
    engine, wanted = Engine(quantized, everywhere=True), run(model, SAMPLES)
    noise = np.mean((outputs(engine, SAMPLES) - wanted) ** 2) / wanted.var()
    assert noise == pytest.approx(error(quantized, model, SAMPLES), rel=0.05)
    kernels = {step.kernel for step in engine.profile({"input": SAMPLES[:1]}, 1)}
    assert "Winograd" in kernels and "ONNX Runtime" not in kernels
    theirs = onnxruntime.InferenceSession(quantized.content)
    for ours, port in zip(
        engine.get_inputs() + engine.get_outputs(),
        theirs.get_inputs() + theirs.get_outputs(),
        strict=True,
    ):
        assert (ours.name, ours.shape, ours.type) == (port.name, port.shape, port.type)


def test_threads_batches_and_callers_change_nothing(mixed, monkeypatch):
    monkeypatch.setattr(plan, "_PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr(runners, "_PART_ELEMENTS", 5000)
    alone, shared = (Engine(mixed[1], threads, everywhere=True) for threads in (1, 3))
    wanted = np.concatenate([outputs(alone, sample[None]) for sample in SAMPLES[:24]])
    with ThreadPoolExecutor(4) as pool:
        counts = [*range(1, 25)] * 2
        for count, got in zip(
            counts, pool.map(lambda n: outputs(shared, SAMPLES[:n]), counts), strict=True
        ):
            np.testing.assert_array_equal(got, wanted[:count])
    mirrored = SAMPLES[:2, :, ::-1]
    np.testing.assert_array_equal(outputs(alone, mirrored), outputs(alone, mirrored.copy()))


def test_a_result_outlasts_the_next_call(quantized):
    engine = Engine(quantized, 1, everywhere=True)
    first = outputs(engine, SAMPLES[:1])
    kept = first.copy()
    assert (outputs(engine, SAMPLES[1:2]) != kept).any()
    np.testing.assert_array_equal(first, kept)


class Interrupted(Residual):
    def forward(self, x):
        x = self.stem(x.tanh())
        x = torch.relu(x + self.body(x)).flip(2)
        features = self.mix(torch.cat([self.left(x), self.right(x)], 1))
        return self.head(features).softmax(1), features


@pytest.mark.parametrize(
    ("make", "options", "layers_on_kernels"),
    [
        (Interrupted, {}, 8),
        (lambda: Residual(nn.SiLU), {"weights": 8}, 8),
        (lambda: Residual(nn.Hardswish), {}, 8),
        (lambda: Residual(nn.ReLU6), {"scales": "fixed-point"}, 8),
        (Residual, {"keep": {"body": 32}}, 6),
        (Residual, {"method": "aciq"}, 0),
        (Residual, {"activations": 32}, 0),
    ],
)
def test_every_kind_of_file_runs(make, options, layers_on_kernels):
    quantized = halfbyte.quantize(exported(settled(make)), pictures(40), samples=32, **options)
    feeds = {"input": SAMPLES[:16]}
    wanted = onnxruntime.InferenceSession(quantized.content).run(None, feeds)
    for everywhere in (False, True):
        engine = Engine(quantized, everywhere=everywhere)
        for got, theirs in zip(engine.run(None, feeds), wanted, strict=True):
            assert got.dtype == theirs.dtype and np.mean((got - theirs) ** 2) < 2e-3 * theirs.var()
    assert sum(step.products > 0 for step in engine.profile(feeds, 1)) == layers_on_kernels


def test_float_and_released_files_run(residual):
    np.testing.assert_array_equal(outputs(Engine(residual, 1), SAMPLES), run(residual, SAMPLES))
    released = Path(__file__).parents[1] / "format" / "format1.onnx"
    engine = Engine(released, everywhere=True)
    x = np.random.default_rng(0).normal(size=(4, *engine.inputs[0].shape[1:])).astype("f4")
    wanted = run(onnx.load(released), x)
    got = engine.run(None, {engine.inputs[0].name: x})[0]
    np.testing.assert_allclose(got, wanted, atol=0.05 * wanted.std())


def test_bad_input_gets_an_error(quantized):
    engine = Engine(quantized, everywhere=True)
    x = SAMPLES[:1]
    for feeds in (
        {},
        {"x": x},
        [x],
        *({"input": y} for y in (x[0], x[..., :9], x.astype("f8"), "a")),
    ):
        with pytest.raises(HalfbyteError, match="input"):
            engine.run(None, feeds)
    with pytest.raises(HalfbyteError, match="no output"):
        engine.run(["other"], {"input": x})
    with pytest.raises(HalfbyteError, match="--threads"):
        Engine(quantized, 0)
    assert np.isfinite(outputs(engine, x * np.nan)).all()


def test_a_layer_that_reads_a_constant_is_left_to_onnx_runtime(quantized):
    model = quantized.to_onnx()
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    next(node for node in model.graph.node if first.input[0] in node.output).input[0] = "fixed"
    codes = np.random.default_rng(0).integers(0, 255, SAMPLES[:1].shape, np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(codes, "fixed"))
    wanted = run(model, SAMPLES[:1])
    got = outputs(Engine(model, everywhere=True), SAMPLES[:1])
    np.testing.assert_allclose(got, wanted, atol=0.1 * wanted.std())


def test_a_malformed_file_gets_an_error_or_a_result(quantized):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(400):
        model = quantized.to_onnx()
        nodes, tensors = model.graph.node, model.graph.initializer
        node, tensor = nodes[rng.integers(len(nodes))], tensors[rng.integers(len(tensors))]
        number = int(rng.choice([-(2**40), -1, 0, 1, 2, 3, 5, 9, 2**31, 2**62]))
        match rng.integers(8):
            case 0:
                settable = [a for node in nodes for a in node.attribute if a.ints or a.i]
                chosen = settable[rng.integers(len(settable))]
                if chosen.ints:
                    chosen.ints[rng.integers(len(chosen.ints))] = number
                else:
                    chosen.i = number
            case 1:
                tensor.dims[:] = rng.permutation([*tensor.dims, 1][: rng.integers(1, 6)])
            case 2:
                tensor.raw_data = rng.bytes(len(tensor.raw_data))
            case 3:
                node.input[rng.integers(len(node.input))] = nodes[rng.integers(len(nodes))].output[
                    0
                ]
            case 4:
                tensor.data_type = int(rng.choice([1, 2, 3, 6, 7, 10]))
            case 5:
                node.input[rng.integers(len(node.input))] = rng.choice([tensor.name, "", "nothing"])
            case 6:
                del (node.input, node.output, node.attribute)[rng.integers(3)][-1:]
            case 7:
                node.op_type = nodes[rng.integers(len(nodes))].op_type
        try:
            outcomes.add(outputs(Engine(model, everywhere=True), SAMPLES[:2]).ndim)
        except HalfbyteError:
            outcomes.add("error")
    assert outcomes == {2, "error"}
