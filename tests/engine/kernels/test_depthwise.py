from hypothesis import given
from hypothesis import strategies as st
from qdq import REACHES, check_accumulators, pair


@given(st.data(), st.integers(2, 70), pair(1, 7), st.integers(2, 8), REACHES)
def test_depthwise_accumulators(data, channels, kernel, bits, reach):
    steps = data.draw(pair(1, 2)), data.draw(pair(1, 2))
    assert "depthwise" in check_accumulators(
        data, (channels, 1, *kernel), channels, *steps, bits, reach
    )
