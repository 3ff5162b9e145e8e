"""Turns a lookup's uint8 output back into floats."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jtbe._src.base import checks, transfers
from jtbe._src.ops import int8_output


@transfers.explicit()
def decode(output: npt.ArrayLike, dims: int | Sequence[int]) -> jax.Array:
    """Decodes the output of tables that have `output_dtype=jnp.uint8`. It works under `jit`.

    Args:
      output: a lookup's uint8 output. Unpooled, it is `[..., D + 4]`: an `"int8"` row for each id.
        Pooled, it is `[..., ΣD + 8F]`: an `"int8_training"` row for each of the F features, side by
        side.
      dims: the table's dim, or for a pooled `Batch` the dim of each feature.

    Returns:
      The float32 values, `[..., D]` or `[..., ΣD]`.

    Raises:
      TypeError: if `output` is not uint8.
      ValueError: if its width does not fit `dims`.

    Example:
      >>> packed = {"item": jtbe.quant.pack(jnp.ones((100, 8)), "int8")}
      >>> served = jtbe.quant.from_packed(packed, output_dtype=jnp.uint8)
      >>> out = jtbe.lookup(served, {"item": jnp.array([[3, 7]])})["item"]
      >>> out.shape, float(jtbe.quant.decode(out, 8)[0, 0])
      ((1, 16), 2.0)
    """
    output = jnp.asarray(output)
    if output.dtype != jnp.uint8 or not output.ndim:
        raise TypeError(f"decode takes uint8 rows, not {output.dtype} of shape {output.shape}.")
    all_dims = dims if isinstance(dims, Iterable) and np.ndim(dims) else [dims]
    return int8_output.decode(output, [checks.count(dim, "dim", minimum=1) for dim in all_dims])
