"""Where each table lies: the static half of a `Tables`.

The stacks' keys, shapes and order of tables are a stored format, since Orbax saves the leaves.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from jtbe import _checks, _optimizer
from jtbe._optimizer import SLOTS, Optimizer
from jtbe._ragged import INT32_MAX
from jtbe._specs import FeatureSpec, TableSpec

# In the order of the Bounds enum in ffi/common/descriptors.h.
BOUNDS = ("ignore", "warn", "error")


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    index: int  # In order of name.
    rows: int
    dim: int
    optimizer: Optimizer
    stack: str
    first_row: int

    @property
    def frozen(self) -> bool:
        return self.optimizer.kind == "frozen"

    def __str__(self) -> str:
        return f"table {self.name!r} ({self.rows:,} rows)"


@dataclasses.dataclass(frozen=True)
class Stack:
    """Tables of one dim and kind of optimizer, which share their arrays."""

    key: str
    kind: str
    dim: int
    tables: tuple[Table, ...]

    @property
    def rows(self) -> int:
        return self.tables[-1].first_row + self.tables[-1].rows

    def shapes(self, rows: int | None = None) -> dict[str, tuple[int, ...]]:
        """The weights and slots, in the kernels' order."""
        rows = self.rows if rows is None else rows
        slots = {s.name: (rows,) if s.per_row else (rows, self.dim) for s in SLOTS[self.kind]}
        return {"weight": (rows, self.dim), **slots}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layout:
    tables: Mapping[str, Table]
    stacks: Mapping[str, Stack]
    features: Mapping[str, FeatureSpec]  # In declared order.
    bounds: str
    backend: str

    def table(self, name: str) -> Table:
        _checks.known("table", name, self.tables)
        return self.tables[name]

    def table_of(self, feature: str) -> Table:
        return self.tables[self.features[feature].table]

    @property
    def trainable(self) -> bool:
        return any(stack.kind != "frozen" for stack in self.stacks.values())

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        return tuple(self.tables.values()), tuple(self.features.items()), self.bounds, self.backend

    # jit compares layouts on every call, so the usual case must not depend on their size.
    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash((len(self.tables), len(self.features), next(iter(self.stacks))))

    def __repr__(self) -> str:
        shown = [
            f"{t.name!r}: {t.rows:,} x {t.dim} {t.optimizer.kind}"
            for t in list(self.tables.values())[:8]
        ]
        return "{" + ", ".join(shown + ["..."] * (len(self.tables) > 8)) + "}"


def _named(specs: Any, kind: str, example: str) -> Mapping[str, Any]:
    if not isinstance(specs, Mapping):
        raise TypeError(f"{kind}s must be a dict, as in {example}, not a {type(specs).__name__}.")
    if not specs:
        raise ValueError(f"{kind}s is empty. Give at least one, as in {example}.")
    for name in specs:
        if not isinstance(name, str):
            raise TypeError(f"a {kind}'s name must be a string, not {name!r}.")
    return specs


def _features(
    features: Mapping[str, FeatureSpec | str] | None, tables: Mapping[str, TableSpec]
) -> dict[str, FeatureSpec]:
    if features is None:
        return {name: FeatureSpec(name) for name in tables}
    result = {}
    for name, spec in _named(features, "feature", '{"history": "item"}').items():
        if not isinstance(spec, str | FeatureSpec):
            raise TypeError(
                f"feature {name!r} must be a table's name or a jtbe.FeatureSpec, not {spec!r}."
            )
        result[name] = FeatureSpec(spec) if isinstance(spec, str) else spec
        try:
            _checks.known("table", result[name].table, tables)
        except ValueError as error:
            raise ValueError(f"feature {name!r}: {error}") from None
    return result


def _within_int32(names: list[str], specs: Mapping[str, TableSpec]) -> Iterator[list[str]]:
    """Cuts tables into groups whose rows an int32 can number."""
    group: list[str] = []
    rows = 0
    for name in names:
        if rows + specs[name].rows > INT32_MAX:
            yield group
            group, rows = [], 0
        group.append(name)
        rows += specs[name].rows
    yield group


def _stack_key(kind: str, names: list[str], specs: Mapping[str, TableSpec]) -> str:
    """Names a stack after its contents, so that a restore into other tables fails."""
    contents = json.dumps([[name, specs[name].rows] for name in names])
    fingerprint = hashlib.sha256(contents.encode()).hexdigest()[:12]
    spec = specs[names[0]]
    return f"{spec.dtype.name}_d{spec.dim}_{kind}_{fingerprint}"


def plan(
    specs: Mapping[str, TableSpec],
    features: Mapping[str, FeatureSpec | str] | None,
    optimizer: Optimizer | None,
    bounds: str,
    backend: str,
) -> Layout:
    """Checks a collection's specs and stacks its tables."""
    _optimizer.check(optimizer)
    _checks.known("bounds", bounds, BOUNDS)
    optimizers = {}
    groups: dict[tuple[int, str], list[str]] = {}
    for name in sorted(_named(specs, "table", '{"item": jtbe.TableSpec(rows, dim)}')):
        if not isinstance(specs[name], TableSpec):
            raise TypeError(f"table {name!r} must be a jtbe.TableSpec, not {specs[name]!r}.")
        chosen = specs[name].optimizer or optimizer
        if chosen is None:
            raise ValueError(
                f"table {name!r} has no optimizer. Give it one, or jtbe.optim.frozen()."
            )
        optimizers[name] = chosen
        groups.setdefault((specs[name].dim, chosen.kind), []).append(name)

    index = {name: i for i, name in enumerate(optimizers)}
    tables, stacks = {}, {}
    for (dim, kind), group in groups.items():
        for names in _within_int32(group, specs):
            key = _stack_key(kind, names, specs)
            first_row = 0
            for name in names:
                rows = specs[name].rows
                tables[name] = Table(name, index[name], rows, dim, optimizers[name], key, first_row)
                first_row += rows
            stacks[key] = Stack(key, kind, dim, tuple(tables[name] for name in names))
    return Layout(
        dict(sorted(tables.items())),
        dict(sorted(stacks.items())),
        _features(features, specs),
        bounds,
        backend,
    )
