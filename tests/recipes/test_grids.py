"""Trellis-coded weights, from the choice of grid to every verb that reads the file."""

from dataclasses import asdict

import numpy as np
import onnx
import pytest
import torch
from models import error, exported, pictures, run, settled
from quickly import quick
from torch import nn

import halfbyte
from halfbyte.evolution.state import Checkpoint, State
from halfbyte.format.reader import read
from halfbyte.format.writer import write


class Wide(nn.Module):
    """Every kind of layer that can be coded, with tails as heavy as trained weights have."""

    def __init__(self):
        super().__init__()
        convolutions = [
            nn.Conv2d(3, 48, 3, 2, 1),
            nn.Conv2d(48, 64, 3, 1, 1),
            nn.Conv2d(64, 96, 3, 2, 1, groups=2),
            nn.Conv2d(96, 128, 1),
        ]
        self.maps = nn.Sequential(
            *(x for c in convolutions for x in (c, nn.BatchNorm2d(c.out_channels), nn.ReLU()))
        )
        self.tokens = nn.Linear(128, 96)
        self.head = nn.Sequential(nn.Linear(96, 144), nn.ReLU(), nn.Linear(144, 10))
        for weight in (x for x in self.parameters() if x.ndim > 1):
            tails = torch.distributions.StudentT(5).sample(weight.shape)
            weight.data = tails / weight[0].numel() ** 0.5

    def forward(self, x):
        return self.head(self.tokens(self.maps(x).flatten(2).transpose(1, 2)).relu().mean(1))


@pytest.fixture(scope="module")
def wide():
    return exported(settled(Wide))


@pytest.fixture(scope="module")
def coded(wide):
    return quick(wide, weights=3)


def coded_layers(model):
    return [layer for layer in model.layers.values() if layer.trellis]


def test_trellises_lower_the_error_in_no_more_bytes(wide, coded):
    uniform = quick(wide, weights=3, grid="uniform")
    nearest = quick(wide, weights=3, method="nearest", allow_collapse=True)
    assert len(coded_layers(coded)) == 5 and not coded_layers(uniform)
    assert len(coded.content) <= len(nearest.content)
    assert error(coded, wide, pictures(64, 1)) < 0.75 * error(uniform, wide, pictures(64, 1))


def test_inspect_names_each_grid_and_finds_integer_kernels(coded):
    layers = halfbyte.inspect(coded).layers
    assert [x.grid for x in layers] == ["uniform", *["trellis"] * 5, "uniform"]
    assert all(x.integer_kernel for x in layers)
    assert all(x.weight_bits < 6 for x in layers[1:-1])


def test_a_coded_file_is_written_again_unchanged(coded):
    assert write(read(coded.to_onnx())).ByteSize() == len(coded.content)
    again = read(write(read(coded.to_onnx()))).layers
    for name, layer in coded.layers.items():
        np.testing.assert_array_equal(again[name].stored, layer.stored)


def test_export_and_the_engine_give_the_same_outputs(coded):
    x = pictures(8, 1)
    wanted = run(coded, x)
    np.testing.assert_array_equal(run(halfbyte.export(coded), x), wanted)
    got = halfbyte.Engine(coded).run(None, {"input": x})[0]
    assert np.square(got - wanted).mean() < 1e-3 * wanted.var()


def test_without_allocation_each_layer_keeps_its_width(wide):
    result = quick(wide, allocation=False, keep={"tokens": 5})
    assert [set(x.bits) for x in coded_layers(result)] == [{4}, {4}, {4}, {5}, {4}]


def test_narrow_activations_keep_codes_that_winograd_takes(wide):
    layer = list(quick(wide, activations=6).layers.values())[1]
    assert layer.trellis and np.abs(layer.trellis.levels).max() == 14


def test_a_shared_scale_keeps_the_uniform_grid(wide):
    assert not coded_layers(quick(wide, scales="tensor"))


def test_a_size_budget_holds_with_trellises(wide):
    result = quick(wide, max_size=0.055)
    assert coded_layers(result) and 52_500 < len(result.content) <= 55_000


def test_evolve_refits_the_trellises_in_the_same_bytes(wide, coded):
    evolved = halfbyte.evolve(coded, wide, pictures(400, 2), samples=400)
    assert len(coded_layers(evolved)) == 5
    assert error(evolved, wide, pictures(64, 1)) < 0.95 * error(coded, wide, pictures(64, 1))
    graphs = (onnx.load_from_string(x.content).graph for x in (evolved, coded))
    assert len({graph.ByteSize() for graph in graphs}) == 1


def test_the_papers_loop_moves_weights_within_their_subsets(wide, coded):
    options = {"fitness": "model", "seeding": False, "held_back": 0, "mutation_rate": 1e-4}
    evolved = halfbyte.evolve(coded, wide, pictures(8, 2), generations=1, **options)
    pairs = list(zip(coded_layers(evolved), coded_layers(coded), strict=True))
    assert any((new.codes != old.codes).any() for new, old in pairs)
    for new, old in pairs:
        np.testing.assert_array_equal(new.trellis.path, old.trellis.path)
        np.testing.assert_array_equal(new.bits, old.bits)


def test_a_checkpoint_keeps_the_trellises(coded, tmp_path):
    name, old = next((name, x) for name, x in coded.layers.items() if x.trellis)
    new = old.with_stored(old.stored ^ 1)
    Checkpoint(tmp_path / "c.npz", "key", coded.layers).save(State(layers={name: new}))
    loaded = Checkpoint(tmp_path / "c.npz", "key", coded.layers).load().layers[name]
    np.testing.assert_equal(asdict(loaded), asdict(new))


def test_a_damaged_decoder_is_refused(coded, tmp_path):
    model = coded.to_onnx()
    (table,) = (x for x in model.graph.initializer if list(x.dims) == [16, 1, 1, 1, 8])
    table.raw_data = table.raw_data[::-1]
    onnx.save(model, tmp_path / "damaged.onnx")
    with pytest.raises(halfbyte.HalfbyteError, match="damaged"):
        halfbyte.inspect(tmp_path / "damaged.onnx")


def test_an_unknown_grid_is_refused(wide):
    with pytest.raises(halfbyte.HalfbyteError, match="--grid is lattice; give one of auto, unif"):
        quick(wide, grid="lattice")
