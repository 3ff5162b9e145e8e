"""Makes XLA run one operation after another that it takes no value from.

XLA updates a table in place only if every read of the old table comes before the write. It sees
that order only in the flow of data, and otherwise it copies the table. So a write takes a token
that was computed from the reads. A check of bad ids is kept ahead of a lookup in the same way.

`jax.lax.optimization_barrier` does not serve. It holds back XLA's rewrites, but on JAX 0.10.2 a
step that is ordered by nothing else still copies its table.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jtbe._src.base.types import Array, Token


def no_token() -> Token:
    """Returns a token that waits for nothing, `[1]`."""
    return jnp.zeros(1, jnp.float32)


def token_of(arrays: Iterable[jax.Array]) -> Token:
    """Returns a token `[1]` that cannot be computed before every element of the arrays."""
    has_zeros = [(array == 0).any() for array in arrays]
    if not has_zeros:
        return no_token()
    return jnp.stack(has_zeros).sum(dtype=jnp.float32, keepdims=True)


@jax.jit
def token_of_results(tree: object) -> Token:
    """Returns a scalar token that cannot be computed before the arrays of a pytree.

    It reads one element of each, which is enough for arrays that XLA has to compute in any case.
    """
    samples = []
    for array in jax.tree.leaves(tree):
        if jnp.issubdtype(array.dtype, jax.dtypes.extended):
            continue
        # An array whose type is sharded cannot be sliced.
        is_sharded = any(jax.typeof(array).sharding.spec)
        samples.append(array if is_sharded else array[tuple(slice(1) for _ in array.shape)])
    return token_of(samples).sum()


def after(token: Array, value: Array) -> jax.Array:
    """Returns `value`, which now cannot be computed before `token`.

    Args:
      token: a token, or any other array. It may hold anything: users scale a gradient's leaves.
      value: a small array that the later operation needs, such as its ids.
    """
    # No number is both, but XLA does not work that out.
    never = ((token < 0) & (token > 0)).any()
    return jnp.where(never, jnp.zeros_like(value), value)
