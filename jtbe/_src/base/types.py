"""The type aliases that several packages share."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

# An array on a device or on the host. Inside a traced function it may be a tracer.
Array = jax.Array | np.ndarray

# Some arrays of one stack, or some rows of each of them, by name.
Arrays = Mapping[str, jax.Array]

# The arrays of several stacks, by the stack's key.
Stacks = Mapping[str, Arrays]

# The cotangent of each id batch's output. None stands for an output that trains nothing.
Cotangents = Sequence[Array | None]

# A float32 array whose value means nothing. Whatever takes it runs after whatever returned it.
Token = jax.Array

Mesh = jax.sharding.Mesh | jax.sharding.AbstractMesh

# The names of some mesh axes.
Axes = tuple[str, ...]
