"""Exports a function as a server would load it."""

import jax


def exported(fn, *args):
    """Returns `fn` exported for every platform, taking the leaves of `args` and giving leaves."""
    leaves, tree = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(fn(*tree.unflatten(leaves))))
    result = jax.export.export(flat, platforms=["cpu", "cuda", "tpu"])(*leaves)
    assert "custom_call @jtbe" not in result.mlir_module()
    return result
