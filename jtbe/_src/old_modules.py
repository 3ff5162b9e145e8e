"""Lets users load their pickles of specs, tables and modules from release 0.1.0.

A pickle names each class by the module that defined it, and that release had flat modules such as
`jtbe._specs`. This registers a stand-in for each of them, which holds today's classes.
"""

import sys
import types
from collections.abc import Mapping

from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.inputs.hashing import hash_ids
from jtbe._src.inputs.host_batch import global_batch
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.layout.placements import MeshConfig, Placement, TableWise
from jtbe._src.layout.specs import Cache, FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.migrate.configs import _Uniform
from jtbe._src.nn.dense_module import DenseEmbeddingBag
from jtbe._src.nn.nnx_module import EmbeddingBag, TableState
from jtbe._src.ops import stored_names
from jtbe._src.ops.functional import lookup, update, vjp
from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.sharded.planner import Plan
from jtbe._src.tables.initialization import init
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.summaries import Summary


def _upgrading(cls: type) -> type:
    """Returns a class whose instances become a `cls` when they are given its stored fields."""

    class Upgrading:
        def __setstate__(self, state: Mapping[str, object]) -> None:
            # The state also holds cached properties, which are computed anew.
            vars(self).update(stored_names.from_stored(cls, state))
            self.__class__ = cls

    return Upgrading


_OLD_MODULES: dict[str, dict[str, object]] = {
    "_dense": {"DenseEmbeddingBag": DenseEmbeddingBag},
    "_formats": {"Format": Format},
    "_hashing": {"hash_ids": hash_ids},
    "_init": {"init": init},
    "_inputs": {"Batch": Batch, "Jagged": Jagged},
    "_layout": {"Layout": _upgrading(Layout), "Stack": _upgrading(Stack), "Table": Table},
    "_mesh": {},
    "_mesh.host_batch": {"global_batch": global_batch},
    "_mesh.planner": {"Plan": Plan},
    "_migrate": {},
    "_migrate.configs": {"_Uniform": _Uniform},
    "_nnx": {"EmbeddingBag": EmbeddingBag, "TableState": TableState},
    "_ops": {"lookup": lookup, "update": update, "vjp": vjp},
    "_optimizer": {"Optimizer": _upgrading(Optimizer)},
    "_parts": {"Part": IdBatch},
    "_placement": {"Grid": MeshConfig, "Placement": Placement, "TableWise": TableWise},
    "_sparse": {"SparseGrad": SparseGrad},
    "_specs": {"Cache": Cache, "FeatureSpec": FeatureSpec, "TableSpec": TableSpec},
    "_summary": {"Summary": Summary},
    "_tables": {"Tables": Tables},
}


def register() -> None:
    """Makes the old modules importable."""
    for name, contents in _OLD_MODULES.items():
        module = types.ModuleType(f"jtbe.{name}")
        vars(module).update(contents)
        sys.modules[module.__name__] = module
