"""Large outputs reuse the memory of freed ones, and are otherwise like any array."""

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from numpy.testing import assert_array_equal


@pytest.fixture(scope="module")
def negate(build_graphs):
    return build_graphs({"negate": lambda g: g.Neg(g.input("n"))})["negate"]


def test_only_freed_memory_is_used_again(negate):
    x = np.arange(2**20, dtype="float32")
    [kept], [dropped] = negate(x), negate(x + 1)
    address = dropped.ctypes.data
    del dropped
    [new] = negate(x + 2)
    assert new.ctypes.data == address
    assert address % 64 == 0
    assert_array_equal(kept, -x)
    assert_array_equal(new, -x - 2)


def test_an_output_owns_its_memory_and_can_be_resized(negate):
    x = np.arange(2**16, dtype="float32")
    [y] = negate(x)
    y.resize(2**18, refcheck=False)
    assert_array_equal(y, np.pad(-x, (0, 3 * 2**16)))
    assert get_handler_name(y) == "kernelyard"
    assert get_handler_name(np.empty(2**20)) == "default_allocator"


def test_a_failed_allocation_leaves_numpy_as_it_was(build_graphs):
    program = build_graphs({"huge": lambda g: g.BroadcastTo(g.input(1), shape=[2**45])})["huge"]
    with pytest.raises(MemoryError):
        program(np.ones(1, "float32"))
    assert get_handler_name() == "default_allocator"
