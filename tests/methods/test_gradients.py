import pytest
import torch

from halfbyte.methods.gradients import ChannelTap, snap
from halfbyte.methods.grid import Grid


@pytest.mark.parametrize("shape", [(), (7,), (3, 5, 40, 120)])
@pytest.mark.parametrize("snapped", [snap, Grid.snap])
def test_the_gradient_is_the_straight_through_one(snapped, shape):
    torch.manual_seed(0)
    values, scale = (3 * torch.randn(shape)).requires_grad_(), torch.tensor(0.5).requires_grad_()
    x, pull = values.permute([*range(len(shape))][::-1]), torch.randn(shape[::-1])
    exact = x / scale
    steps = exact.detach().round().clamp(-2, 5)
    plain = scale * (steps + (steps == exact.round()) * (exact - exact.detach()))
    fused = snapped(Grid(scale, torch.tensor(-2.0), torch.tensor(5.0)), x)
    assert torch.equal(fused, plain)
    got, wanted = (torch.autograd.grad(y, [values, scale], pull) for y in (fused, plain))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("axis", "scales"), [(1, (4,)), (-1, (4,)), (1, ())])
def test_a_tap_gives_the_gradients_of_scale_and_bias(axis, scales):
    torch.manual_seed(0)
    scale, bias = (torch.randn(x).requires_grad_() for x in (scales, (4,)))
    output = (torch.randn(2, 3, 4) * scale + bias).movedim(-1, axis)
    tapped, pull = ChannelTap.apply(output.detach(), scale, bias, axis), torch.randn_like(output)
    got, wanted = (torch.autograd.grad(y, [scale, bias], pull) for y in (tapped, output))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
