"""Which devices hold which rows and columns of a table."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks
from jtbe._src.base.arrays import Count, ceil_div
from jtbe._src.base.types import Axes, Mesh


def _axes(names: object, what: str) -> Axes:
    """Returns None, the name of a mesh axis, or several names, as a tuple of names."""
    if names is None:
        return ()
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be the name of a mesh axis, or several, not {names!r}.")
    return tuple(names)


def _row_and_column_axes(spec: object, what: str) -> tuple[Axes, Axes]:
    if spec is None:
        return (), ()
    if not isinstance(spec, jax.P) or len(spec) > 2:
        raise TypeError(
            f"{what} must be a PartitionSpec over (rows, columns), such as jax.P('x'), not "
            f"{spec!r}."
        )
    rows = spec[0] if len(spec) > 0 else None
    columns = spec[1] if len(spec) > 1 else None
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
    within: jax.P | None = None

    def __post_init__(self) -> None:
        axes = _axes(self.axis, "TableWise's axis")
        if not axes:
            raise ValueError("TableWise needs a mesh axis. For a replicated table, pass None.")
        object.__setattr__(self, "axis", self.axis if isinstance(self.axis, str) else axes)
        if self.index is not None:
            object.__setattr__(self, "index", checks.count(self.index, "index"))
        _row_and_column_axes(self.within, "within")


# What a `TableSpec` says of where a table lies. None is replicated.
Sharding = jax.P | TableWise | None


def axes_of(sharding: object) -> tuple[Axes, Axes, Axes]:
    """Checks a `TableSpec`'s sharding. Returns the axes of its owners, rows and columns."""
    if isinstance(sharding, TableWise):
        return _axes(sharding.axis, "axis"), *_row_and_column_axes(sharding.within, "within")
    return (), *_row_and_column_axes(sharding, "sharding, unless it is a jtbe.sharding.TableWise,")


def _spec_entry(axes: Axes) -> str | Axes | None:
    if not axes:
        return None
    return axes[0] if len(axes) == 1 else axes


def shortest(sharding: Sharding) -> Sharding:
    """Returns a sharding as users write it, which JAX would not take for equal to another form."""
    if isinstance(sharding, TableWise):
        axes = _axes(sharding.axis, "axis")
        within = shortest(sharding.within)
        assert not isinstance(within, TableWise)
        return TableWise(axes[0] if len(axes) == 1 else axes, sharding.index, within=within)
    rows, columns = _row_and_column_axes(sharding, "sharding")
    return jax.P(_spec_entry(rows)) if rows and not columns else sharding


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a stack's tables are spread over a mesh.

    Each table lies with one owner, whose row shards take its rows in turn, `block` at a time. That
    is 1, or a group of a dynamic table. A local shard is one row shard of one owner, and each of
    its devices has some of the columns. The other counts are the mesh's sizes along their axes.
    """

    owner_axes: Axes = ()
    row_axes: Axes = ()
    column_axes: Axes = ()
    owners: int = 1
    row_shards: int = 1
    column_shards: int = 1
    block: int = 1

    @property
    def local_shard_axes(self) -> Axes:
        return self.owner_axes + self.row_axes

    @property
    def axes(self) -> Axes:
        """The axes over which one copy is spread. The mesh's others hold replicas."""
        return self.local_shard_axes + self.column_axes

    @property
    def local_shards(self) -> int:
        return self.owners * self.row_shards

    def local_rows(self, rows: Count) -> Count:
        """Returns the room that a table of so many rows takes in each of its row shards."""
        return ceil_div(ceil_div(rows, self.block), self.row_shards) * self.block

    def locate(
        self, owner: int | jax.Array, first_row: int | jax.Array, ids: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the local shard of each of a table's ids, and the id's row in that shard."""
        blocks = ids // self.block
        rows = first_row + blocks // self.row_shards * self.block + ids % self.block
        return owner * self.row_shards + blocks % self.row_shards, rows

    def ids_of(self, rows: jax.Array, row_shard: jax.Array) -> jax.Array:
        """Returns the ids of a row shard's rows, which count from the start of their table."""
        return (rows // self.block * self.row_shards + row_shard) * self.block + rows % self.block

    def sharding(self, owner: int) -> Sharding:
        """Returns what a `TableSpec` would say of a table that lies with this owner."""
        spec = None
        if self.row_axes or self.column_axes:
            spec = jax.P(_spec_entry(self.row_axes), _spec_entry(self.column_axes))
        return TableWise(self.owner_axes, owner, within=spec) if self.owner_axes else spec

    def __str__(self) -> str:
        # This is part of a stack's key, which is a stored format.
        return f"_t{self.owners}r{self.row_shards}c{self.column_shards}" if self.axes else ""


# The placement of a table of which every device has a copy.
WHOLE = Placement()


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """A collection's mesh, and how its batches lie on that. The fields are as in `jtbe.init`."""

    mesh: Mesh
    batch_axes: Axes
    exchange_dtype: np.dtype

    @property
    def axes(self) -> Axes:
        return tuple(self.mesh.axis_names)

    def size(self, axes: Iterable[str]) -> int:
        """Returns the number of devices along some axes."""
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def indices(self, axes: Iterable[str]) -> np.ndarray:
        """Returns each device's index along some axes, taken as one, in the shape of the mesh."""
        coordinates = np.indices(tuple(self.mesh.shape.values()))
        result = np.zeros_like(coordinates[0])
        for axis in axes:
            result = result * self.mesh.shape[axis] + coordinates[self.axes.index(axis)]
        return result

    def placement(self, owner_axes: Axes, row_axes: Axes, column_axes: Axes) -> Placement:
        """Returns the placement over these axes, leaving out any of size 1."""

        def spread(axes: Axes) -> Axes:
            return tuple(axis for axis in axes if self.mesh.shape[axis] > 1)

        return Placement(
            spread(owner_axes),
            spread(row_axes),
            spread(column_axes),
            owners=self.size(owner_axes),
            row_shards=self.size(row_axes),
            column_shards=self.size(column_axes),
        )


def _require_axes(mesh: Mesh, axes: Sequence[str], what: str) -> None:
    """Raises unless these are distinct axes of the mesh."""
    for axis in axes:
        try:
            checks.known("mesh axis", axis, mesh.axis_names)
        except ValueError as error:
            raise ValueError(f"{what}: {error}") from None
        if axes.count(axis) > 1:
            raise ValueError(f"{what} names mesh axis {axis!r} twice. Use each axis once.")


def make_mesh_config(
    mesh: object, batch_axes: object, exchange_dtype: jax.typing.DTypeLike = jnp.float32
) -> MeshConfig | None:
    """Checks these arguments of `jtbe.init`. Returns None if there is no mesh."""
    dtype = checks.dtype(exchange_dtype, "exchange_dtype", ("float32", "bfloat16"))
    if mesh is None:
        checks.unused(
            "without a mesh", batch_axes=(batch_axes, None), exchange_dtype=(dtype.name, "float32")
        )
        return None
    if not isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) or mesh.empty:
        raise TypeError(f"mesh must come from jax.make_mesh or jax.sharding.Mesh, not be {mesh!r}.")
    axes = tuple(mesh.axis_names) if batch_axes is None else _axes(batch_axes, "batch_axes")
    _require_axes(mesh, axes, "batch_axes")
    return MeshConfig(mesh, axes, dtype)


def resolve(
    name: str, sharding: Sharding, mesh_config: MeshConfig | None
) -> tuple[Placement, int | None]:
    """Returns a table's placement, and its owner, which is None if that is left to `balance`."""
    owner_axes, row_axes, column_axes = axes_of(sharding)
    all_axes = owner_axes + row_axes + column_axes
    if not all_axes:
        return WHOLE, 0
    if mesh_config is None:
        raise ValueError(f"table {name!r} has sharding={sharding!r}, but no mesh. Pass mesh=.")
    _require_axes(mesh_config.mesh, all_axes, f"the sharding of table {name!r}")
    placement = mesh_config.placement(owner_axes, row_axes, column_axes)
    if not isinstance(sharding, TableWise):
        return placement, 0
    if sharding.index is not None and sharding.index >= placement.owners:
        raise ValueError(
            f"table {name!r} is placed at index {sharding.index} of axis {sharding.axis!r}, which "
            f"has size {placement.owners}. Use a smaller index, or None."
        )
    return placement, sharding.index


def balance(sizes: Sequence[float], chosen: Sequence[int | None], owners: int) -> list[int]:
    """Returns each table's owner. Those with none chosen go largest first, each to the emptiest."""
    result, loads = [0] * len(sizes), [0.0] * owners
    for table in sorted(range(len(sizes)), key=lambda i: (chosen[i] is None, -sizes[i])):
        owner = chosen[table]
        result[table] = loads.index(min(loads)) if owner is None else owner
        loads[result[table]] += sizes[table]
    return result
