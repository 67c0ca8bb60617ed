from dataclasses import replace

import numpy as np
import torch
from models import pictures, run

from halfbyte.format.reader import read
from halfbyte.format.writer import write
from halfbyte.methods.grid import Grid
from halfbyte.simulate.simulation import Simulation

CPU = torch.device("cpu")


def test_rounding_passes_gradients_straight_through_and_clipping_stops_them():
    values = torch.tensor([-9.0, -0.6, 0.26, 1.4, 9.0], requires_grad=True)
    scale = torch.tensor(0.5, requires_grad=True)
    grid = Grid(scale, torch.tensor(-2.0), torch.tensor(5.0))
    (snapped := grid.snap(values)).sum().backward()
    assert snapped.tolist() == [-1, -0.5, 0.5, 1.5, 2.5] and values.grad.tolist() == [0, 1, 1, 1, 0]
    # The rounding error in steps where a value is inside, and the end's step where it is not.
    torch.testing.assert_close(scale.grad, torch.tensor(-2 + 0.2 + 0.48 + 0.2 + 5))


def test_gradient_steps_mend_a_spoilt_model(residual, quantized):
    records, x = read(quantized.to_onnx()), pictures(32)
    name = list(records.layers)[-2]
    records.layers[name] = replace(records.layers[name], scale=records.layers[name].scale * 1.3)
    simulation, wanted = Simulation(records, CPU), torch.from_numpy(run(residual, x))
    feeds = {"input": torch.from_numpy(x)}
    (before,) = simulation.run({"input": x})
    np.testing.assert_array_equal(simulation(feeds)["output"].detach(), before)

    simulation(feeds)["output"].square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in simulation.parameters())
    assert all(x.scale.grad.any() and x.bias.grad.any() for x in simulation.layers.values())
    assert sum(bool(grid.scale.grad) for grid in simulation.grids.values()) >= 8
    scale = simulation.layers[name].scale
    optimiser = torch.optim.Adam([scale], 0.02 * float(scale.detach().abs().median()))
    for _ in range(25):
        optimiser.zero_grad()
        (simulation(feeds)["output"] - wanted).square().mean().backward()
        optimiser.step()
    errors = [np.square(y - wanted.numpy()).mean() for y in (before, *simulation.run({"input": x}))]
    assert errors[1] < 0.2 * errors[0]


def test_moved_parameters_go_back_to_records_that_compute_the_same(quantized):
    records, x = read(quantized.to_onnx()), pictures(8)
    simulation = Simulation(records, CPU)
    assert write(simulation.quantization()) == write(records)
    (before,) = simulation.run({"input": x})
    with torch.no_grad():
        for k, parameter in enumerate(simulation.parameters()):
            parameter *= 1 + 0.1 * (-1) ** k
    (moved,), written = simulation.run({"input": x}), run(write(simulation.quantization()), x)
    assert np.square(written - moved).mean() < 0.02 * np.square(before - moved).mean()
