"""Table-batched embeddings for JAX: many tables in one lookup, and a fused sparse update."""

import importlib as _importlib
import typing as _typing

# First, so that a broken install says what to mend before another import fails.
from jtbe import _install

# isort: split
from jtbe import _export, linen, migrate, optim, quant, sharding
from jtbe._autodiff import commit
from jtbe._dense import DenseEmbeddingBag
from jtbe._hashing import hash_ids
from jtbe._in_place import assert_in_place
from jtbe._init import init
from jtbe._inputs import Batch, Jagged
from jtbe._nnx import EmbeddingBag
from jtbe._ops import lookup, update, vjp
from jtbe._prefetch import lookahead, prefetch
from jtbe._pytrees import apply_gradients, dense_params
from jtbe._sparse import SparseGrad, global_norm
from jtbe._specs import Cache, FeatureSpec, TableSpec
from jtbe._split import split_batch
from jtbe._summary import summary
from jtbe._tables import Tables
from jtbe._train import sparse_value_and_grad, value_and_grad

if _typing.TYPE_CHECKING:
    from jtbe import checkpoint

_export.register()

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Cache",
    "DenseEmbeddingBag",
    "EmbeddingBag",
    "FeatureSpec",
    "Jagged",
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
    "init",
    "linen",
    "lookahead",
    "lookup",
    "migrate",
    "optim",
    "prefetch",
    "quant",
    "sharding",
    "sparse_value_and_grad",
    "split_batch",
    "summary",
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
