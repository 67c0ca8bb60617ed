"""Each fast path of the default method against a slow, obvious one."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.methods import fitting
from halfbyte.methods.allocation import cheapest_steps
from halfbyte.methods.equalization import Term, equalize
from halfbyte.methods.evolution import evolve_codes
from halfbyte.methods.grid import Grid, code_limits, squared_errors
from halfbyte.methods.moments import MomentSums, window_moments
from halfbyte.methods.ranges import Summary, search_range
from halfbyte.methods.rounding import refit, round_with_feedback, tap_emphasis
from halfbyte.methods.scales import ScaleRule, search_scales


def problem(groups=2, outputs=5, inputs=140, rows=4000):
    torch.manual_seed(0)
    mixing = torch.randn(groups, inputs, inputs) * torch.linspace(1, 0.05, inputs)[:, None] ** 2
    x = torch.randn(groups, rows, inputs) @ mixing + 5
    weight = torch.randn(groups, outputs, inputs)
    return weight, x, x @ weight.mT + 1


def moments_of(x, y):
    sums = MomentSums()
    for block in zip(x.split(700, 1), y.split(700, 1), strict=True):
        sums.add(*(part.clone() for part in block))
    return sums.moments()


def grid_for(weight, bits=4):
    return Grid.covering(weight, *code_limits(torch.full_like(weight[..., :1], bits)))


def test_moments_equal_the_covariance():
    _, x, y = problem(inputs=400, rows=1500)
    moments = moments_of(x, y)
    for group in range(2):
        whole = torch.cat([x[group], y[group]], 1).double().T.cov(correction=0).float()
        torch.testing.assert_close(
            moments.covariance[group], whole[:400, :400], atol=1e-3, rtol=1e-4
        )
        torch.testing.assert_close(moments.cross[group], whole[400:, :400], atol=1e-2, rtol=1e-4)
    torch.testing.assert_close(moments.input_mean, x.mean(1))


@given(st.integers(3, 6), st.integers(3, 6))
def test_window_moments_equal_those_of_the_patches(height, width):
    torch.manual_seed(0)
    maps, y = torch.rand(height, width, 7, 4), torch.randn(height, width, 7, 2) + 3
    padded = torch.nn.functional.pad(maps, (0, 0, 0, 0, 1, 1, 1, 1))
    x = padded.unfold(0, 3, 1).unfold(1, 3, 1).movedim(3, -1).reshape(1, -1, 36)
    fast, slow = window_moments(maps, y), moments_of(x, y.view(1, -1, 2))
    torch.testing.assert_close(vars(fast), vars(slow))


def test_refit_cancels_an_error_in_the_input():
    weight, x, y = problem()
    ideal = refit(weight, moments_of(0.8 * x, y)).ideal
    assert (0.8 * x @ ideal.mT - y).var(1).mean() < 0.02 * (0.8 * x @ weight.mT - y).var(1).mean()


def test_feedback_equals_solving_again_after_each_weight():
    weight, x, y = problem()
    objective, grid = refit(weight, moments_of(x, y)), grid_for(weight)
    codes = round_with_feedback(objective, grid)[0]
    for group in range(2):
        hessian, ideal = objective.hessian[group].double(), objective.ideal[group].double()
        free, done = objective.order[group].tolist(), []
        while free:
            errors = ideal[:, done] - (codes * grid.scale)[group][:, done]
            shift = torch.linalg.solve(hessian[free][:, free], hessian[free][:, done] @ errors.T)
            done.append(free.pop())
            wanted = ((ideal[:, done[-1]] + shift[-1]) / grid.scale[group, :, 0]).clamp(-8, 7)
            assert (wanted - codes[group, :, done[-1]]).abs().max() < 0.501


def test_evolution_lowers_the_exact_error_on_any_number_of_threads():
    weight, x, y = problem()
    objective, grid = refit(weight, moments_of(x, y)), grid_for(weight, 3)
    start, before, results = grid.steps(weight), torch.get_num_threads(), []

    def gradient(codes):
        return (codes - objective.ideal / grid.scale) @ objective.hessian

    def cost(codes):
        return (gradient(codes) * (codes - objective.ideal / grid.scale)).sum(2)

    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results.append(evolve_codes(start, gradient(start), objective.hessian, grid, 5000, seed=1))
    codes, kept = results[0]
    assert all(torch.equal(codes, other) for other, _ in results)
    torch.testing.assert_close(kept, gradient(codes), atol=1e-2, rtol=1e-3)
    assert (cost(codes) < cost(start)).all() and cost(codes).sum() < 0.7 * cost(start).sum()
    assert codes.min() >= -4 and codes.max() <= 3


def test_both_fits_beat_nearest_rounding_and_keep_the_mean(monkeypatch):
    monkeypatch.setattr(fitting, "WIDE_BLOCK", 70)
    weight, x, y = problem()
    grid = grid_for(weight)
    finest = Grid(torch.zeros_like(grid.scale), grid.low, grid.high)
    nearest = (x @ grid.snap(weight).mT - y).var(1).mean()
    whole = fitting.LayerFitness(weight, moments_of(x, y), ScaleRule(finest)).fit(0)
    for fit, share in (
        (whole, 0.3),
        (fitting.fit_wide_layer(weight, x, y, ScaleRule(finest)), 0.7),
    ):
        errors = x @ (fit.codes * fit.scale).mT + fit.bias.mT - y
        assert errors.var(1).mean() < share * nearest
        assert errors.mean(1).abs().max() < 1e-2


@given(st.integers(1, 5), st.integers(1, 70), st.integers(2, 8))
def test_squared_errors_equal_snapping(count, length, bits):
    torch.manual_seed(length)
    rows, importance = torch.randn(count, length), torch.rand(length)
    grids = Grid.spanning(-torch.rand(3), torch.rand(3) * 3, bits)
    slow = ((grids.snap(rows[..., None]) - rows[..., None]).square() * importance[:, None]).sum(1)
    torch.testing.assert_close(squared_errors(rows, grids, importance), slow, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("signed", [False, True])
def test_range_search_is_close_to_brute_force(bits, signed):
    torch.manual_seed(0)
    values = torch.distributions.Laplace(0.3, 1.0).sample((4, 3000))
    values = values if signed else values.relu()
    summary = Summary(values, values.amin(1), values.amax(1), 3000, torch.ones(4))
    shares = torch.cartesian_prod(*[torch.linspace(0.05, 1, 40)] * 2)
    everything = Grid.spanning(shares[:, 0] * values.min(), shares[:, 1] * values.max(), bits)
    assert search_range(summary, bits)[1] < 1.1 * summary.costs(everything).min()


@given(st.integers(0, 12), st.integers(0, 99))
def test_cheapest_steps_equal_exhaustive_search(budget, seed):
    torch.manual_seed(seed)
    costs = torch.rand(4, 1).double() ** 3 / 4.0 ** torch.arange(4)
    costs[0, 2:] = torch.inf
    steps = cheapest_steps(costs, torch.ones(4), budget)
    options = [s for s in itertools.product(range(4), repeat=4) if sum(s) <= budget]
    assert costs[range(4), steps].sum() == min(costs[range(4), s].sum() for s in options)


def test_equalization_finds_the_closed_form():
    """For one term with q = 2, Cauchy-Schwarz gives c² ∝ b / √a."""
    gain, reach = torch.tensor([1.0, 4, 9, 1]).double(), torch.tensor([1.0, 1, 2, 5]).double()
    factors, left = equalize([Term(gain, reach, 2)], torch.zeros(4))
    best = (reach / gain.sqrt()).sqrt()
    torch.testing.assert_close(factors, (best / best.max()).float(), atol=0.005, rtol=0)
    least = (gain.sqrt() @ reach) ** 2 / (gain.sum() * reach.square().sum())
    assert left == pytest.approx(float(least), 0.01)


def test_tap_emphasis_adds_a_kronecker_term_around_the_trained_weights():
    weight, x, y = problem(inputs=36)
    emphasis = tap_emphasis((3, 3), 4.0)
    plain, smooth = (refit(weight, moments_of(x, y), extra) for extra in (None, emphasis))
    for group in range(2):
        channels = sum(plain.hessian[group, t : t + 4, t : t + 4] for t in range(0, 36, 4)) / 9
        term = torch.kron(emphasis, channels)
        torch.testing.assert_close(smooth.hessian[group], plain.hessian[group] + term)
        wanted = plain.pull[group] + weight[group] @ term
        torch.testing.assert_close(
            smooth.ideal[group] @ smooth.hessian[group], wanted, atol=1e-3, rtol=1e-3
        )


def test_the_extra_code_goes_to_the_longer_tail():
    rows = torch.tensor([[-2.0, -1, 0, 1], [2, 1, 0, -1]]) / 4
    scales, errors = search_scales(rows, *code_limits(torch.full((2, 1), 2)))
    assert scales.ravel().tolist() == [0.25, -0.25] and not errors.any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_tensors_round_as_small_ones_do(layout):
    grid = Grid.spanning(torch.tensor(-1.3), torch.tensor(2.1), 8)
    values = torch.randn(3, 8, 64, 64, generator=torch.Generator().manual_seed(0))
    values[0] = (torch.arange(values[0].numel()).view_as(values[0]) % 300 - 99.5) * grid.scale
    values = values.contiguous(memory_format=layout)
    steps = (values / grid.scale).round().clamp(grid.low, grid.high)
    assert torch.equal(codes := grid.encode(values), (steps - grid.low).to(torch.uint8))
    assert torch.equal(grid.snap(values), steps * grid.scale)
    assert torch.equal(grid.decode(codes), steps * grid.scale) and codes.stride() == values.stride()
    assert torch.equal(grid.snap(values[:, :, ::2, 1:]), (steps * grid.scale)[:, :, ::2, 1:])


def test_a_range_before_a_leaky_relu_serves_what_comes_out():
    values = 10 * torch.randn(4, 20_000, generator=torch.Generator().manual_seed(0)) - 8
    plain = Summary(values, values.amin(1), values.amax(1), 20_000, torch.ones(4))

    def error(summary):
        rounded = search_range(summary, 6)[0].snap(values)
        leaky = torch.nn.functional.leaky_relu
        return (leaky(rounded, 0.05) - leaky(values, 0.05)).square().mean()

    assert error(replace(plain, slope=0.05)) < 0.7 * error(plain)


def test_rare_logits_are_not_shrunk():
    weight, x, y = problem(groups=1, outputs=2, inputs=16)
    y = y - y.mean(1, keepdim=True) + torch.tensor([-5.0, 0])
    noisy = x + 0.5 * x.std(1, keepdim=True) * torch.randn_like(x)
    limits = code_limits(torch.full((1, 2, 1), 8))
    rule = ScaleRule(Grid(torch.full((1, 2, 1), 1e-9), *limits))
    fitness = fitting.LayerFitness(weight, moments_of(noisy, y), rule)
    plain = fitness.fit(0)
    corrected = fitness.unshrunk(plain, y.var(1, correction=0)[..., None], 0, True)

    def slopes(fit):
        got = noisy @ (fit.codes * fit.scale).mT + fit.bias.mT
        torch.testing.assert_close(got.mean(1), y.mean(1), atol=1e-3, rtol=0)
        return (((got - got.mean(1)) * (y - y.mean(1))).mean(1) / y.var(1))[0].tolist()

    assert max(slopes(plain)) < 0.97
    assert slopes(corrected) == pytest.approx([1, slopes(plain)[1]], abs=0.005)
    half = fitness.unshrunk(plain, y.var(1, correction=0)[..., None], 0.5, False)
    assert slopes(half) == pytest.approx([x**0.5 for x in slopes(plain)], abs=0.005)
