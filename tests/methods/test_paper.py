"""Banner et al.'s three methods."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.methods.aciq import aciq_range, optimal_alpha
from halfbyte.methods.allocation import allocate_bits
from halfbyte.methods.correction import correct_moments
from halfbyte.methods.grid import Grid

PUBLISHED = {
    "laplace": [1.86, 2.83, 3.89, 5.03, 6.20, 7.41, 8.64, 9.89],
    "gauss": [1.24, 1.71, 2.15, 2.55, 2.93, 3.28, 3.61, 3.92],
}


def draw(distribution, count=200_000):
    torch.manual_seed(0)
    laplace = torch.distributions.Laplace(0.0, 1.0)
    return laplace.sample((count,)) if distribution == "laplace" else torch.randn(count)


def binned_error(values, least, most, bins):
    """The paper's quantizer: clip, then take the middle of one of equal bins."""
    width = (most - least) / bins
    index = ((values - least) / width).floor().clamp(0, bins - 1)
    return float((least + (index + 0.5) * width - values).square().mean())


@pytest.mark.parametrize("distribution", PUBLISHED)
def test_constants_match_the_published_table(distribution):
    solved = [optimal_alpha(bits, distribution) for bits in range(1, 9)]
    assert solved == pytest.approx(PUBLISHED[distribution], abs=0.01)
    assert optimal_alpha(4, distribution, relu=True) == solved[4]


@pytest.mark.parametrize("distribution", PUBLISHED)
@pytest.mark.parametrize("bits", [3, 4, 5])
@pytest.mark.parametrize("relu", [False, True])
def test_alpha_is_as_good_as_brute_force(distribution, bits, relu):
    values = 3 * draw(distribution)
    seen = values[values > 0] if relu else values
    errors = [binned_error(seen, 0 if relu else -a, a, 2**bits) for a in torch.arange(3, 30, 0.2)]
    assert binned_error(seen, *aciq_range(values, bits, distribution, relu), 2**bits) < 1.05 * min(
        errors
    )


@pytest.mark.parametrize("distribution", PUBLISHED)
def test_the_better_fit_is_chosen(distribution):
    values = draw(distribution) + 1
    assert aciq_range(values, 4) == aciq_range(values, 4, distribution)


def test_two_channels_have_least_error_where_the_rule_says():
    """The paper's synthetic experiment: sweep the split of 64 bins between two channels."""
    for ratio in (1, 2, 8):
        narrow, wide = draw("gauss", 50_000), ratio * draw("gauss", 50_000)
        errors = {
            bins: binned_error(narrow, -4, 4, bins)
            + binned_error(wide, -4 * ratio, 4 * ratio, 64 - bins)
            for bins in range(2, 63)
        }
        assert min(errors, key=errors.get) == pytest.approx(64 / (1 + ratio ** (2 / 3)), abs=1)
    assert allocate_bits(torch.tensor([1.0, 8.0]), 4).tolist() == [3, 5]


@given(st.lists(st.floats(0, 1e4, width=32), min_size=1, max_size=40), st.integers(2, 8))
def test_allocation_spends_the_budget_exactly_and_follows_the_rule(ranges, bits):
    ranges = torch.tensor(ranges)
    widths = allocate_bits(ranges, bits)
    assert widths.sum() == bits * len(ranges)
    assert widths.min() >= 2 and widths.max() <= 8
    free = (widths > 2) & (widths < 8) & (ranges > 1e-20)
    if free.any():  # One constant c makes every unclamped width round(⅔·log2 α + c).
        gaps = widths[free] - 2 / 3 * ranges[free].log2()
        assert gaps.max() - gaps.min() <= 1 + 1e-4


def test_correction_restores_mean_and_variance():
    weight = draw("laplace", 600).view(6, 100) + 0.3
    weight[0] = 0
    rounded = Grid.spanning(weight.amin(1, True), weight.amax(1, True), 2).snap(weight)
    gain, shift = correct_moments(weight, rounded)
    corrected = gain[:, None] * rounded + shift[:, None]
    torch.testing.assert_close(corrected.mean(1), weight.mean(1))
    torch.testing.assert_close(corrected.std(1), weight.std(1))
