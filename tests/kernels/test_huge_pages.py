"""On a CPU, new and rewritten tables ask for huge pages, on which later steps are faster."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtbe
from jtbe import optim
from support import meshes
from support.cases import jit_step

pytestmark = pytest.mark.skipif(
    not pathlib.Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="this system has no transparent huge pages",
)

# The C library maps an array of over 32 MiB anew, so it cannot inherit the advice for an older one.
ROWS, DIM = 33 << 10, 256
IDS, VALUES = np.arange(3, dtype=np.int32), np.ones((3, DIM), np.float32)


def asks_for_huge_pages(shard):
    middle = shard.unsafe_buffer_pointer() + shard.nbytes // 2
    mappings = pathlib.Path("/proc/self/smaps").read_text()
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:([^\n]*)"
    for start, end, flags in re.findall(pattern, mappings, re.DOTALL | re.MULTILINE):
        if int(start, 16) <= middle < int(end, 16):
            return "hg" in flags.split()
    raise AssertionError("the array is in no mapping")


def on_huge_pages(tables):
    """Returns the answers for all the large arrays, as a set."""
    arrays = jax.block_until_ready(jax.tree.leaves(tables))
    shards = [shard.data for array in arrays for shard in array.addressable_shards]
    return {asks_for_huge_pages(shard) for shard in shards if shard.nbytes > 32 << 20}


def make(optimizer=None, mesh=None, **spec):
    optimizer = optimizer or optim.adagrad(1, initial_accumulator=0.1)
    with jax.default_device(jax.devices("cpu")[0]):
        specs = {"t": jtbe.TableSpec(ROWS, DIM, **spec)}
        return jtbe.init(0, specs, optimizer=optimizer, mesh=mesh, backend="cpu")


@pytest.mark.parametrize("devices", [None, 2])
def test_slots_that_do_not_start_at_zero(devices):
    yogi = optim.from_optax(optax.scale_by_yogi(), 1, name="yogi")
    tables = make(yogi, devices and meshes.make(devices))
    assert on_huge_pages(tables) == {True}
    assert (np.asarray(tables.slot("t", "nu")) == np.float32(1e-6)).all()


def test_setters_changes_and_warm_starts(tmp_path):
    tables = make(track_changes=True)
    assert on_huge_pages(jax.tree.map(jnp.copy, tables)) == {False}
    assert on_huge_pages(tables.with_weight("t", VALUES, IDS)) == {True}
    assert on_huge_pages(tables.with_weight("t", tables.weight("t"))) == {True}
    assert on_huge_pages(tables.with_weight("t", np.ones((ROWS, DIM), np.float32))) == {True}
    changes = jit_step(tables, {"t": IDS}, 1.0).changes(since=0)
    assert on_huge_pages(tables.with_changes(changes)) == {True}
    jtbe.checkpoint.save(tmp_path / "c", tables)
    assert on_huge_pages(jtbe.checkpoint.warm_start(tmp_path / "c", tables)[0]) == {True}


def test_dynamic_tables():
    tables, ids = make(dynamic=jtbe.Dynamic()), jtbe.raw_ids(IDS)
    assert on_huge_pages(tables.with_weight("t", VALUES, ids)) == {True}
    assert on_huge_pages(tables.remove("t", ids)) == {True}
    assert on_huge_pages(tables.expire("t", 1)) == {True}
