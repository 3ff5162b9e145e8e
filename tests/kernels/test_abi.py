"""Python knows all that the C++ kernels describe, and fills their structs by name."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jtbe._src.base import abi
from jtbe._src.formats import packing, row_formats
from jtbe._src.layout import specs

# Its fields lie in another order than they are named in, and one is an array.
SHUFFLED = abi.Struct(
    np.dtype({"names": ["a", "b", "c"], "formats": ["i4", "(2,)u4", "f4"], "offsets": [12, 4, 0]})
)


def test_python_has_a_name_for_every_format_and_pooling():
    packed = [kind.stored_as for kind in packing.KINDS.values()]
    assert set(abi.FORMAT.names) == {*row_formats.TRAINABLE, *packed}
    assert set(abi.POOLING.names) == {pooling or "none" for pooling in specs.POOLINGS}


def test_values_that_are_stored_stay_as_they_are():
    """An optimizer's settings hold a rate mode's number, and a cache's arrays have the ways."""
    assert abi.RATE_MODE.names[:4] == ("equal", "tail_increase", "tail_decrease", "counter_sgd")
    assert abi.WAYS == 32
    assert abi.COUNTER_DIGITS == 3


def test_fields_go_where_the_layout_puts_them():
    one = np.float32(1).view(np.uint32)
    rows = SHUFFLED.pack(2, a=[-1, 5], b=[[1, 2], [3, 4]], c=1.0)
    assert_array_equal(rows, [[one, 1, 2, 2**32 - 1], [one, 3, 4, 5]])

    @jax.jit
    def replace_and_read(b):
        replaced = SHUFFLED.with_traced(rows, b=b)
        return replaced, SHUFFLED.read(replaced, "a"), SHUFFLED.read(replaced, "c")

    replaced, a, c = replace_and_read(np.uint32([[6, 7], [8, 9]]))
    assert_array_equal(replaced, [[one, 6, 7, 2**32 - 1], [one, 8, 9, 5]])
    assert_array_equal(a, [[-1], [5]])
    assert_array_equal(c, [[1.0], [1.0]])


@pytest.mark.parametrize("names", ["ab", "abcd"])
def test_a_struct_takes_exactly_its_fields(names):
    """So a field that is added in C++ fails every call until Python gives it."""
    with pytest.raises(TypeError, match="the struct has the fields"):
        SHUFFLED.pack(1, **dict.fromkeys(names, 0))
