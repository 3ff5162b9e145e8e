"""Where an id may lie in a dynamic table. It is a stored format, as is ffi/common/index.h.

Rows form groups of 64 sets of 16. An id may lie in two sets of one group. The functions here take
and give uint32 arrays, of NumPy or of JAX.
"""

from typing import Any, NamedTuple

import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.row_random import mix

SET_ROWS = abi.SET_ROWS
SETS_PER_GROUP = abi.SETS_PER_GROUP
GROUP_ROWS = SET_ROWS * SETS_PER_GROUP

# Both words of padding, and of the id of an empty row.
NO_WORD = np.uint32(2**32 - 1)
NO_ID = np.uint64(2**64 - 1)


class IdHash(NamedTuple):
    """The two hashes of some ids, from which their places follow."""

    a: Any
    b: Any

    @classmethod
    def of(cls, high: Any, low: Any) -> "IdHash":
        a = mix(low ^ mix(high + np.uint32(0x9E3779B9)))
        return cls(a, mix(high ^ mix(a + np.uint32(0x7F4A7C15))))

    def group(self, groups: Any) -> Any:
        """Returns each id's group, in a table that has so many."""
        return self.a % groups

    def sets(self) -> tuple[Any, Any]:
        """Returns each id's two sets in its group."""
        first = self.b % SETS_PER_GROUP
        return first, first ^ (1 + self.b // SETS_PER_GROUP % (SETS_PER_GROUP - 1))


def split(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the high and the low words of 64-bit integers on the host."""
    return np.asarray(ids >> 32).astype(np.uint32), ids.astype(np.uint32)


def join(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Returns the uint64 integers that have these words, on the host."""
    return np.asarray(high.astype(np.uint64) << np.uint64(32) | low)


def misplaced(ids: np.ndarray) -> np.ndarray:
    """Returns those of a table's uint64 ids `[rows]` that no lookup could find in their rows."""
    rows = np.flatnonzero(ids != NO_ID)
    held = ids[rows]
    hashes = IdHash.of(*split(held))
    first, second = hashes.sets()
    its_set = rows // SET_ROWS % SETS_PER_GROUP
    is_in_group = hashes.group(len(ids) // GROUP_ROWS) == rows // GROUP_ROWS
    is_home = is_in_group & ((its_set == first) | (its_set == second))
    in_order = np.sort(held)
    return np.concatenate([held[~is_home], in_order[1:][in_order[1:] == in_order[:-1]]])
