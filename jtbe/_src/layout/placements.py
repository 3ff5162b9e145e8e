"""Which devices hold which rows and columns of a table."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks
from jtbe._src.base.types import Axes


def _axes(names: Any, what: str) -> Axes:
    axes = () if names is None else (names,) if isinstance(names, str) else names
    if not isinstance(axes, tuple | list) or not all(isinstance(axis, str) for axis in axes):
        raise TypeError(f"{what} must be the name of a mesh axis, or several, not {names!r}.")
    return tuple(axes)


def _rows_and_columns(spec: Any, what: str) -> tuple[Axes, Axes]:
    if spec is None:
        return (), ()
    if not isinstance(spec, jax.P) or len(spec) > 2:
        raise TypeError(
            f"{what} must be a PartitionSpec over (rows, columns), such as jax.P('x'), not "
            f"{spec!r}."
        )
    rows, columns = (*spec, None, None)[:2]
    return _axes(rows, what), _axes(columns, what)


@dataclasses.dataclass(frozen=True)
class TableWise:
    """Puts a table at one index of a mesh axis.

    Attributes:
      axis: a mesh axis, or several, which count as one with the first as the slowest.
      index: where on it. None balances the rows of the tables that share an array.
      within: a `PartitionSpec` that splits the table over other axes, such as a host's devices.

    Example:
      >>> on_one_host = jtbe.sharding.TableWise("host", within=jax.P("device"))
    """

    axis: str | Axes
    index: int | None = None
    _: dataclasses.KW_ONLY
    within: Any = None

    def __post_init__(self) -> None:
        if not (axes := _axes(self.axis, "TableWise's axis")):
            raise ValueError("TableWise needs a mesh axis. For a replicated table, pass None.")
        object.__setattr__(self, "axis", self.axis if isinstance(self.axis, str) else axes)
        if self.index is not None:
            object.__setattr__(self, "index", checks.count(self.index, "index"))
        _rows_and_columns(self.within, "within")


def axes_of(sharding: Any) -> tuple[Axes, Axes, Axes]:
    """Checks a `TableSpec`'s sharding. Returns the axes of its owners, rows and columns."""
    if isinstance(sharding, TableWise):
        return _axes(sharding.axis, "axis"), *_rows_and_columns(sharding.within, "within")
    return (), *_rows_and_columns(sharding, "sharding, unless it is a jtbe.sharding.TableWise,")


@dataclasses.dataclass(frozen=True)
class Placement:
    """A table lies with one owner, whose row shard `id % row_shards` has an id's row.

    A holder is one row shard of one owner. Its devices each have some of the columns.
    """

    owner_axes: Axes = ()
    row_axes: Axes = ()
    column_axes: Axes = ()
    owners: int = 1
    row_shards: int = 1
    column_shards: int = 1

    @property
    def local_shard_axes(self) -> Axes:
        return self.owner_axes + self.row_axes

    @property
    def axes(self) -> Axes:
        """Those over which one copy is spread. The mesh's others hold replicas."""
        return self.local_shard_axes + self.column_axes

    @property
    def local_shards(self) -> int:
        return self.owners * self.row_shards

    def local_rows(self, rows: int) -> int:
        return -(-rows // self.row_shards)

    def locate(self, owner: Any, first_row: Any, ids: Any) -> tuple[Any, Any]:
        """The holder of each of a table's ids, and its row in that holder's array."""
        return owner * self.row_shards + ids % self.row_shards, first_row + ids // self.row_shards

    def sharding(self, owner: int) -> Any:
        """What a `TableSpec` would say of it."""
        entries = [
            axes[0] if len(axes) == 1 else axes or None
            for axes in (self.row_axes, self.column_axes)
        ]
        spec = jax.P(*entries) if any(entries) else None
        return TableWise(self.owner_axes, owner, within=spec) if self.owner_axes else spec

    def __str__(self) -> str:
        return f"_t{self.owners}r{self.row_shards}c{self.column_shards}" if self.axes else ""


WHOLE = Placement()


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """A collection's mesh, and how its batches lie on that."""

    mesh: Any
    batch_axes: Axes
    exchange_dtype: Any

    @property
    def axes(self) -> Axes:
        return tuple(self.mesh.axis_names)

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def indices(self, axes: Iterable[str]) -> np.ndarray:
        """Each device's along these axes, taken as one, in the shape of the mesh."""
        places = np.indices(tuple(self.mesh.shape.values()))
        result = np.zeros_like(places[0])
        for axis in axes:
            result = result * self.mesh.shape[axis] + places[self.axes.index(axis)]
        return result


def _require_axes(mesh: Any, axes: Sequence[str], what: str) -> None:
    for axis in axes:
        try:
            checks.known("mesh axis", axis, mesh.axis_names)
        except ValueError as error:
            raise ValueError(f"{what}: {error}") from None
        if axes.count(axis) > 1:
            raise ValueError(f"{what} names mesh axis {axis!r} twice. Use each axis once.")


def make_mesh_config(
    mesh: Any, batch_axes: Any, exchange_dtype: Any = jnp.float32
) -> MeshConfig | None:
    dtype = checks.dtype(exchange_dtype, "exchange_dtype", ("float32", "bfloat16"))
    if mesh is None:
        given = {"batch_axes": (batch_axes, None), "exchange_dtype": (dtype.name, "float32")}
        checks.unused("without a mesh", **given)
        return None
    if not isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) or mesh.empty:
        raise TypeError(f"mesh must come from jax.make_mesh or jax.sharding.Mesh, not be {mesh!r}.")
    axes = tuple(mesh.axis_names) if batch_axes is None else _axes(batch_axes, "batch_axes")
    _require_axes(mesh, axes, "batch_axes")
    return MeshConfig(mesh, axes, dtype)


def resolve(name: str, sharding: Any, on: MeshConfig | None) -> tuple[Placement, int | None]:
    """A table's placement, and its owner if that is given."""
    groups = axes_of(sharding)
    if not any(groups):
        return WHOLE, 0
    if on is None:
        raise ValueError(f"table {name!r} has sharding={sharding!r}, but no mesh. Pass mesh=.")
    _require_axes(on.mesh, sum(groups, ()), f"the sharding of table {name!r}")
    owners, rows, columns = (tuple(a for a in axes if on.mesh.shape[a] > 1) for axes in groups)
    placement = Placement(owners, rows, columns, *map(on.size, groups))
    index = sharding.index if isinstance(sharding, TableWise) else 0
    if index is not None and index >= placement.owners:
        raise ValueError(
            f"table {name!r} is placed at index {index} of axis {sharding.axis!r}, which has size "
            f"{placement.owners}. Use a smaller index, or None."
        )
    return placement, index


def balance(sizes: Sequence[float], given: Sequence[int | None], owners: int) -> list[int]:
    """Owners for the tables that have none: largest first, each to the emptiest."""
    result, loads = list(given), [0.0] * owners
    for i in sorted(range(len(sizes)), key=lambda i: (given[i] is None, -sizes[i])):
        if (owner := given[i]) is None:
            result[i] = owner = loads.index(min(loads))
        loads[owner] += sizes[i]
    return [owner or 0 for owner in result]
