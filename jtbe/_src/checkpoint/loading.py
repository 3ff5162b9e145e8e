"""`load`, which makes a layout from what a checkpoint says of itself."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from jtbe._src.base import checks, exact_counter, transfers
from jtbe._src.base.logs import logger
from jtbe._src.base.types import Mesh
from jtbe._src.checkpoint import chains, descriptions, folders, index_file, restoring, saving
from jtbe._src.checkpoint.descriptions import UnknownRate
from jtbe._src.checkpoint.index_file import Index
from jtbe._src.kernels import host_memory
from jtbe._src.layout import stacking
from jtbe._src.layout.placements import MeshConfig, Sharding, TableWise
from jtbe._src.layout.specs import FeatureSpec
from jtbe._src.layout.stacking import Entry
from jtbe._src.layout.structure import Layout
from jtbe._src.optimizers import record, transformations
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.tables import initialization
from jtbe._src.tables.pytree import Tables


def saved_layout(index: Index) -> Layout:
    """Returns the layout that a checkpoint's tables would have on one device."""
    with index.parsing():
        collection = index.collection or {}
        entries = {
            name: descriptions.entry_in(name, described, index.settings(name))
            for name, described in index.state["tables"].items()
        }
        is_quantized = any(
            entry.format.packed or entry.is_served or entry.kept_rows for entry in entries.values()
        )
        layout = stacking.build_layout(
            entries,
            descriptions.features_in(collection) if collection else None,
            collection.get("bounds", "warn"),
            "auto",
            collection.get("output_dtype", "float32"),
            read_only=bool(collection.get("read_only", is_quantized)),
        )
        index_file.require_same_tables(index, layout)
        return dataclasses.replace(layout, missing=collection.get("missing", "init"))


def _saved_sharding(index: Index, name: str, mesh_config: MeshConfig) -> Sharding:
    """Returns the sharding that a table was saved with, for a mesh with axes of the same names."""
    with index.parsing():
        placement, owner = descriptions.placement_in(index.settings(name))
        sharding = placement.sharding(owner)
    if missing := set(placement.axes) - set(mesh_config.axes):
        raise ValueError(
            f"table {name!r} was sharded over the axis {min(missing)!r}, which this mesh lacks. "
            "Pass sharding=."
        )
    if (
        isinstance(sharding, TableWise)
        and mesh_config.size(placement.owner_axes) != placement.owners
    ):
        return dataclasses.replace(sharding, index=None)
    return sharding


def _with_optimizers(
    entries: Mapping[str, Entry], optimizer: Optimizer | Mapping[str, Optimizer]
) -> dict[str, Entry]:
    """Checks the `optimizer` of `load`, and returns the entries with it."""
    if isinstance(optimizer, Mapping):
        by_table = optimizer
    else:
        trained = [name for name, entry in entries.items() if entry.optimizer.rule.trains]
        if not trained:
            raise ValueError(
                "optimizer= does nothing, since none of these tables trains. Leave it out."
            )
        by_table = dict.fromkeys(trained, optimizer)
    result = dict(entries)
    for name, given in by_table.items():
        checks.known("table", name, entries)
        if given is None:
            continue
        record.check(given)
        result[name] = entries[name]._replace(
            optimizer=transformations.for_rows_of(given, entries[name].dim)
        )
    return result


@transfers.explicit()
def load(
    path: str | os.PathLike[str],
    *,
    features: Mapping[str, FeatureSpec | str] | None = None,
    optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
    backend: str = "auto",
    mesh: Mesh | None = None,
    batch_axes: str | Sequence[str] | None = None,
    exchange_dtype: DTypeLike = jnp.float32,
    sharding: Sharding | Mapping[str, Sharding] = None,
) -> Tables:
    """Opens trained or quantized tables with no template.

    They have the features, settings and memory that they were saved with. No file can hold a
    schedule or an optax transformation, so such tables can be read, but train only if they are
    given their `optimizer`. A checkpoint of format 1 has no features and no optimizer's settings.

    Args:
      path: the path or URL that was given to `save`, or the folder of an Orbax item.
      features: as in `jtbe.init`, in place of the saved ones. For format 1 the default is that of
        `jtbe.init`, with a warning.
      optimizer: one of the saved kind for all the tables that train, or a dict by table.
      backend, mesh, batch_axes, exchange_dtype: as in `jtbe.init`. With no mesh, the tables lie on
        one device.
      sharding: as in `TableSpec`: one for all the tables, or a dict by table. On a mesh, the
        default is the one that each was saved with.

    Returns:
      The tables with their saved weights, slots, step and counters.

    Raises:
      FileNotFoundError: if there is no whole checkpoint at `path`, or at a base that it needs.
      ValueError: if the checkpoint is damaged, an optimizer is of another kind, or lookups need the
        settings of a global decay that it does not hold.

    Example:
      >>> import tempfile
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jtbe.checkpoint.save(f"{folder}/served", jtbe.quant.quantize(tables, "int4"))
      ...     jtbe.checkpoint.load(f"{folder}/served")
      Tables({'item': 100 x 8 int4})
    """
    folder = folders.of_user(path)
    mesh_config = initialization.check_placement(backend, mesh, batch_axes, exchange_dtype)
    saving.wait_for_background()
    chain = chains.read(folder, "its tables")
    index = chain[-1]
    saved = saved_layout(index)
    entries = {}
    for name, table in saved.tables.items():
        entries[name] = stacking.entry_of(saved, table)
        is_given = name in sharding if isinstance(sharding, Mapping) else sharding is not None
        if mesh_config is not None and not is_given:
            entries[name] = entries[name]._replace(
                sharding=_saved_sharding(index, name, mesh_config)
            )
    if sharding is not None:
        entries = stacking.with_sharding(entries, sharding)
    if optimizer is not None:
        entries = _with_optimizers(entries, optimizer)
    # A lookup that applies a decay works out every table's rate.
    if any(entry.optimizer.rule.decays_on_lookup for entry in entries.values()):
        for entry in entries.values():
            if isinstance(entry.optimizer.learning_rate, UnknownRate):
                raise ValueError(f"under global decay, {entry.optimizer.learning_rate.problem()}")
    if features is None and index.collection is None:
        logger.warning(
            "%r records no features, so each table gets a sum-pooled one. Pass features=.",
            str(folder),
        )
    layout = stacking.build_layout(
        entries,
        saved.features if features is None else features,
        saved.bounds,
        backend,
        saved.output_dtype,
        saved.read_only,
        mesh_config,
    )
    host_memory.check_limit(layout, is_traced=False)
    layout = dataclasses.replace(layout, missing=saved.missing)
    return restoring.from_chain(chain, layout, exact_counter.zeros())
