"""A file made from a PyTorch module computes what the module does, or the module is refused."""

import numpy as np
import pytest
import torch
from models import Residual, exported, noise, pictures, run, settled
from torch import nn

import halfbyte


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 2, 1)
        self.middle = middle or nn.Identity()

    def forward(self, x):
        return self.last(self.middle(self.first(x).relu()))


def decibels(result, module, batches):
    wanted = np.concatenate(
        [module.eval()(torch.tensor(x)).numpy(force=True) for x in batches], None
    )
    got = np.concatenate([run(result, x) for x in batches], None)
    return 10 * np.log10(wanted.var() / np.square(got - wanted).mean())


def sizes(result):
    dims = result.to_onnx().graph.input[0].type.tensor_type.shape.dim
    return [dim.dim_value or None for dim in dims]


def test_layers_keep_their_names_and_kernels_and_no_source_path_is_stored(residual):
    result = halfbyte.quantize(settled(Residual), pictures(16), method="nearest")
    layers = halfbyte.inspect(result).layers
    assert [x.name for x in layers] == [x.name for x in halfbyte.inspect(residual).layers]
    assert all(x.integer_kernel for x in layers) and b"models.py" not in result.content
    graph = result.to_onnx().graph
    assert (graph.input, graph.output) == (residual.graph.input, residual.graph.output)
    steps = halfbyte.Engine(result, everywhere=True).profile({"input": pictures(2)}, 1)
    assert "ONNX Runtime" not in {step.kernel for step in steps}


class Gain(Net):
    def forward(self, x, gain: float = 3.0):
        return super().forward(x.mul_(gain))


def test_defaults_writes_to_the_input_and_newer_layers_under_autocast():
    module = Gain(nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.RMSNorm([3, 3])))
    with torch.autocast("cpu"):
        result = halfbyte.quantize(module, noise(48, 3, 8, 8))
    assert decibels(result, module, [noise(8, 3, 8, 8, seed=1)]) > 25


class Clips(Net):
    def forward(self, x):
        return super().forward(x).view(-1, 4, 2, 8, 8).mean(1)


class Single(Net):
    def forward(self, x):
        return super().forward(x).view(1, 128)


@pytest.mark.parametrize(
    ("module", "shapes", "declared"),
    [
        (Clips(), [(4, 3, 8, 8)], [None, 3, 8, 8]),
        (Single(), [(1, 3, 8, 8)], [1, 3, 8, 8]),
        (Net(), [(1, 3, 8, 8), (1, 3, 12, 8)], [None, 3, None, 8]),
        (Net(nn.BatchNorm2d(8, track_running_stats=False)), [(6, 3, 8, 8)], [None, 3, 8, 8]),
    ],
)
def test_a_module_is_exported_on_feeds_as_the_data_has_them(module, shapes, declared):
    feeds = [noise(*shapes[seed % len(shapes)], seed=seed) for seed in range(32)]
    result = halfbyte.quantize(module, feeds[8:], eval_data=feeds[:8])
    found = decibels(result, module, feeds[:8])
    assert sizes(result) == declared and found > 25
    assert result.distance.snr_db == pytest.approx(found, abs=0.01)


class Branching(Net):
    def forward(self, x):
        return self.last(self.first(x / 255 if bool(x.max() > 1) else x))


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls % 2)


class ThroughNumpy(Net):
    def forward(self, x):
        return super().forward(torch.from_numpy(np.gradient(x.numpy(force=True), axis=3)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Branching, r"branches .*line \d+ of test_modules.py"),
        (Remembering, "does not compute what it does"),
        (ThroughNumpy, "cannot export"),
        (lambda: Net(nn.AvgPool2d(2, divisor_override=1)), "divisor_override"),
        (lambda: torch.jit.script(Net(nn.AvgPool2d(2, divisor_override=1))), "does not compute"),
    ],
)
def test_what_no_file_can_hold_is_refused_quietly(make, cause, capfd):
    with pytest.raises(halfbyte.HalfbyteError, match=cause):
        halfbyte.quantize(make(), 255 * noise(16, 3, 8, 8))
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_scripted_module_keeps_both_branches():
    result = halfbyte.quantize(torch.jit.script(Branching()), 255 * np.abs(noise(32, 3, 8, 8)) / 4)
    bright = np.abs(noise(4, 3, 8, 8, seed=1)) / 4
    assert decibels(result, Branching(), [255 * bright, bright.clip(0, 1)]) > 25


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_evaluate_compares_with_the_module_itself():
    module, x = Branching(), 255 * np.abs(noise(8, 3, 8, 8))
    traced_on_zeros = exported(module, (3, 8, 8))
    found = halfbyte.evaluate(traced_on_zeros, x, module).snr_db
    assert found == pytest.approx(decibels(traced_on_zeros, module, [x]), abs=0.01) and found < -30


class Clamped(Net):
    """The second clamp changes a tensor that is read again under its old name."""

    def forward(self, x):
        y = self.last(nn.functional.hardtanh_(self.first(x), 0, 0.5))
        nn.functional.hardtanh_(y.view(len(y), -1), -0.1, 0.1)
        return y


def test_clamps_in_place_keep_their_effect():
    result = halfbyte.quantize(module := Clamped(), pictures(16), method="nearest")
    assert decibels(result, module, [pictures(8, seed=1)]) > 25
