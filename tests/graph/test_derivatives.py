"""Operators that lie between the layers of common models pass on their true gradients."""

import numpy as np
import pytest
import torch
from models import parsed, run

from halfbyte.graph.executor import Executor
from halfbyte.graph.tidy import tidy

CONSTANTS = {
    "nothing": np.zeros(0, "f4"),
    "factors": np.array([1, 1, 2, 3], "f4"),
    "sizes": np.array([2, 8, 9, 10]),
    "uneven": np.array([2, 8, 7, 16]),
    "pads": np.array([0, 1, 2, 0, 0, 0, 1, 3]),
    "filler": np.array(0.5, "f4"),
}
FRAME = "coordinate_transformation_mode"


@pytest.mark.parametrize(
    "node",
    [
        f'Resize<mode="nearest", {FRAME}="asymmetric", nearest_mode="floor">(x, nothing, factors)',
        f'Resize<mode="nearest", {FRAME}="asymmetric", nearest_mode="floor">(x, "", "", sizes)',
        'Resize(x, "", factors)',
        f'Resize<{FRAME}="pytorch_half_pixel", nearest_mode="round_prefer_ceil">(x, "", "", sizes)',
        'Resize<mode="linear">(x, nothing, "", sizes)',
        f'Resize<mode="linear", {FRAME}="pytorch_half_pixel">(x, "", factors)',
        f'Resize<mode="linear", {FRAME}="align_corners">(x, "", factors)',
        'Resize<mode="linear">(x, "", "", uneven)',
        f'Resize<mode="linear", {FRAME}="align_corners">(x, "", "", uneven)',
        "Pad(x, pads)",
        "Pad(x, pads, filler)",
        "DepthToSpace<blocksize=2>(x)",
        'DepthToSpace<blocksize=2, mode="CRD">(x)',
    ],
)
def test_the_gradient_predicts_what_onnx_runtime_makes_of_a_change(node):
    constants = {name: x for name, x in CONSTANTS.items() if name in node}
    model = parsed(
        f"g (float[2, 8, 3, 5] x) => (float[a,b,c,d] y) {{ y = {node} }}", 18, **constants
    )
    rng = np.random.default_rng(0)
    x, change = rng.normal(size=(2, 2, 8, 3, 5)).astype("f4")
    fed = torch.from_numpy(x).requires_grad_()
    y = Executor(tidy(model), torch.device("cpu")).run({"x": fed}, ["y"])["y"]
    np.testing.assert_allclose(y.detach(), run(model, x), atol=1e-5)
    weights = rng.normal(size=y.shape).astype("f4")
    y.backward(torch.from_numpy(weights))
    wanted = (weights * (run(model, x + change) - run(model, x))).sum()
    assert (fed.grad.numpy() * change).sum() == pytest.approx(wanted, rel=1e-3)
