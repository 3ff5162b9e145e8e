"""Checks a collection's specs, and decides which tables share a stack.

The keys and the order that it gives are a stored format.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax.typing import DTypeLike

from jtbe._src.base import checks
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.formats.row_formats import FLOAT32, Format
from jtbe._src.layout import placements
from jtbe._src.layout.index import GROUP_ROWS
from jtbe._src.layout.placements import MeshConfig, Placement, Sharding
from jtbe._src.layout.specs import Cache, Dynamic, FeatureSpec, TableSpec, whole_groups
from jtbe._src.layout.stack_arrays import WAYS
from jtbe._src.layout.structure import BOUNDS, Layout, Stack, Table
from jtbe._src.optimizers import record, transformations
from jtbe._src.optimizers.record import Optimizer

OUTPUT_DTYPES = ("float32", "bfloat16", "float16", "uint8")
# The most tables, and the most features, that a collection may have.
MAX_NAMES = 100_000

_T = TypeVar("_T")


def named(specs: Mapping[str, _T], kind: str, example: str) -> Mapping[str, _T]:
    """Returns a user's dict of tables or of features, once it has checked the dict and its keys."""
    if not isinstance(specs, Mapping):
        raise TypeError(f"{kind}s must be a dict, as in {example}, not a {type(specs).__name__}.")
    if not specs:
        raise ValueError(f"{kind}s is empty. Give at least one, as in {example}.")
    if len(specs) > MAX_NAMES:
        raise ValueError(
            f"a collection has at most {MAX_NAMES:,} {kind}s, not {len(specs):,}. Split it in two."
        )
    for name in specs:
        if not isinstance(name, str):
            raise TypeError(f"a {kind}'s name must be a string, not {name!r}.")
    return specs


def _feature_specs(
    features: Mapping[str, FeatureSpec | str] | None, tables: Collection[str]
) -> dict[str, FeatureSpec]:
    """Checks the `features` of `jtbe.init`, and returns a spec for each."""
    if features is None:
        return {name: FeatureSpec(name) for name in tables}
    result = {}
    for name, spec in named(features, "feature", '{"history": "item"}').items():
        if not isinstance(spec, str | FeatureSpec):
            raise TypeError(
                f"feature {name!r} must be a table's name or a jtbe.FeatureSpec, not {spec!r}."
            )
        result[name] = FeatureSpec(spec) if isinstance(spec, str) else spec
        try:
            checks.known("table", result[name].table, tables)
        except ValueError as error:
            raise ValueError(f"feature {name!r}: {error}") from None
    return result


class Entry(NamedTuple):
    """What the layout needs to know of a table, whether it is trained or quantized."""

    rows: int
    dim: int
    format: Format
    optimizer: Optimizer
    stochastic: bool = False  # Whether an update rounds anything at random.
    kept_rows: int | None = None  # The stored rows of a pruned table.
    alone: bool = False  # Whether it must have a stack to itself.
    sharding: Sharding = None
    memory: str = "device"
    cache: Cache | None = None
    dynamic: Dynamic | None = None
    is_served: bool = False  # Whether it is quantized, so that no id is ever admitted to it.
    has_stamps: bool = False

    @property
    def stack_index(self) -> str | None:
        """The `index` of its stack."""
        if self.dynamic is None:
            return None
        if self.is_served:
            return "ids"
        return "counts" if self.dynamic.eviction == "lfu" else "times"

    def placed(self, placement: Placement) -> Placement:
        """Returns a placement with the block that this table needs."""
        keeps_groups = self.dynamic is not None and placement.row_shards > 1
        return dataclasses.replace(placement, block=GROUP_ROWS if keeps_groups else 1)


def rounds(row_format: Format, optimizer: Optimizer) -> bool:
    """Returns whether an update of such a table has anything to round."""
    return optimizer.rule.trains and (row_format != FLOAT32 or optimizer.narrow_slots)


def _entry(name: str, spec: TableSpec, default_optimizer: Optimizer | None) -> Entry:
    if not isinstance(spec, TableSpec):
        raise TypeError(f"table {name!r} must be a jtbe.TableSpec, not {spec!r}.")
    optimizer = spec.optimizer or default_optimizer
    if optimizer is None:
        raise ValueError(f"table {name!r} has no optimizer. Give it one, or jtbe.optim.frozen().")
    with checks.errors_about(f"table {name!r}"):
        optimizer = transformations.for_rows_of(optimizer, spec.dim)
    if spec.memory == "host_slots" and all(s.kind != "element" for s in optimizer.rule.slots):
        raise ValueError(
            f"table {name!r} has memory='host_slots', but {optimizer.kind} has no slot as large "
            "as the weights. Use memory='device' or 'host'."
        )
    row_format = Format(jnp.dtype(spec.dtype).name)
    return Entry(
        whole_groups(spec.rows) if spec.dynamic else spec.rows,
        spec.dim,
        row_format,
        optimizer,
        stochastic=bool(rounds(row_format, optimizer) and spec.stochastic_rounding),
        sharding=spec.sharding,
        memory=spec.memory,
        cache=spec.cache,
        dynamic=spec.dynamic,
        has_stamps=bool(spec.track_changes) and spec.dynamic is None,
    )


def entry_of(layout: Layout, table: Table) -> Entry:
    """Returns an entry for one of a layout's tables."""
    stack, cache = layout.stacks[table.stack], table.cache
    if cache is None and stack.policy is not None:
        cache = Cache(min(stack.lines / stack.local.rows, 1), stack.policy)
    return Entry(
        table.rows,
        table.dim,
        stack.format,
        table.optimizer,
        stochastic=table.stochastic,
        kept_rows=stack.kept_rows,
        sharding=stack.placement.sharding(table.owner),
        memory=stack.memory,
        cache=cache,
        dynamic=table.dynamic,
        is_served=layout.read_only,
        has_stamps=stack.has_stamps,
    )


def spec_of(layout: Layout, table: Table) -> TableSpec:
    """Returns what `Tables.specs` gives for a table."""
    entry = entry_of(layout, table)
    dtype = jnp.dtype(jnp.float32 if entry.format.packed else entry.format.name)
    return TableSpec(
        entry.rows,
        entry.dim,
        dtype=dtype,
        optimizer=transformations.for_any_rows(entry.optimizer),
        stochastic_rounding=entry.stochastic or not rounds(entry.format, entry.optimizer),
        sharding=placements.shortest(entry.sharding),
        memory=entry.memory,
        cache=entry.cache,
        dynamic=entry.dynamic,
        track_changes=entry.has_stamps,
    )


def entries(specs: Mapping[str, TableSpec], optimizer: Optimizer | None) -> dict[str, Entry]:
    """Checks a collection's specs and its default optimizer. Returns each table's entry."""
    record.check(optimizer)
    specs = named(specs, "table", '{"item": jtbe.TableSpec(rows, dim)}')
    return {name: _entry(name, spec, optimizer) for name, spec in specs.items()}


def with_sharding(
    entries: Mapping[str, Entry], sharding: Sharding | Mapping[str, Sharding]
) -> dict[str, Entry]:
    """Returns the entries with one sharding for all, or with those of a dict by table."""
    by_table = sharding if isinstance(sharding, Mapping) else dict.fromkeys(entries, sharding)
    sharded = dict(entries)
    for name, table_sharding in by_table.items():
        checks.known("table", name, entries)
        sharded[name] = entries[name]._replace(sharding=table_sharding)
    return sharded


def within_int32(names: list[str], entries: Mapping[str, Entry]) -> Iterator[list[str]]:
    """Cuts tables into groups whose rows an int32 can number."""
    group: list[str] = []
    rows = 0
    for name in names:
        if rows + entries[name].rows > INT32_MAX:
            yield group
            group, rows = [], 0
        group.append(name)
        rows += entries[name].rows
    yield group


def stack_kind(entry: Entry) -> Hashable:
    """Returns something that is equal for the tables of one placement that can share a stack."""
    return _stack_prefix(entry), entry.optimizer.kind, entry.optimizer.slots, entry.optimizer.update


def _stack_prefix(entry: Entry) -> str:
    """Returns the start of a stack's key."""
    # Orbax makes a path of the key, so the name that a user gave a transformation stays out of it.
    words = [str(entry.format), f"d{entry.dim}", entry.optimizer.rule.name]
    if entry.optimizer.narrow_slots:
        words.append("bfloat16")
    if entry.kept_rows is not None:
        words.append(f"kept{entry.kept_rows}")
    if entry.memory != "device":
        words.append(entry.memory)
    if entry.cache is not None:
        words.append(entry.cache.policy)
    if entry.dynamic is not None:
        words.append(f"dynamic_{entry.stack_index}")
    if entry.has_stamps:
        words.append("tracked")
    return "_".join(words)


def cache_lines(name: str, rows: int, cache: Cache, line_bytes: int) -> int:
    """Returns the lines that a table asks for, on a device that holds `rows` of its rows."""
    if cache.bytes is None:
        return max(int((cache.load_factor or 0) * rows), 1)
    set_bytes = WAYS * line_bytes
    if cache.bytes < set_bytes:
        raise ValueError(
            f"the cache of table {name!r} has {cache.bytes:,.0f} bytes, but one set of "
            f"{WAYS} rows takes {set_bytes:,}. Give it at least that."
        )
    # Four lines per row leave no conflict to remove.
    return min(int(cache.bytes // set_bytes) * WAYS, 4 * rows)


def can_number(rows: int, lines: int) -> bool:
    """Returns whether an int32 can number a device's rows and cache lines together."""
    return rows + lines + WAYS <= INT32_MAX


def _cache_sets(stack: Stack, entries: Mapping[str, Entry]) -> int:
    """Returns the sets of the cache that a stack's tables share: the sum of what each asks for."""
    local, lines_by_owner = stack.local, [0] * stack.placement.owners
    line_bytes = local.line_bytes
    for table in local.tables:
        cache = entries[table.name].cache
        assert cache is not None
        lines_by_owner[table.owner] += cache_lines(table.name, table.rows, cache, line_bytes)
    lines = max(lines_by_owner)
    if not can_number(local.rows, lines):
        raise ValueError(
            f"table {stack.tables[0].name!r} and its like have {local.rows:,} rows and "
            f"{lines:,} cache lines on a device, which together must be under "
            f"{INT32_MAX - WAYS:,}. Shard them, or use a smaller cache."
        )
    return ceil_div(lines, WAYS)


def _stack_key(
    entries: Mapping[str, Entry], placement: Placement, owners: Mapping[str, int]
) -> str:
    """Returns a key that depends on the stack's tables, so that a restore into others fails."""
    contents = [
        [name, entries[name].rows, owner] if placement.owners > 1 else [name, entries[name].rows]
        for name, owner in owners.items()
    ]
    optimizer = entries[next(iter(owners))].optimizer
    if optimizer.kind != optimizer.rule.name:
        contents.append([optimizer.kind])
    fingerprint = hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:12]
    return f"{_stack_prefix(entries[next(iter(owners))])}{placement}_{fingerprint}"


def make_stack(
    entries: Mapping[str, Entry],
    indices: Mapping[str, int],
    placement: Placement,
    chosen_owners: Mapping[str, int | None],
) -> Stack:
    """Returns a stack of the tables that `chosen_owners` names.

    Args:
      entries: those of at least these tables.
      indices: each table's place in the collection.
      placement: that of all of them.
      chosen_owners: each table's owner, or None to balance it against the others.
    """
    placement = entries[next(iter(chosen_owners))].placed(placement)
    sizes = [entries[name].rows for name in chosen_owners]
    balanced = placements.balance(sizes, list(chosen_owners.values()), placement.owners)
    owners = dict(zip(chosen_owners, balanced, strict=True))
    key = _stack_key(entries, placement, owners)
    tables, rows_used = [], [0] * placement.owners
    for name, owner in owners.items():
        entry = entries[name]
        tables.append(
            Table(
                name,
                indices[name],
                entry.rows,
                entry.dim,
                entry.optimizer,
                stack=key,
                first_row=rows_used[owner],
                stochastic=entry.stochastic,
                owner=owner,
                dynamic=entry.dynamic,
                cache=entry.cache,
            )
        )
        rows_used[owner] += placement.local_rows(entry.rows)

    shared = entries[tables[0].name]
    stack = Stack(
        key,
        shared.optimizer.kind,
        shared.dim,
        shared.format,
        has_bfloat16_slots=shared.optimizer.narrow_slots,
        tables=tuple(tables),
        kept_rows=shared.kept_rows,
        placement=placement,
        memory=shared.memory,
        policy=shared.cache.policy if shared.cache else None,
        index=shared.stack_index,
        has_stamps=shared.has_stamps,
    )
    return dataclasses.replace(stack, sets=_cache_sets(stack, entries)) if shared.cache else stack


def _make_stacks(entries: Mapping[str, Entry], mesh_config: MeshConfig | None) -> list[Stack]:
    """Puts the tables that can share arrays into stacks, in order of name."""
    indices = {name: index for index, name in enumerate(sorted(entries))}
    groups: dict[tuple[Hashable, Placement, str | None], list[str]] = {}
    owners = {}
    for name in indices:
        entry = entries[name]
        placement, owners[name] = placements.resolve(name, entry.sharding, mesh_config)
        is_alone = entry.alone or entry.kept_rows is not None
        group = stack_kind(entry), placement, name if is_alone else None
        groups.setdefault(group, []).append(name)
    return [
        make_stack(entries, indices, placement, {name: owners[name] for name in names})
        for (_, placement, _), members in groups.items()
        for names in within_int32(members, entries)
    ]


def _in_order(stacks: list[Stack]) -> tuple[dict[str, Table], dict[str, Stack]]:
    """Returns the `tables` and the `stacks` of a layout."""
    tables = {table.name: table for stack in stacks for table in stack.tables}
    return dict(sorted(tables.items())), dict(sorted((stack.key, stack) for stack in stacks))


def with_rows(layout: Layout, table: Table, rows: int) -> Layout:
    """Returns a layout in which a dynamic table has so many rows. Every table keeps its owner."""
    old = layout.stacks[table.stack]
    entries = {member.name: entry_of(layout, member) for member in old.tables}
    entries[table.name] = entries[table.name]._replace(rows=whole_groups(rows))
    indices = {member.name: member.index for member in old.tables}
    stacks = [stack for stack in layout.stacks.values() if stack is not old]
    for names in within_int32(list(entries), entries):
        owners = {name: layout.tables[name].owner for name in names}
        stacks.append(make_stack(entries, indices, old.placement, owners))
    tables_by_name, stacks_by_key = _in_order(stacks)
    return dataclasses.replace(layout, tables=tables_by_name, stacks=stacks_by_key)


def build_layout(
    entries: Mapping[str, Entry],
    features: Mapping[str, FeatureSpec | str] | None,
    bounds: str,
    backend: str,
    output_dtype: DTypeLike = jnp.float32,
    read_only: bool = False,
    mesh_config: MeshConfig | None = None,
) -> Layout:
    """Returns a collection's layout. It checks the features, `bounds` and `output_dtype`."""
    checks.known("bounds", bounds, BOUNDS)
    dtype = checks.dtype(output_dtype, "output_dtype", OUTPUT_DTYPES)
    for name, entry in entries.items():
        if dtype == jnp.uint8 and entry.optimizer.rule.trains:
            raise ValueError(
                f"uint8 output has no gradient, so table {name!r} would never train. Ask for it "
                "when serving, in jtbe.quant.quantize."
            )
    tables, stacks = _in_order(_make_stacks(entries, mesh_config))
    return Layout(
        tables=tables,
        stacks=stacks,
        features=_feature_specs(features, entries),
        bounds=bounds,
        backend=backend,
        output_dtype=dtype,
        read_only=read_only,
        mesh_config=mesh_config,
    )
