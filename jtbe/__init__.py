"""Table-batched embeddings for JAX: many tables in one lookup, and a fused sparse update."""

import importlib as _importlib
import typing as _typing

# First, so that a broken install says what to mend before another import fails.
from jtbe._src.base import install as _install

# isort: split
from jtbe import linen, migrate, optim, quant, sharding
from jtbe._src import old_modules as _old_modules
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.hashing import hash_ids, raw_ids
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import lookup_derivatives as _lookup_derivatives
from jtbe._src.layout.specs import Cache, Dynamic, FeatureSpec, TableSpec
from jtbe._src.nn.dense_module import DenseEmbeddingBag
from jtbe._src.nn.nnx_module import EmbeddingBag
from jtbe._src.nn.transforms import sparse_value_and_grad, value_and_grad
from jtbe._src.ops import export as _export
from jtbe._src.ops.committing import commit
from jtbe._src.ops.functional import lookup, update, vjp
from jtbe._src.ops.prefetching import lookahead, prefetch
from jtbe._src.ops.retrieval import top_k
from jtbe._src.ops.sparse_grad import SparseGrad, global_norm
from jtbe._src.ops.splitting import split_batch
from jtbe._src.tables.changes import Changes
from jtbe._src.tables.health_checks import health
from jtbe._src.tables.initialization import init
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.summaries import summary
from jtbe._src.training.applying import apply_gradients
from jtbe._src.training.in_place import assert_in_place
from jtbe._src.training.pytrees import dense_params

if _typing.TYPE_CHECKING:
    from jtbe import checkpoint

_export.register()
_old_modules.register()
_lookup_derivatives.register()

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Cache",
    "Changes",
    "DenseEmbeddingBag",
    "Dynamic",
    "EmbeddingBag",
    "FeatureSpec",
    "Jagged",
    "RawIds",
    "SparseGrad",
    "TableSpec",
    "Tables",
    "apply_gradients",
    "assert_in_place",
    "checkpoint",
    "commit",
    "dense_params",
    "global_norm",
    "hash_ids",
    "health",
    "init",
    "linen",
    "lookahead",
    "lookup",
    "migrate",
    "optim",
    "prefetch",
    "quant",
    "raw_ids",
    "sharding",
    "sparse_value_and_grad",
    "split_batch",
    "summary",
    "top_k",
    "update",
    "value_and_grad",
    "vjp",
]


def __getattr__(name: str) -> _typing.Any:
    # On first use, since Orbax is slow to import.
    if name == "checkpoint":
        _install.require("orbax.checkpoint", "jax", "orbax-checkpoint", "tensorstore")
        return _importlib.import_module("jtbe.checkpoint")
    raise AttributeError(f"module 'jtbe' has no attribute {name!r}")
