"""The tables of a stack that one device holds rows of."""

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import find_last
from jtbe._src.layout.structure import Stack
from jtbe._src.mesh import spmd


class Members:
    """The tables of a stack that this device has a share of, in the order of their rows.

    All devices run one program, so an owner with fewer tables repeats its first, with no rows.

    Attributes:
      owner: this device's index along the owner axes.
      by_owner: `[owners, members]`, each member's place among the stack's tables.
      places: `[members]`, this device's row of that.
      first_rows: `[members]`, where each starts in this device's arrays.
    """

    def __init__(self, stack: Stack) -> None:
        self.owner = spmd.index(stack.placement.owner_axes)
        owned: list[list[int]] = [[] for _ in range(stack.placement.owners)]
        for place, table in enumerate(stack.tables):
            owned[table.owner].append(place)
        self.by_owner = np.zeros((len(owned), max(map(len, owned))), np.int32)
        first_rows = np.full_like(self.by_owner, stack.local.rows)
        for owner, places in enumerate(owned):
            self.by_owner[owner] = places[0] if places else 0
            self.by_owner[owner, : len(places)] = places
            first_rows[owner, : len(places)] = [stack.tables[place].first_row for place in places]
        self.places = self.of_this_owner(self.by_owner)
        self.first_rows = self.of_this_owner(first_rows)

    def of_this_owner(self, by_owner: np.ndarray) -> jax.Array:
        """Returns this device's entry of an array `[owners, ...]`."""
        return jnp.asarray(by_owner)[self.owner]

    def find(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the place in the stack of each row's table, and the row's number in its shard."""
        member = find_last(self.first_rows, rows)
        return self.places[member], rows - self.first_rows[member]
