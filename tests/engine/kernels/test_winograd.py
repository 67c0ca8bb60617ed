import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qdq import (
    REACHES,
    assert_all_equal,
    built,
    check_accumulators,
    grid,
    layer,
    native,
)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 70), st.integers(16, 150), st.integers(2, 7), REACHES)
def test_winograd_accumulators(data, outputs, inputs, bits, reach):
    shape = outputs, inputs, 3, 3
    kernels = check_accumulators(data, shape, 1, [1, 1], [1, 1], bits, reach, least=4)
    if reach[1] <= 14:  # Of wider codes, only some fit once transformed.
        assert kernels == {"quantize", "Winograd" if bits <= 6 else "direct"}


@pytest.mark.parametrize(("bits", "code", "wanted"), [(6, 14, True), (7, 1, False), (6, 15, False)])
def test_winograd_is_used_only_where_it_is_proved(bits, code, wanted):
    grids = {"a": grid(1, 0, bits), "y": grid(4096)}
    model = built("y = Conv(a)", grids, {"y": layer(np.full((8, 32, 3, 3), code))})
    got, kernels = native(model, np.full((1, 32, 6, 6), 63, "f4"))
    assert ("Winograd" in kernels) == wanted
    assert_all_equal(got, 4096 * round(63 * 288 * code / 4096))
