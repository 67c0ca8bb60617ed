"""What `quantize` takes, leaves untouched and repeats."""

import copy

import pytest
import torch
from models import Residual, error, exported, pictures, settled
from quickly import quick
from torch.utils.data import DataLoader, TensorDataset

import halfbyte
from halfbyte.data import calibration

UNSEEN = pictures(64, seed=1)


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
