"""The sentinel, by which both `EmbeddingBag`s refuse a gradient that would not train their tables.

A sentinel is a module's one dense parameter, and is always zero. `nnx.grad`, or `jax.grad` over
Linen's "params", differentiates it but not the tables. That is how a lookup can tell that they are
about to be left untrained.
"""

import jax
import jax.numpy as jnp

from jtbe._src.inputs.csr import Inputs
from jtbe._src.ops import functional
from jtbe._src.tables.pytree import Tables


def new_sentinel() -> jax.Array:
    """Returns the value of a module's sentinel, a float32 scalar."""
    return jnp.zeros((), jnp.float32)


def lookup(tables: Tables, inputs: Inputs, sentinel: jax.Array) -> functional.Output:
    """Looks up a module's tables. Its sentinel guards them unless none of them trains."""
    # A restore may leave something else in the module's variable, which the lookup then refuses.
    trains = isinstance(tables, Tables) and tables.layout.trainable
    return functional.guarded_lookup(tables, inputs, sentinel if trains else None)
