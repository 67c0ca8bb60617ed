import numpy as np

from halfbyte._support.spill import MemoryBudget, SpillBuffer


def test_arrays_beyond_the_budget_come_back_from_disk_in_their_layout():
    budget = MemoryBudget(1000)
    buffer = SpillBuffer(budget)
    arrays = [np.arange(120.0).reshape(2, 3, 4, 5).transpose(0, 3, 1, 2) + i for i in range(4)]
    for array in arrays:
        buffer.append(array)
    assert budget.free == 40
    for got, array in zip(buffer, arrays, strict=True):
        np.testing.assert_array_equal(got, array)
        assert got.strides == array.strides
    del buffer
    assert budget.free == 1000
