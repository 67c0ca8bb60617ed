import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qdq import (
    REACHES,
    STYLES,
    assert_all_equal,
    built,
    check_accumulators,
    drawn,
    grid,
    layer,
    native,
    pair,
)

from halfbyte.engine.kernels import direct


@settings(max_examples=60)
@given(st.data(), st.integers(1, 70), st.integers(1, 40), st.integers(1, 3), pair(1, 4), REACHES)
def test_direct_accumulators(data, outputs, inputs, groups, kernel, reach):
    steps = data.draw(pair(1, 3)), data.draw(pair(1, 2))
    bits = data.draw(st.sampled_from([2, 6, 8, 8]))
    check_accumulators(data, (outputs * groups, inputs, *kernel), groups, *steps, bits, reach)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 70), pair(1, 3), REACHES, STYLES)
def test_dense_accumulators_from_packed_weights(images, channels, outputs, sides, reach, style):
    rng = np.random.default_rng(outputs)
    x = drawn(rng, -3, 252, (images, channels, *sides), style)
    codes = drawn(rng, *reach, (outputs, x[0].size), style)
    grids = {"a": grid(1, 3), "f": grid(1, 3)}
    model = built("f = Flatten(a) y = Gemm<transB=1>(f)", grids, {"y": layer(codes, bias=5)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(direct, "_LEAST_PACKED_WEIGHTS", 0)
        got = native(model, x.astype("f4"))[0]
    assert_all_equal(got, x.reshape(images, -1) @ codes.T + 5)
