"""Modules in the forms that training leaves them in."""

import pytest
import torch
from models import Residual, error, pictures, settled
from quickly import quick
from torch import nn
from torch.nn.utils import prune

UNSEEN = pictures(64, seed=1)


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
