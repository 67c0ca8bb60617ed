"""A stage leaves the plan that it is given, and all that the plan holds, as it was."""

import hashlib
from collections.abc import Mapping
from dataclasses import is_dataclass
from importlib import import_module

import numpy as np
import onnx_ir as ir
import pytest
import torch
from models import Residual, exported, pictures, settled
from torch import nn

from halfbyte._support.progress import untracked
from halfbyte._support.spill import SpillBuffer
from halfbyte.data.calibration import Sampling, gather
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.graph.network import Network
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes import METHODS
from halfbyte.recipes.observation import Observer
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.settings import Settings
from halfbyte.scoring.evidence import tasks_of


def contents(part):
    if isinstance(part, Network):
        return hashlib.md5(ir.to_proto(part.model).SerializeToString()).digest(), [*part.shapes]
    if isinstance(part, torch.Tensor | np.ndarray):
        return hashlib.md5(np.asarray(part).tobytes()).digest()
    if is_dataclass(part) or isinstance(part, Mapping):
        return {k: contents(x) for k, x in (vars(part) if is_dataclass(part) else part).items()}
    return [*map(contents, part)] if isinstance(part, tuple | SpillBuffer) else repr(part)


@pytest.mark.parametrize("method", METHODS)
def test_no_stage_changes_an_earlier_plan(method):
    # Its gates and its uneven inputs have every stage that edits the graph do so.
    model, data = exported(settled(Residual, nn.SiLU)), pictures(24)
    weight = next(x for x in model.graph.initializer if list(x.dims) == [16, 3, 3, 3])
    units = np.array([1, 1e3, 1e-3], "f4")[:, None, None]
    weight.raw_data = (np.frombuffer(weight.raw_data, "f4").reshape(16, 3, 3, 3) / units).tobytes()
    samples = gather(
        Session(model), data * units, None, Preprocessing(), Sampling(16), 0, untracked
    )
    network = Network(model, samples.samples[0], torch.device("cpu"))
    plans = [Plan.start(network, Settings(method=method, activations=4))]
    first = [contents(plans[0])]
    recipe = import_module(f"halfbyte.recipes.{method}")
    loss = tasks_of(Session(model), [samples.samples[0]], "classify")
    with torch.no_grad():
        for stage in recipe.stages(samples, Observer(samples, loss, 0, untracked), untracked):
            plans.append(stage(plans[-1]))
            first.append(contents(plans[-1]))
    assert [*map(contents, plans)] == first and len(plans[-1].records) == 8
    if method == "auto":
        assert plans[-1].output_factors and "Div" in {x.op_type for x in plans[-1].network.graph}
    with pytest.raises(TypeError):
        plans[-1].records["new"] = None
