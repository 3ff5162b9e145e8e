"""Tells traced values from concrete ones."""

import jax


def is_traced(tree: object) -> bool:
    """Returns whether any leaf is traced, so that its values are not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_building_program() -> bool:
    """Returns whether the caller runs under `jit` or its like, even if its values are concrete."""
    return is_traced(jax.device_put(0))
