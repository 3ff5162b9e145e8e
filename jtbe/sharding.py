"""Tables over a mesh: placements, a planner, and global batches.

Example:
  >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
  >>> specs = {"item": jtbe.TableSpec(1000, 16, sharding=jax.P("x"))}
  >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1), mesh=mesh)
  >>> batch = jtbe.sharding.global_batch(tables, {"item": jnp.arange(64)})
  >>> jtbe.lookup(tables, batch)["item"].shape
  (64, 16)
"""

from typing import Any

import jax

from jtbe._src.inputs.host_batch import global_batch
from jtbe._src.layout.placements import TableWise
from jtbe._src.sharded.planner import Plan, plan
from jtbe._src.tables import pytree
from jtbe._src.training.pytrees import is_tables

__all__ = ["Plan", "TableWise", "global_batch", "plan", "specs"]


def specs(tree: object) -> Any:
    """Returns a `PartitionSpec` for each leaf of a pytree that holds tables, for `jax.shard_map`.

    Args:
      tree: any pytree, such as `Tables` or the parameters that hold them.

    Returns:
      A pytree of the same structure. The tables' leaves get the specs that they lie in, and every
      other leaf is replicated.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.sharding.specs({"tables": tables, "bias": jnp.zeros(8)})["bias"] == jax.P()
      True
    """
    return jax.tree.map(
        lambda node: pytree.partition_specs(node) if is_tables(node) else jax.P(),
        tree,
        is_leaf=is_tables,
    )
