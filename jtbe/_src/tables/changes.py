"""`Changes`, and its bytes: a stored format that docs/formats.md describes."""

import dataclasses
import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jtbe._src.base import checks, exact_counter
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.types import Array
from jtbe._src.formats.row_formats import Format

# The arrays that a table's changes have beside its stack's: the rising numbers of the rows, and the
# factor of global decay that each owes, `[n, 1]`.
ROWS = "(rows)"
OWED = "(owed)"

_MAGIC = b"jtbe-changes"
_VERSION = 1
# The magic, the version, the length of the JSON header, and the checksum of all that follows.
_PREFIX = struct.Struct(f"<{len(_MAGIC)}sIQQ")
# Arrays have at least so many rows, so that all small changes share their programs.
_FEWEST_ROWS = 256
# Beyond so many, padding adds at most a quarter.
_MANY_ROWS = 1 << 16


@dataclasses.dataclass(frozen=True)
class Source:
    """What is static about the table that some changes come from.

    Attributes:
      optimizer: its `Optimizer.kind`.
      largest: a bound on the size of the changed values, or infinity if one is not finite. It is
        static so that a format that cannot hold them is refused before anything is donated.
    """

    rows: int
    dim: int
    format: Format
    optimizer: str
    is_dynamic: bool
    largest: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TableChanges:
    """One table's changed rows.

    Attributes:
      arrays: their entries of the stack's arrays, beside `ROWS` and any `OWED`. They are `padded`.
      counters: the table's counters that follow its rows, each `[3]`.
    """

    source: Source = dataclasses.field(metadata={"static": True})
    arrays: Mapping[str, Array]
    counters: Mapping[str, Array]

    @property
    def count(self) -> int:
        return int((np.asarray(self.arrays[ROWS]) >= 0).sum())


def padded(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Pads a table's changes with row -1 to one of a few sizes, so that few programs serve."""
    count = len(arrays[ROWS])
    power_of_two = max(1 << (count - 1).bit_length(), _FEWEST_ROWS)
    unit = power_of_two if count <= _MANY_ROWS else power_of_two // 8
    spare = ceil_div(max(count, 1), unit) * unit - count
    result = {}
    for name, rows in arrays.items():
        padding = np.full((spare, *rows.shape[1:]), -1 if name == ROWS else 0, rows.dtype)
        result[name] = np.concatenate([rows, padding])
    return result


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Changes:
    """The rows of some tables that were written between two steps, from `Tables.changes`.

    They are a pytree on the host, which `Tables.with_changes` takes, under `jit` too. Use their
    methods, not their fields.
    """

    tables: Mapping[str, TableChanges]
    first_step: Array  # These two are exact counters.
    step: Array
    max_counter: Array | None
    # The tracked tables of which they have only some rows, or none.
    incomplete: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def since(self) -> int:
        """The step count after which they begin."""
        return exact_counter.decode(self.first_step)

    @property
    def step_count(self) -> int:
        """The step count of the tables that they come from, and so the `since` of the next."""
        return exact_counter.decode(self.step)

    @property
    def rows(self) -> dict[str, np.ndarray]:
        """The numbers of each table's changed rows, rising. A fixed table's are its ids."""
        return {
            name: np.array(table.arrays[ROWS])[: table.count] for name, table in self.tables.items()
        }

    def __repr__(self) -> str:
        if not all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(self)):
            return f"Changes(of {list(self.tables)})"
        counts = {name: table.count for name, table in self.tables.items()}
        return f"Changes(since={self.since}, step_count={self.step_count}, rows={counts})"

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return Changes.from_bytes, (self.to_bytes(),)

    def __bytes__(self) -> bytes:
        return self.to_bytes()

    def to_bytes(self) -> bytes:
        """Encodes the changes, to send or to store them.

        Returns:
          Bytes with a checksum, which `Changes.from_bytes` reads in this release and later ones.

        Example:
          >>> specs = {"item": jtbe.TableSpec(100, 8, track_changes=True)}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> data = tables.reset_rows("item", [3, 7]).changes(since=0).to_bytes()
        """
        tables, parts = {}, []
        for name, table in self.tables.items():
            count = table.count
            arrays = {key: np.asarray(rows)[:count] for key, rows in table.arrays.items()}
            tables[name] = {
                "source": dataclasses.asdict(table.source),
                "counters": {kind: exact_counter.decode(n) for kind, n in table.counters.items()},
                "arrays": {key: [rows.dtype.name, *rows.shape] for key, rows in arrays.items()},
            }
            parts += [rows.tobytes() for rows in arrays.values()]
        largest = None if self.max_counter is None else float(self.max_counter)
        steps = {"since": self.since, "step": self.step_count}
        header = json.dumps(
            {**steps, "max_counter": largest, "incomplete": self.incomplete, "tables": tables}
        ).encode()
        checksum = xxhash.xxh3_64(header)
        for part in parts:
            checksum.update(part)
        prefix = _PREFIX.pack(_MAGIC, _VERSION, len(header), checksum.intdigest())
        return b"".join([prefix, header, *parts])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Changes":
        """Decodes what `to_bytes` gave. Nothing in it is run as code.

        Args:
          data: all of those bytes.

        Returns:
          The same `Changes`.

        Raises:
          ValueError: if the bytes are of something else, damaged, or of a later format.

        Example:
          >>> specs = {"item": jtbe.TableSpec(100, 8, track_changes=True)}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> data = tables.reset_rows("item", [3, 7]).changes(since=0).to_bytes()
          >>> jtbe.Changes.from_bytes(data).rows["item"].tolist()
          [3, 7]
        """
        view = memoryview(data).cast("B")
        if len(view) < _PREFIX.size or view[: len(_MAGIC)] != _MAGIC:
            raise ValueError("these bytes are not from Changes.to_bytes. Pass all that it gave.")
        _, version, header_size, checksum = _PREFIX.unpack_from(view)
        if version > _VERSION:
            raise ValueError(
                f"these changes have format {version}, and this jtbe reads up to {_VERSION}. "
                "Upgrade it."
            )
        body = view[_PREFIX.size :]
        try:
            if version != _VERSION or xxhash.xxh3_64_intdigest(body) != checksum:
                raise ValueError
            return _parsed(json.loads(bytes(body[:header_size])), body[header_size:])
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise ValueError(
                "these changes are damaged or cut short. Ask for them again, with the same since=."
            ) from None


def _require_consistent(source: Source, arrays: Mapping[str, np.ndarray]) -> None:
    """Raises unless a table's arrays hold rows of its format, as a faulty writer's may not."""
    rows = arrays[ROWS]
    expected = source.format.arrays(len(rows), checks.count(source.dim, "dim"))
    expected[ROWS] = jax.ShapeDtypeStruct((len(rows),), np.int32)
    for name, wanted in expected.items():
        if (arrays[name].shape, arrays[name].dtype) != (wanted.shape, wanted.dtype):
            raise ValueError
    checks.flag(source.is_dynamic, "is_dynamic")
    is_within = (rows >= 0) & (rows < checks.count(source.rows, "rows"))
    if not (is_within.all() and source.largest >= 0 and isinstance(source.optimizer, str)):
        raise ValueError
    if any(len(array) != len(rows) for array in arrays.values()):
        raise ValueError


def _parsed(header: Mapping[str, Any], data: memoryview) -> Changes:
    """Returns the changes that a header describes, whose arrays follow each other in `data`."""
    tables, offset = {}, 0
    for name, table in header["tables"].items():
        arrays = {}
        for key, (dtype, *shape) in table["arrays"].items():
            rows = np.frombuffer(data, jnp.dtype(dtype), math.prod(shape), offset)
            arrays[key], offset = rows.reshape(shape), offset + rows.nbytes
        source = Source(**{**table["source"], "format": Format(**table["source"]["format"])})
        _require_consistent(source, arrays)
        counters = {kind: exact_counter.on_host(n) for kind, n in table["counters"].items()}
        tables[name] = TableChanges(source, padded(arrays), counters)
    if offset != len(data):
        raise ValueError
    largest = None if header["max_counter"] is None else np.array(header["max_counter"], np.float32)
    steps = exact_counter.on_host(header["since"]), exact_counter.on_host(header["step"])
    return Changes(tables, *steps, largest, tuple(map(str, header["incomplete"])))
