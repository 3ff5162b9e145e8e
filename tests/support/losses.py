"""Losses that read the table "t" in many ways, and a train step that takes any of them."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtbe

IDS = np.array([0], np.int32)


ON, OFF = jnp.array(True), jnp.array(False)


def read(tables, ids=IDS):
    """Returns the sum of the rows that one lookup reads."""
    return jtbe.lookup(tables, {"t": ids})["t"].sum()


def twice(loss):
    """Returns a loss that calls `loss` twice, and has three times its gradient."""
    return lambda t: loss(t) + 2 * loss(t)


def scanned(t):
    """Reads row 0 in each of a scan's three turns."""
    return jax.lax.scan(lambda c, ids: (c + read(t, ids), c), 0.0, jnp.zeros((3, 1), int))[0]


def nested(t):
    """Reads row 0 in a vmap, in a remat, in a cond, in a reversed scan."""

    def body(carry, x):
        ids, on = x
        branch = jax.checkpoint(lambda: jax.vmap(lambda i: read(t, i))(ids).sum())
        return carry * 2 + jax.lax.cond(on, branch, lambda: 0.0), None

    xs = jnp.zeros((3, 2, 1), int), jnp.array([True, False, True])
    return jax.lax.scan(body, 0.0, xs, reverse=True)[0]


# Each loss, and the gradient that it gives row 0. Only the first is safe under plain jax.grad.
LOSSES = {
    "one lookup": (read, 1),
    "two lookups": (twice(read), 3),
    "no lookup": (lambda t: 0.0, None),
    "unused": (lambda t: [read(t), 0.0][1], None),
    "stop_gradient": (lambda t: jax.lax.stop_gradient(read(t)), None),
    "branch taken": (lambda t: jax.lax.cond(ON, read, lambda t: 0.0, t), 1),
    "branch not taken": (lambda t: jax.lax.cond(OFF, read, lambda t: 0.0, t), None),
    "both branches": (lambda t: jax.lax.cond(OFF, read, twice(read), t), 3),
    "l2 penalty": (lambda t: read(t) + sum((x**2).sum() for x in jax.tree.leaves(t)), 1),
    "remat": (jax.checkpoint(read), 1),
    "remat twice": (twice(jax.checkpoint(read)), 3),
    "inner jit": (jax.jit(read), 1),
    "inner jit twice": (twice(jax.jit(read)), 3),
    "vmap": (lambda t: jax.vmap(lambda ids: read(t, ids))(jnp.zeros((2, 1), int)).sum(), 2),
    "vmap after": (lambda t: jax.vmap(lambda x: x * read(t))(jnp.arange(3.0)).sum(), 3),
    "scan": (scanned, 3),
    "all nested": (nested, 10),
}


MODES = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def train(loss, tables, tx=optax.sgd(1), edit=lambda grads: grads):  # noqa: B008
    """Returns the parameters after one step, whose gradients pass through `edit`."""
    _, grads = jtbe.value_and_grad(loss)(tables)
    return jtbe.apply_gradients(tx, tables, tx.init(jtbe.dense_params(tables)), edit(grads))[0]


@contextlib.contextmanager
def remat3():
    """Makes `jax.checkpoint` and `checkpoint_name` use JAX's next implementation."""
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        yield
    finally:
        jax.config.update("jax_remat3", before)
