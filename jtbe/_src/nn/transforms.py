"""`value_and_grad` and `sparse_value_and_grad`. `training/transforms.py` does their work.

They stand in this package because they take NNX models as well as plain pytrees.
"""

import functools
from collections.abc import Callable
from typing import Any

from jtbe._src.nn import nnx_arguments
from jtbe._src.training import transforms


def value_and_grad(loss_fn: Callable[..., object], has_aux: bool = False) -> Callable[..., Any]:
    """Differentiates a loss by its first argument, and takes the step of the tables in it.

    It is like `jax.value_and_grad`. The gradients of all the loss's lookups are gathered into one
    fused update. The loss is traced, as under `jax.jit`. It may stop the tables' gradient or cast
    them, and any other change to their leaves before a lookup raises.

    Args:
      loss_fn: a function that returns a scalar. Its first argument is an NNX model that holds a
        `jtbe.EmbeddingBag`, or any pytree that holds `Tables`, such as a Linen model's variables.
      has_aux: whether `loss_fn` returns `(loss, aux)`.

    Returns:
      A function with the arguments of `loss_fn`, which returns `(value, grads)`. `value` is what
      `loss_fn` returns, and each dense gradient has its parameter's shape. An NNX model has its
      tables written back, and `grads` holds its `nnx.Param`s, for a stock `nnx.Optimizer`. For any
      other pytree, `grads` holds an opaque updated table in place of each `Tables`, for
      `jtbe.apply_gradients`.

    Raises:
      ValueError: from that function, if the first argument holds no tables, or if the loss changes
        them, looks them up only through a closure, or looks them up in a `while_loop`.
      TypeError: from that function, if the first argument holds something that it cannot train.

    Example:
      >>> specs, sgd = {"item": jtbe.TableSpec(100, 8)}, jtbe.optim.sgd(0.1)
      >>> model = jtbe.EmbeddingBag(specs, optimizer=sgd, rngs=nnx.Rngs(0))
      >>> optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
      >>> def loss_fn(model, ids):
      ...     return model({"item": ids})["item"].sum()
      >>> @nnx.jit(donate_argnums=(0, 1))
      ... def train_step(model, optimizer, ids):
      ...     loss, grads = jtbe.value_and_grad(loss_fn)(model, ids)
      ...     optimizer.update(model, grads)
      ...     return loss
      >>> loss = train_step(model, optimizer, jnp.array([3, 7]))
      >>> model.tables.state_dict()["step"]
      1
    """

    @functools.wraps(loss_fn)
    def wrapped(first: object, /, *args: object, **kwargs: object) -> tuple[Any, Any]:
        arguments = nnx_arguments.split(first, args, kwargs)
        return transforms.value_and_grad(loss_fn, has_aux, arguments)

    return wrapped


def sparse_value_and_grad(
    loss_fn: Callable[..., object], has_aux: bool = False
) -> Callable[..., Any]:
    """Does `jtbe.value_and_grad` without the update, so that you can accumulate, clip or skip it.

    Args:
      loss_fn: as for `jtbe.value_and_grad`.
      has_aux: whether `loss_fn` returns `(loss, aux)`.

    Returns:
      A function with the arguments of `loss_fn`, which returns `(value, (grads, sparse))`. `grads`
      has the dense gradients in their parameters' shapes, with None in place of each `Tables` of a
      plain pytree. `sparse` is a `SparseGrad` for `jtbe.update`. If the first argument holds
      several `Tables`, it is a dict of them by path, such as `"user_tower/embed/state"`.

    Raises:
      ValueError: from that function, as for `jtbe.value_and_grad`.
      TypeError: from that function, as for `jtbe.value_and_grad`.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> def loss_fn(tables, ids):
      ...     return jtbe.lookup(tables, {"item": ids})["item"].sum()
      >>> _, (_, sparse) = jtbe.sparse_value_and_grad(loss_fn)(tables, jnp.array([3, 7]))
      >>> norm = jtbe.global_norm(sparse)
      >>> float(norm)
      4.0
      >>> tables = jtbe.update(tables, sparse / norm)
    """

    @functools.wraps(loss_fn)
    def wrapped(first: object, /, *args: object, **kwargs: object) -> tuple[Any, Any]:
        arguments = nnx_arguments.split(first, args, kwargs)
        return transforms.sparse_value_and_grad(loss_fn, has_aux, arguments)

    return wrapped
