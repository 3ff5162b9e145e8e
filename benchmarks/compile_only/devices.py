"""Compiles programs with XLA's GPU compiler for devices that are only described."""

from typing import TypeVar

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.mlir import ir

import jtbe

Tree = TypeVar("Tree")

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 } driver_version: "12.9.0" runtime_version: "12.9.0"
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def h100s(hosts: int, per_host: int) -> np.ndarray:
    """Returns devices to compile for, `[hosts, per_host]`. Needs JAX's CUDA plugin, but no GPU."""
    shape = f"1x{hosts}x{per_host}"
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=shape)
    return np.reshape(topology.devices, (hosts, per_host))


def shaped_on(mesh: jax.sharding.Mesh, tree: Tree, spec: jax.P | None = None) -> Tree:
    """Replaces a tree's arrays by their shapes on a mesh, each sharded as `spec`.

    By default tables lie where their specs say, and the rest is replicated.
    """

    def shaped(leaf: jax.Array | jax.ShapeDtypeStruct, spec: jax.P) -> jax.ShapeDtypeStruct:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        return leaf.update(sharding=jax.NamedSharding(mesh, spec))

    specs = jtbe.sharding.specs(tree) if spec is None else jax.tree.map(lambda _: spec, tree)
    return jax.tree.map(shaped, tree, specs)


def with_host_memory(lowered: jax.stages.Lowered, rows: int) -> jax.stages.Lowered:
    """Marks a program's arguments and results of `rows` rows as `pinned_host`, in place.

    The shardings of described devices have no memory kinds, so they cannot say that.
    """
    module = lowered.compiler_ir()
    main = next(op for op in module.body.operations if op.attributes["sym_name"].value == "main")
    with module.context:
        for name, types in [("arg_attrs", main.type.inputs), ("res_attrs", main.type.results)]:
            edited = []
            for old_attributes, array_type in zip(main.attributes[name], types, strict=True):
                kind = "pinned_host" if array_type.shape[:1] == [rows] else "device"
                attributes = {named.name: named.attr for named in old_attributes}
                attributes["mhlo.memory_kind"] = ir.StringAttr.get(kind)
                edited.append(ir.DictAttr.get(attributes))
            main.attributes[name] = ir.ArrayAttr.get(edited)
    return lowered
