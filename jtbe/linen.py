"""Flax Linen: an `EmbeddingBag`, and a `TrainState` that trains it.

Example:
  >>> embed = jtbe.linen.EmbeddingBag(
  ...     {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.rowwise_adagrad(0.05)
  ... )
  >>> ids = {"item": jnp.array([3, 7])}
  >>> state = jtbe.linen.TrainState.create(
  ...     apply_fn=embed.apply, params=embed.init(jax.random.key(0), ids), tx=optax.adam(1e-3)
  ... )
  >>> @jax.jit(donate_argnums=0)
  ... def train_step(state, ids):
  ...     def loss(variables):
  ...         return state.apply_fn(variables, ids)["item"].sum()
  ...     _, grads = jtbe.value_and_grad(loss)(state.params)
  ...     return state.apply_gradients(grads=grads)
  >>> state = train_step(state, ids)
"""

from jtbe._src.nn.linen_module import EmbeddingBag
from jtbe._src.nn.linen_train_state import TrainState

__all__ = ["EmbeddingBag", "TrainState"]
