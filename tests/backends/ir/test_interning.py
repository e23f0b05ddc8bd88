"""Equal dynamic sizes are one object, however they were made."""

import copy
import gc
import pickle
import weakref

from kernelyard.backends.ir.sizes import Dynamic, Symbol, derive, resolve, symbol


def test_equal_sizes_are_identical():
    size = derive("max", symbol("a") * 2 * symbol("b") + 1, 3)
    again = derive("max", 1 + symbol("b") * (2 * symbol("a")), 3)
    assert size is again is copy.deepcopy(size) is pickle.loads(pickle.dumps(size))


def test_a_stored_size_cannot_change_the_meaning_of_another_with_its_spelling():
    forged = Dynamic(1, (Symbol("min(k, 5)", "max", (symbol("k"), 5)),))
    assert [resolve(it, {"k": 9}) for it in (forged, derive("min", symbol("k"), 5))] == [9, 5]


def test_a_size_that_nothing_uses_is_freed():
    held = weakref.ref(symbol("used_only_here"))
    gc.collect()
    assert held() is None
