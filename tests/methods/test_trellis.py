"""Trellis coding against slow, obvious searches, and against the uniform grid."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.format.trellis import Trellis, subsets_along
from halfbyte.methods import fitting
from halfbyte.methods.allocation import Option, cheapest_options
from halfbyte.methods.grid import Grid, code_limits
from halfbyte.methods.levels import expected_errors, warp_for, warped_levels
from halfbyte.methods.moments import MomentSums
from halfbyte.methods.rounding import refit
from halfbyte.methods.scales import ScaleRule
from halfbyte.methods.trellis_coding import TrellisCoder, TrellisRule
from halfbyte.methods.viterbi import FREE, best_path

ROWS = 10
PATHS = np.array(list(itertools.product((0, 1), repeat=8 + ROWS)), np.uint8)
SUBSETS = subsets_along(PATHS)[:, 8:]
ENDS = np.packbits(PATHS[:, :8], 1)[:, 0], np.packbits(PATHS[:, -8:], 1)[:, 0]


@given(st.integers(0, 99), *[st.just(FREE) | st.integers(0, 255)] * 2)
def test_the_path_is_the_best_of_all(seed, first, last):
    errors = np.random.default_rng(seed).random((ROWS, 8), "f4")
    allowed = ((first == FREE) | (ENDS[0] == first)) & ((last == FREE) | (ENDS[1] == last))
    totals = errors[np.arange(ROWS), SUBSETS[allowed]].sum(1)
    ends, windows = np.array([first, last]), np.empty(ROWS, np.int64)
    best_path(errors, ends, windows)
    path = np.array([*np.unpackbits(np.uint8(ends[0])), *windows % 2], np.uint8)
    assert errors[np.arange(ROWS), subsets_along(path)[8:]].sum() == pytest.approx(totals.min())
    assert ends[1] == np.packbits(path[-8:])[0]
    assert first in (FREE, ends[0]) and last in (FREE, ends[1])


def problem(groups=1, outputs=64, inputs=150, weight=None):
    torch.manual_seed(0)
    mixing = torch.randn(groups, inputs, inputs) * torch.linspace(1, 0.3, inputs)[:, None]
    x = torch.randn(groups, 3000, inputs) @ mixing + 5
    if weight is None:
        weight = torch.distributions.StudentT(6).sample((groups, outputs, inputs))
    return weight, x, x @ weight.mT + 1


def moments_of(x, y):
    sums = MomentSums()
    sums.add(x.clone(), y.clone())
    return sums.moments()


def rules(weight, widths, largest=63):
    bits = torch.tensor(widths).repeat(weight[..., 0].numel() // len(widths))
    bits = bits.view(*weight.shape[:2], 1)
    places = np.random.default_rng(0).permutation(weight.shape[2])
    levels = warped_levels(largest, max(widths), warp_for(weight))
    finest = Grid(torch.full(bits.shape, 1e-9), *code_limits(bits))
    return ScaleRule(finest), TrellisRule(bits, places, levels, largest)


def error(fit, x, y):
    return float((x @ (fit.codes * fit.scale).mT + fit.bias.mT - y).square().mean())


def assert_decodes(fit, rule):
    def in_file(array):
        return np.asarray(array).reshape(-1, len(rule.places))[:, rule.places.argsort()]

    trellis = Trellis(fit.trellis.levels, in_file(fit.trellis.symbols))
    np.testing.assert_array_equal(trellis.codes(), in_file(fit.codes))
    assert not trellis.path[-8:].any() and np.abs(trellis.levels).max() <= rule.largest
    count = 2 ** (rule.bits.view(-1, 1).numpy() - 1)
    assert ((trellis.slots - count % 32) // count == 0).all()


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    ("widths", "largest", "share"),
    [
        ([2], 63, 0.8),
        ([3], 63, 0.7),
        ([4], 63, 0.6),
        ([6], 63, 0.6),
        ([3, 4, 5, 2], 63, 0.6),
        ([4], 14, 0.75),
    ],
)
def test_a_trellis_decodes_to_its_codes_and_beats_the_uniform_grid(groups, widths, largest, share):
    weight, x, y = problem(groups, 64 // groups)
    rule, trellis = rules(weight, widths, largest)
    uniform = fitting.LayerFitness(weight, moments_of(x, y), rule).fit(0, effort=8)
    coded = fitting.LayerFitness(weight, moments_of(x, y), rule, trellis=trellis).fit(0)
    assert_decodes(coded, trellis)
    assert error(coded, x, y) < share * error(uniform, x, y)


def test_the_costs_are_the_exact_errors_and_as_expected():
    weight, x, y = problem()
    rule, trellis = rules(weight, [4])
    objective = refit(weight, moments_of(x, y), one_order=True)
    coder = TrellisCoder(trellis, objective.ideal, rule.finest.scale, None)
    codes, costs = coder.code(objective)
    errors = codes * coder.scale - objective.ideal
    exact = (errors @ objective.hessian * errors).sum(2, True)
    torch.testing.assert_close(costs, exact, rtol=1e-3, atol=0)
    pivots = objective.factor.diagonal(dim1=1, dim2=2).square().mean()
    assert 0.7 < costs.sum() / (expected_errors(weight[0], 4, 63).sum() * pivots) < 1.1


def test_sensitive_channels_get_the_smaller_errors():
    weight, x, y = problem()
    rule, trellis = rules(weight, [3])
    rule = replace(rule, sensitivity=torch.tensor([1.0, 4.0]).repeat(32))
    fit = fitting.LayerFitness(weight, moments_of(x, y), rule, trellis=trellis).fit(0)
    errors = (x @ (fit.codes * fit.scale).mT - y).var(1)[0]
    assert errors[1::2].sum() < 0.6 * errors[::2].sum()


def test_fitted_levels_lower_the_error():
    weight, x, y = problem(outputs=128)
    rule, stock = rules(weight, [2])
    plain, fitted = (
        fitting.LayerFitness(weight, moments_of(x, y), rule, trellis=trellis).fit(0)
        for trellis in (stock, replace(stock, owns=True))
    )
    assert_decodes(fitted, stock)
    assert error(fitted, x, y) < 0.97 * error(plain, x, y)


def test_a_uniform_grid_is_taken_where_it_measures_better():
    torch.manual_seed(0)
    even, heavy = problem(weight=torch.randint(-8, 8, (1, 32, 150)).float()), problem(outputs=32)
    for (weight, x, y), coded in ((even, False), (heavy, True)):
        rule, trellis = rules(weight, [4])
        either = replace(trellis, or_uniform=True)
        fit = fitting.LayerFitness(weight, moments_of(x, y), rule, trellis=either).fit(0, effort=8)
        assert (fit.trellis is not None) == coded


def test_a_wide_layer_is_coded_block_by_block(monkeypatch):
    monkeypatch.setattr(fitting, "WIDE_BLOCK", 70)
    weight, x, y = problem()
    rule, trellis = rules(weight, [4])
    coded = fitting.fit_wide_layer(weight, x, y, rule, trellis=trellis)
    assert_decodes(coded, trellis)
    assert error(coded, x, y) < 0.6 * error(fitting.fit_wide_layer(weight, x, y, rule), x, y)


def test_an_option_is_taken_only_where_it_is_worth_its_overhead():
    def menu(size):
        costs = size * 4.0 ** -torch.arange(5.0).double()[None]
        return [Option(costs, size, 0), Option(costs / 2, size, 1000)]

    # Halving the error is worth half a bit for each weight.
    assert cheapest_options([menu(500), menu(50_000)], budget=2 * 52_000) == [0, 1]
