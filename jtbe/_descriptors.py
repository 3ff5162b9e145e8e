"""The arrays that tell a kernel what to do. ffi/common/descriptors.h holds the C++ side."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._layout import Layout
from jtbe._parts import Part
from jtbe._specs import POOLINGS

# The fields of Hyper in ffi/common/optimizers.h. The first three change from step to step.
HYPER = (
    *("rate", "correction1", "correction2"),
    *("max_gradient", "eps", "decay", "l2", "max_norm", "mix1", "mix2"),
)
_SEGMENT = np.dtype(
    [
        *((name, "i4") for name in ("part", "table", "label", "pooling", "shard")),
        *((name, "i4") for name in ("first_bag", "bags", "bag_length", "stride")),
        ("base", "<i8"),
    ]
)


def _placements(layout: Layout, part: Part) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each segment's feature, and its fields from `shard` on."""
    shape = part.output_shape(layout)
    width = shape[-1]
    if part.offsets is None:
        bag_length = part.ids.shape[-1] if part.pooled else 1
        yield part.features[0], (0, 0, math.prod(shape[:-1]), bag_length, width, 0)
        return
    dims = part.dims(layout)
    for shard in range(math.prod(shape[:-2])):
        base = shard * shape[-2] * width
        for i, feature in enumerate(part.features):
            yield feature, (shard, i * part.batch, part.batch, 0, width, base)
            base += dims[i] if part.pooled else 0


def segments(layout: Layout, parts: Sequence[Part]) -> tuple[np.ndarray, str]:
    """The segments, and the labels by which reports name them."""
    labels: dict[str, int] = {}
    rows = []
    for index, part in enumerate(parts):
        for feature, placement in _placements(layout, part):
            pooling = POOLINGS.index(layout.features[feature].pooling if part.pooled else None)
            label = labels.setdefault(feature, len(labels))
            rows.append((index, layout.table_of(feature).index, label, pooling, *placement))
    # repr escapes the tabs and newlines of users' names.
    text = "".join(f"feature {name!r}\t{layout.table_of(name)}\n" for name in labels)
    return np.array(rows, _SEGMENT).view(np.int32).reshape(-1, _SEGMENT.itemsize // 4), text


def stacks_read(layout: Layout, parts: Iterable[Part]) -> list[str]:
    return sorted({layout.table_of(feature).stack for part in parts for feature in part.features})


def tables(layout: Layout, stacks: Collection[str]) -> np.ndarray:
    """Where each table lies, in a call that holds these stacks."""
    index = {key: i for i, key in enumerate(stacks)}
    rows = [(index.get(t.stack, -1), t.first_row, t.rows) for t in layout.tables.values()]
    return np.array(rows, np.int32)


def fixed_hyper(layout: Layout) -> np.ndarray:
    """Each table's settings, without those that depend on the step."""
    result = np.zeros((len(layout.tables), len(HYPER)), np.float32)
    for table in layout.tables.values():
        for name, value in table.optimizer.settings:
            result[table.index, HYPER.index(name)] = value
    return result


def _rates(layout: Layout, step: jax.Array) -> Any:
    rates = [table.optimizer.learning_rate for table in layout.tables.values()]
    result: Any = np.array([0 if callable(rate) else rate for rate in rates], np.float32)
    for schedule in dict.fromkeys(rate for rate in rates if callable(rate)):
        users = np.array([rate == schedule for rate in rates])
        value = jnp.asarray(schedule(step), jnp.float32)
        if value.shape != ():
            raise ValueError(
                f"the schedule of table {list(layout.tables)[users.argmax()]!r} returned shape "
                f"{value.shape}. It must return one number."
            )
        result = jnp.where(users, value, result)
    return result


def hyper(layout: Layout, step: jax.Array, overrides: jax.Array) -> jax.Array:
    """Each table's settings after `step` updates. `overrides` has rows (is set, rate)."""
    fixed = fixed_hyper(layout)
    rate = jnp.where(overrides[:, 0] != 0, overrides[:, 1], _rates(layout, step))
    mix = fixed[:, [HYPER.index("mix1"), HYPER.index("mix2")]]
    corrections: Any = np.ones_like(mix)
    if mix.any():
        # 1 - b**t by expm1, since float32 holds 0.999 to only four digits of its distance from 1.
        log_b = np.log(np.where(mix == 0, 1e-30, np.maximum(1 - mix.astype(np.float64), 1e-30)))
        corrections = -1 / jnp.expm1(log_b.astype(np.float32) * (step.astype(jnp.float32) + 1))
    return jnp.concatenate([rate[:, None], corrections, fixed[:, 3:]], axis=1)
