"""What `Tables.stats` reports of dynamic tables. Each is an exact counter for every table."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jtbe._src.base import exact_counter
from jtbe._src.kernels import policies

# The ids that a table holds. It is kept up to date, so that asking for it takes no collective.
SIZE = "size"
KINDS = (SIZE, *policies.COUNTERS)

Counters = Mapping[str, jax.Array]


def sizes(counters: Counters) -> jax.Array:
    """Returns each table's size, int32 `[tables]`."""
    return exact_counter.saturated(counters[SIZE])


def with_sizes(new: jax.Array) -> dict[str, jax.Array]:
    """Returns the counter of these sizes, int32 `[tables]`."""
    return {SIZE: exact_counter.add(exact_counter.zeros(len(new)), jnp.asarray(new))}


def after_claim(counters: Counters, counted: jax.Array) -> dict[str, jax.Array]:
    """Returns the counters of `KINDS`, given what a claim has counted, `[tables, 5]`."""
    counters = jax.lax.stop_gradient(counters)
    added = dict(zip(policies.COUNTERS, counted.T, strict=True))
    result = {kind: exact_counter.add(counters[kind], column) for kind, column in added.items()}
    return result | with_sizes(sizes(counters) + added["inserted"] - added["evicted"])
