"""What jtbe.summary reports of tables and of a batch."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jtbe
from jtbe import optim

SPECS = {
    "item": jtbe.TableSpec(1000, 8, optimizer=optim.adam(1, moment_dtype=jnp.bfloat16)),
    "user": jtbe.TableSpec(10, 4),
    "other\n": jtbe.TableSpec(30, 4),
}
FEATURES = {"item": "item", "history": "item", "user": "user"}
LISTS = {"item": [[7], [9]], "history": [[7, 7, -1, 1000], []], "user": [[3], [4]]}


def make():
    return jtbe.EmbeddingBag(SPECS, FEATURES, optimizer=optim.rowwise_adagrad(1), rngs=nnx.Rngs(0))


def test_bytes_are_those_held():
    tables = make().tables
    summary = jtbe.summary(tables)
    assert (summary["item"]["weight_bytes"], summary["item"]["slot_bytes"]) == (32_000, 32_000)
    assert (summary["user"]["weight_bytes"], summary["user"]["slot_bytes"]) == (160, 40)
    total_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(tables.stacks))
    assert sum(row["weight_bytes"] + row["slot_bytes"] for row in summary.values()) == total_bytes


@pytest.mark.parametrize(
    "inputs",
    [
        jtbe.Batch.from_lists(LISTS, 20),
        jtbe.Batch.from_lists(LISTS, shards=2),
        jtbe.Batch.from_lists(LISTS, batch_sizes=[[2, 0], [1, 1], [0, 2]]),
        {"item": [7, 9], "history": jtbe.Jagged([5, 7, 7, 1000, 5], [1, 4, 4]), "user": [[3], [4]]},
    ],
    ids=["batch", "shards", "variable", "dict"],
)
def test_figures_of_a_batch(inputs):
    summary = jtbe.summary(make(), inputs)
    names = "ids", "distinct_ids", "bad_ids", "mean_bag_length", "hottest_row", "hottest_count"
    assert [summary["item"][name] for name in names] == [5, 2, 1, 1.25, 7, 3]
    assert [summary["other\n"][name] for name in names] == [0, 0, 0, None, None, 0]


def test_it_prints_as_a_table_and_is_logged(caplog):
    with caplog.at_level(logging.INFO, "jtbe"):
        text = str(jtbe.summary(make()))
    assert text.splitlines() == [
        "table       rows  dim  dtype    optimizer        weight_bytes  slot_bytes",
        "item       1,000    8  float32  adam                   32,000      32,000",
        "'other\\n'     30    4  float32  rowwise_adagrad           480         120",
        "user          10    4  float32  rowwise_adagrad           160          40",
        "total      1,040                                       32,640      32,160",
    ]
    assert text in caplog.text


def test_traced_inputs_raise():
    with pytest.raises(TypeError, match="summary needs the values on the host"):
        jax.jit(jtbe.summary)(make().tables, {"user": np.array([1])})
