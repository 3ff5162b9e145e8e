"""What tables hold, and what a batch asks of them."""

import logging
from typing import Any

import numpy as np

from jtbe._src.base.logs import logger
from jtbe._src.base.text_table import render
from jtbe._src.inputs import host_check
from jtbe._src.inputs.csr import Inputs
from jtbe._src.layout.stack_arrays import Role
from jtbe._src.layout.structure import Layout, Table, layout_of, total_bytes

# The figures that have a total.
_ADDED = (
    "rows",
    "weight_bytes",
    "slot_bytes",
    "index_bytes",
    "stamp_bytes",
    "cache_bytes",
    "ids",
    "distinct_ids",
    "bad_ids",
)


class Summary(dict[str, dict[str, Any]]):
    """A dict of figures by table, which prints as a table."""

    def __str__(self) -> str:
        columns = list(next(iter(self.values())))
        totals = [
            sum(figures[column] for figures in self.values()) if column in _ADDED else ""
            for column in columns
        ]
        rows = [[name, *figures.values()] for name, figures in self.items()]
        return render(["table", *columns], [*rows, ["total", *totals]])


def _size_figures(layout: Layout, table: Table) -> dict[str, Any]:
    """Returns the figures of a table that need no inputs."""
    stack = layout.stacks[table.stack]
    alone = stack.alone(table)
    figures = {
        "rows": table.rows,
        "dim": table.dim,
        "dtype": str(stack.format),
        "optimizer": "optax" if layout.has_dense_gradients else stack.kind,
        "weight_bytes": total_bytes(alone.weights().values()),
        "slot_bytes": total_bytes(map(alone.whole_shape, alone.names(Role.SLOT, Role.ROW_STATE))),
    }
    if layout.has_dynamic_tables:
        figures["index_bytes"] = total_bytes(map(alone.whole_shape, alone.names(Role.INDEX)))
    if any(other.has_stamps for other in layout.stacks.values()):
        figures["stamp_bytes"] = total_bytes(map(alone.whole_shape, alone.names(Role.CHANGE_STAMP)))
    if any(other.memory != "device" for other in layout.stacks.values()):
        share_of_cache = table.rows / sum(other.rows for other in stack.tables)
        figures["memory"] = stack.memory
        figures["cache_bytes"] = round(share_of_cache * stack.lines * stack.local.line_bytes)
    return figures


def _input_figures(table: Table, ids_by_feature: list[np.ndarray], bags: int) -> dict[str, Any]:
    """Returns the figures of the ids that a batch has for a table, in so many bags."""
    ids = np.concatenate([np.zeros(0, np.int32), *ids_by_feature])
    ids = ids[ids != -1]
    good = ids.astype(np.uint64) if table.dynamic else ids[(ids >= 0) & (ids < table.rows)]
    rows, counts = np.unique(good, return_counts=True)
    return {
        "ids": ids.size,
        "distinct_ids": rows.size,
        "bad_ids": ids.size - int(counts.sum()),
        "mean_bag_length": ids.size / bags if bags else None,
        "hottest_row": int(rows[counts.argmax()]) if rows.size else None,
        "hottest_count": int(counts.max(initial=0)),
    }


def _summary(layout: Layout) -> Summary:
    return Summary({name: _size_figures(layout, table) for name, table in layout.tables.items()})


def summary(tables: object, inputs: Inputs | None = None) -> Summary:
    """Returns a dict of figures for each table, which prints as a table.

    Args:
      tables: `Tables`, or an embedding module.
      inputs: a batch on the host, as for `jtbe.lookup`.

    Returns:
      For each table, `rows`, `dim`, `dtype`, `optimizer`, `weight_bytes` (with any scales) and
      `slot_bytes`. If any table is dynamic, there is also `index_bytes`, and if a fixed one tracks
      its changes, `stamp_bytes`. If any is in host memory, there are `memory` and, for one device,
      `cache_bytes`. Inputs add `ids` (without padding), `distinct_ids`, `bad_ids`,
      `mean_bag_length`, `hottest_row` (a dynamic table's is a raw id) and `hottest_count`, over all
      the features of the table.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> item = jtbe.summary(tables, {"item": [[3, 7], [7, -1]]})["item"]
      >>> item["weight_bytes"], item["mean_bag_length"], item["hottest_row"]
      (3200, 1.5, 7)
    """
    layout = layout_of(tables)
    result = _summary(layout)
    if inputs is None:
        return result
    ids: dict[str, list[Any]] = {name: [] for name in layout.tables}
    bags = dict.fromkeys(layout.tables, 0)
    for id_batch in host_check.host_id_batches(layout, inputs, "summary"):
        for feature, live, count in host_check.live_positions(id_batch):
            name = layout.features[feature].table
            ids[name].append(np.ravel(np.asarray(id_batch.ids)[live]))
            bags[name] += count
    for name, table in layout.tables.items():
        result[name] |= _input_figures(table, ids[name], bags[name])
    return result


def log(layout: Layout) -> None:
    """Logs the summary of new tables, at level INFO."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("New tables:\n%s", _summary(layout))
