"""Checks a collection's specs, and decides which tables share a stack.

The keys and the order that it gives are a stored format.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from jtbe._src.base import checks
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.formats.row_formats import Format
from jtbe._src.layout import placements
from jtbe._src.layout.placements import MeshConfig, Placement
from jtbe._src.layout.specs import Cache, FeatureSpec, TableSpec
from jtbe._src.layout.structure import BOUNDS, WAYS, Layout, Stack, Table
from jtbe._src.optimizers import record
from jtbe._src.optimizers.record import Optimizer

OUTPUT_DTYPES = ("float32", "bfloat16", "float16", "uint8")
# Of tables, and of features.
MAX_NAMES = 100_000


def named(specs: Any, kind: str, example: str) -> Mapping[str, Any]:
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


def _features(
    features: Mapping[str, FeatureSpec | str] | None, tables: Mapping[str, Any]
) -> dict[str, FeatureSpec]:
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
    """What the layout needs to know of a table."""

    rows: int
    dim: int
    format: Format
    optimizer: Optimizer
    stochastic: bool = False
    kept_rows: int | None = None
    alone: bool = False  # Whether it must have a stack to itself.
    sharding: Any = None
    memory: str = "device"
    cache: Cache | None = None


def entries(specs: Mapping[str, TableSpec], optimizer: Optimizer | None) -> dict[str, Entry]:
    """Checks a collection's specs."""
    record.check(optimizer)
    result = {}
    for name, spec in named(specs, "table", '{"item": jtbe.TableSpec(rows, dim)}').items():
        if not isinstance(spec, TableSpec):
            raise TypeError(f"table {name!r} must be a jtbe.TableSpec, not {spec!r}.")
        chosen = spec.optimizer or optimizer
        if chosen is None:
            raise ValueError(
                f"table {name!r} has no optimizer. Give it one, or jtbe.optim.frozen()."
            )
        rounds = chosen.rule.trains and (spec.dtype != jnp.float32 or chosen.narrow_slots)
        stochastic = bool(rounds and spec.stochastic_rounding)
        kind = Format(spec.dtype.name)
        if spec.memory == "host_slots" and all(s.kind != "element" for s in chosen.rule.slots):
            raise ValueError(
                f"table {name!r} has memory='host_slots', but {chosen.kind} has no slot as large "
                "as the weights. Use memory='device' or 'host'."
            )
        where = spec.sharding, spec.memory, spec.cache
        result[name] = Entry(spec.rows, spec.dim, kind, chosen, stochastic, None, False, *where)
    return result


def within_int32(names: list[str], tables: Mapping[str, Entry]) -> Iterator[list[str]]:
    """Cuts tables into groups whose rows an int32 can number."""
    group: list[str] = []
    rows = 0
    for name in names:
        if rows + tables[name].rows > INT32_MAX:
            yield group
            group, rows = [], 0
        group.append(name)
        rows += tables[name].rows
    yield group


def stack_prefix(entry: Entry) -> str:
    moments = "_bfloat16" * entry.optimizer.narrow_slots
    kept = "" if entry.kept_rows is None else f"_kept{entry.kept_rows}"
    memory = f"_{entry.memory}" * (entry.memory != "device")
    policy = f"_{entry.cache.policy}" if entry.cache else ""
    return f"{entry.format}_d{entry.dim}_{entry.optimizer.kind}{moments}{kept}{memory}{policy}"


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
    # Four lines a row leave no conflict to remove.
    return min(int(cache.bytes // set_bytes) * WAYS, 4 * rows)


def can_number(rows: int, lines: int) -> bool:
    """Returns whether an int32 can number a device's rows and cache lines together."""
    return rows + lines + WAYS <= INT32_MAX


def _sets(stack: Stack, given: Mapping[str, Entry]) -> int:
    """Of the cache that a stack's tables share: the sum of what each asks for."""
    local, lines = stack.local, [0] * stack.placement.owners
    line_bytes = local.line_bytes
    for table in local.tables:
        cache = given[table.name].cache
        assert cache is not None
        lines[table.owner] += cache_lines(table.name, table.rows, cache, line_bytes)
    if not can_number(local.rows, max(lines)):
        raise ValueError(
            f"table {stack.tables[0].name!r} and its like have {local.rows:,} rows and "
            f"{max(lines):,} cache lines on a device, which together must be under "
            f"{INT32_MAX - WAYS:,}. Shard them, or use a smaller cache."
        )
    return -(-max(lines) // WAYS)


def make_stack(
    given: Mapping[str, Entry],
    index: Mapping[str, int],
    placement: Placement,
    owners: Mapping[str, int | None],
) -> Stack:
    """Of the tables that `owners` names."""
    sizes = [given[name].rows for name in owners]
    chosen = placements.balance(sizes, list(owners.values()), placement.owners)
    # Named after its contents, so that a restore into other tables fails.
    contents = list(zip(owners, sizes, *[chosen] * (placement.owners > 1), strict=True))
    fingerprint = hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:12]
    e = given[contents[0][0]]
    key = f"{stack_prefix(e)}{placement}_{fingerprint}"
    tables, ends = [], [0] * placement.owners
    for name, owner in zip(owners, chosen, strict=True):
        e = given[name]
        where = key, ends[owner], e.stochastic, owner
        tables.append(Table(name, index[name], e.rows, e.dim, e.optimizer, *where))
        ends[owner] += placement.local_rows(e.rows)
    kind, narrow = e.optimizer.kind, e.optimizer.narrow_slots
    stack = Stack(
        key, kind, e.dim, e.format, narrow, tuple(tables), e.kept_rows, placement, e.memory
    )
    if e.cache is None:
        return stack
    stack = dataclasses.replace(stack, policy=e.cache.policy)
    return dataclasses.replace(stack, sets=_sets(stack, given))


def build_layout(
    given: Mapping[str, Entry],
    features: Mapping[str, FeatureSpec | str] | None,
    bounds: str,
    backend: str,
    output_dtype: Any = jnp.float32,
    read_only: bool = False,
    mesh_config: MeshConfig | None = None,
) -> Layout:
    """Stacks a collection's tables."""
    checks.known("bounds", bounds, BOUNDS)
    output_dtype = checks.dtype(output_dtype, "output_dtype", OUTPUT_DTYPES)
    for name, entry in given.items():
        if output_dtype == jnp.uint8 and entry.optimizer.rule.trains:
            raise ValueError(
                f"uint8 output has no gradient, so table {name!r} would never train. Ask for it "
                "when serving, in jtbe.quant.quantize."
            )
    index = {name: i for i, name in enumerate(sorted(given))}
    groups: dict[tuple[str, Placement, str | None], list[str]] = {}
    owners = {}
    for name in index:
        placement, owners[name] = placements.resolve(name, given[name].sharding, mesh_config)
        alone = given[name].alone or given[name].kept_rows is not None
        key = stack_prefix(given[name]), placement, name if alone else None
        groups.setdefault(key, []).append(name)

    stacks = [
        make_stack(given, index, placement, {name: owners[name] for name in names})
        for (_, placement, _), group in groups.items()
        for names in within_int32(group, given)
    ]
    return Layout(
        dict(sorted((table.name, table) for stack in stacks for table in stack.tables)),
        dict(sorted((stack.key, stack) for stack in stacks)),
        _features(features, given),
        bounds,
        backend,
        output_dtype,
        read_only,
        mesh_config,
    )
