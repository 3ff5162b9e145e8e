"""The `TrainState` of a Linen model that holds tables."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax.training import train_state
from jax.typing import ArrayLike

from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.training import applying, pytrees


class TrainState(train_state.TrainState):
    """Extends Flax's `TrainState` to `params` that hold `Tables`, as a model's whole variables do.

    Optax sees only the other leaves. Keep collections that have no gradient, such as batch
    statistics, in a field of their own.

    Attributes:
      step: the number of steps taken, an int32 scalar.
      apply_fn: usually the model's `apply`.
      params: the model's variables, with the collections `"params"` and `"tables"`.
      tx: the optax optimizer of the dense parameters.
      opt_state: its state.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> state = jtbe.linen.TrainState.create(apply_fn=jtbe.lookup, params=tables, tx=optax.sgd(1))
      >>> def loss(params):
      ...     return state.apply_fn(params, {"item": jnp.array([3, 7])})["item"].sum()
      >>> _, grads = jtbe.value_and_grad(loss)(state.params)
      >>> int(state.apply_gradients(grads=grads).step)
      1
    """

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., object],
        params: Any,
        tx: optax.GradientTransformation,
        **kwargs: object,
    ) -> Self:
        """Returns a state at step 0, which has no optax state for the tables.

        Args:
          apply_fn: usually the model's `apply`.
          params: the model's variables, or any other pytree that may hold `Tables`.
          tx: the optax optimizer of the dense parameters.
          **kwargs: the fields that a subclass adds.

        Returns:
          The state, with `opt_state` from `tx.init(jtbe.dense_params(params))`.

        Example:
          >>> specs, sgd = {"item": jtbe.TableSpec(100, 8)}, jtbe.optim.sgd(0.1)
          >>> embed = jtbe.linen.EmbeddingBag(specs, optimizer=sgd)
          >>> variables = embed.init(jax.random.key(0), {"item": jnp.array([3, 7])})
          >>> state = jtbe.linen.TrainState.create(
          ...     apply_fn=embed.apply, params=variables, tx=optax.sgd(0.1)
          ... )
        """
        opt_state = tx.init(pytrees.dense_params(params))
        step = jnp.zeros((), jnp.int32)
        return cls(
            step=step, apply_fn=apply_fn, params=params, tx=tx, opt_state=opt_state, **kwargs
        )

    def apply_gradients(
        self,
        *,
        grads: object,
        sparse: SparseGrad | dict[str, SparseGrad] | None = None,
        skip: ArrayLike | None = None,
        **kwargs: object,
    ) -> Self:
        """Takes the updated tables from the `grads` of `jtbe.value_and_grad`, and runs optax.

        Args:
          grads: from `jtbe.value_and_grad`, or with `sparse` from `jtbe.sparse_value_and_grad`.
          sparse: the tables' gradient from `jtbe.sparse_value_and_grad`. They then step here.
          skip: with `sparse`, a boolean, which may be traced. If it is true, nothing changes.
          **kwargs: other fields to replace.

        Returns:
          The state after one step, with the same shapes.

        Raises:
          ValueError: if `skip`, or the `grads` of `jtbe.sparse_value_and_grad`, come without
            `sparse`, and for whatever `jtbe.apply_gradients` refuses.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
          >>> state = jtbe.linen.TrainState.create(apply_fn=None, params=tables, tx=optax.sgd(1))
          >>> def loss(tables):
          ...     return jtbe.lookup(tables, {"item": jnp.array([3, 7])})["item"].sum()
          >>> value, (grads, sparse) = jtbe.sparse_value_and_grad(loss)(state.params)
          >>> state = state.apply_gradients(grads=grads, sparse=sparse, skip=jnp.isnan(value))
          >>> int(state.step)
          1
        """
        if sparse is not None:
            grads = applying.with_updates(self.params, grads, sparse, skip)
        elif skip is not None or applying.lacks_updates(self.params, grads):
            raise ValueError(
                "to accumulate, clip or skip, pass both results of jtbe.sparse_value_and_grad, as "
                "grads= and sparse=. Otherwise pass the grads of jtbe.value_and_grad alone."
            )
        params, opt_state = applying.apply_gradients(self.tx, self.params, self.opt_state, grads)
        step = self.step + 1
        if skip is not None:
            # The tables have skipped their own step, and a `where` would copy them.
            step, params, opt_state = jax.tree.map(
                lambda old, new: new if pytrees.is_tables(new) else jnp.where(skip, old, new),
                (self.step, self.params, self.opt_state),
                (step, params, opt_state),
                is_leaf=pytrees.is_tables,
            )
        return self.replace(step=step, params=params, opt_state=opt_state, **kwargs)
