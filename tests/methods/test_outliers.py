import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.methods.outliers import Strays, tame_range


@given(st.integers(0, 1000), st.integers(0, 5))
def test_the_tame_range_is_what_small_steps_reach(seed, few):
    values = np.random.default_rng(seed).standard_cauchy((24, 3)) ** 3
    ends = tame_range(values, values, Strays(3, few, 1))
    for column, found in zip(values.T, ends.T, strict=True):
        kept = sorted(column)[few : len(column) - few]
        for _ in column:
            reach = 3 * (max(kept) - min(kept))
            kept = [x for x in column if min(kept) - reach <= x <= max(kept) + reach]
        assert found.tolist() == [min(kept), max(kept)]


def test_rare_events_in_a_constant_channel_are_not_wild():
    flags = np.zeros((32, 1))
    flags[3] = 1
    assert tame_range(flags, flags, Strays(3, 2, 16)).tolist() == [[0], [1]]
