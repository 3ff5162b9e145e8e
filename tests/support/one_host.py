"""One of the two processes of test_hosts.py.

Its arguments are: HOST COORDINATOR FOLDER first|resume.
"""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.serialization import msgpack_serialize
from jax import P
from numpy.testing import assert_array_equal

import jtbe
from jtbe._src.checkpoint import array_files
from support.cases import step_with

step = jax.jit(step_with, donate_argnums=0)


def make(mesh=None, a=None, b=None):
    specs = {
        "a": jtbe.TableSpec(203, 6, sharding=a, track_changes=True),
        "b": jtbe.TableSpec(50, 3, sharding=b),
    }
    specs["c"] = jtbe.TableSpec(2048, 4, sharding=b, dynamic=jtbe.Dynamic("lfu"))
    features = {"a": jtbe.FeatureSpec("a", "mean"), "b": jtbe.FeatureSpec("b", None), "c": "c"}
    return jtbe.init(0, specs, features, optimizer=jtbe.optim.adam(0.1, eps=0.05), mesh=mesh)


def train(tables, steps):
    """Returns the tables after these steps, whose numbers seed their global batches."""
    for n in steps:
        rng = np.random.default_rng(n)
        local_examples = np.split(np.arange(12), jax.process_count())[jax.process_index()]
        bags = [rng.integers(0, 203, length) for length in rng.integers(0, 9, 12)]
        batch = {
            "a": jtbe.Jagged.from_lists([bags[i] for i in local_examples], capacity=100),
            "b": rng.integers(0, 50, (12, 2))[local_examples],
            "c": jtbe.raw_ids(rng.integers(0, 5000, (12, 100))[local_examples] << 30),
        }
        tables = step(tables, jtbe.sharding.global_batch(tables, batch), np.float32(n - 1.5))
    return tables


def last_state(tables):
    """Takes the last step, and changes the dynamic table in the ways that every host must join."""
    tables = train(tables, [3]).remove("c", jtbe.raw_ids(np.arange(500) << 30))
    return tables.expire("c", older_than=1).resized("c", 3072, drop=True).state_dict()


def agrees_on_capacity(tables, host):
    """The hosts have 4 ids and 4,000, and the fullest of their four shards has 3,000."""
    lengths = [1, 1, 1, 1] if host == "0" else [500, 500, 1500, 1500]
    bags = jtbe.Jagged.from_lengths(np.arange(sum(lengths)), lengths, sum(lengths))
    assert jtbe.sharding.global_batch(tables, {"a": bags})["a"].values.shape == (4, 3125)
    if host == "1":  # On a mesh of its own, a host waits for no other.
        alone = jtbe.init(
            0,
            {"a": jtbe.TableSpec(4, 2)},
            optimizer=jtbe.optim.sgd(0.1),
            mesh=jax.sharding.Mesh(jax.local_devices(), ["x"]),
        )
        assert jtbe.sharding.global_batch(alone, bags).values.shape == (2, 3125)
    bags = jtbe.Jagged.from_lengths(np.arange(sum(lengths)), lengths, 5000)
    with ThreadPoolExecutor() as loader:
        batch = loader.submit(jtbe.sharding.global_batch, tables, {"a": bags}).result()
    assert batch["a"].values.shape == (4, 5000)


def die_at_the_second_table():
    """Makes the next save kill this process when it has written one table."""
    original = array_files.create

    def create(folder, identity, table, *args):
        if table.index:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(folder, identity, table, *args)

    array_files.create = create


def raises_on_both_hosts(folder, tables, host):
    """Each of these goes wrong on one host alone. The other must raise too, and not wait."""
    save, restore = jtbe.checkpoint.save, jtbe.checkpoint.restore
    with pytest.raises(FileExistsError, match="Save to a new path"):
        save(f"{folder}/2", tables)
    no_room = OSError("No space left")
    for failing, name in [
        ("1", "jtbe._src.checkpoint.array_files.write"),
        ("0", "jtbe._src.checkpoint.drafts._sync"),
    ]:
        patch = mock.patch(name, side_effect=no_room) if host == failing else nullcontext()
        with patch, pytest.raises(ValueError, match=r"could not be written.*No space left"):
            save(f"{folder}/failed", tables)
    with pytest.raises(ValueError, match="Every host must reach the same folder"):
        save(f"{folder}/failed_on_disk_{host}", tables)
    with pytest.raises(FileNotFoundError, match=r"absent.* has no jtbe\.json"):
        restore(f"{folder}/{'absent' if host == '1' else 2}", tables)
    with pytest.raises(ValueError, match="not the same on every host"):
        restore(f"{folder}/{3 if host == '1' else 2}", tables)
    damage = (
        mock.patch("jtbe._src.checkpoint.array_files.checksum") if host == "1" else nullcontext()
    )
    with damage, pytest.raises(ValueError, match="table 'b' is damaged"):
        restore(f"{folder}/2", tables)


def lives_on(folder, tables, host):
    """Does all that follows a first run, given the tables after step 3."""
    later = jax.tree.map(jax.numpy.copy, tables)
    pending = jtbe.checkpoint.save(f"{folder}/link", later, base=f"{folder}/2", background=True)
    later = train(later, [3, 4])  # These donate the tables, and run collectives meanwhile.
    pending.result()
    no_room = mock.patch("jtbe._src.checkpoint.array_files.write", side_effect=OSError("No space"))
    with no_room if host == "1" else nullcontext(), pytest.raises(ValueError, match="No space"):
        jtbe.checkpoint.save(f"{folder}/failed", later, background=True).result()

    mesh = tables.layout.mesh_config.mesh
    server = jtbe.quant.quantize(jtbe.checkpoint.load(f"{folder}/link", mesh=mesh), "int8")
    server = server.with_changes(later.changes(since=3, names=["a", "c"]), donate=True)
    afresh = jtbe.quant.quantize(later, "int8").state_dict()["tables"]
    for name in "ac":
        jax.tree.map(assert_array_equal, server.state_dict()["tables"][name], afresh[name])
    weight = np.asarray(later.weight("a"))
    _, ids = jtbe.top_k(later, "a", np.ones(6), 3)
    assert_array_equal(ids, np.argsort(-weight.sum(axis=1))[:3])
    assert jtbe.health(later)["a"]["max_norm"] == pytest.approx(
        np.linalg.norm(weight, axis=1).max()
    )

    specs = {
        "a": jtbe.TableSpec(406, 6, sharding=P("x")),
        "c": replace(tables.specs["c"], rows=3072),
    }
    grown = jtbe.init(1, specs, optimizer=jtbe.optim.sgd(1), mesh=mesh)
    grown, _ = jtbe.checkpoint.warm_start(f"{folder}/link", grown, grow="tile")
    assert_array_equal(grown.weight("a"), np.tile(tables.weight("a"), (2, 1)))
    assert grown.stats()["c"]["size"] == tables.stats()["c"]["size"]


def save_through_orbax(folder, tables):
    with ocp.CheckpointManager(f"{folder}/manager") as manager:
        manager.save(3, args=ocp.args.Composite(tables=jtbe.checkpoint.Save(tables)))
        in_background = jtbe.checkpoint.Save(tables, base=f"{folder}/2", background=True)
        manager.save(4, args=ocp.args.Composite(tables=in_background))
    ocp.v1.save_checkpointables(f"{folder}/v1", {"tables": jtbe.checkpoint.Save(tables)})


if __name__ == "__main__":
    host, coordinator, folder, phase = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2 if phase == "first" else 3)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(coordinator, 2, int(host))
    devices = np.array(jax.devices())
    if phase == "first":
        mesh = jax.sharding.Mesh(devices, ["x"])
        tables = train(make(mesh, P("x"), P("x")), range(2))
        jtbe.checkpoint.save(f"{folder}/2", tables)
        agrees_on_capacity(tables, host)
        die_at_the_second_table()
        jtbe.checkpoint.save(f"{folder}/3", train(tables, [2]))
    else:
        mesh = jax.sharding.Mesh(devices.reshape(2, 3), ["h", "x"])
        target = make(mesh, P(None, "x"), jtbe.sharding.TableWise("h", 1, within=P("x")))
        tables = train(jtbe.checkpoint.restore(f"{folder}/2", target), [2])
        with jax.transfer_guard("disallow"):
            jtbe.checkpoint.save(f"{folder}/3", tables)
        raises_on_both_hosts(folder, tables, host)
        save_through_orbax(folder, tables)
        lives_on(folder, tables, host)
        # With no mesh, each host has tables of its own.
        jtbe.checkpoint.save(f"{folder}/own", make().with_weight("b", np.full((50, 3), int(host))))
        Path(folder, f"host{host}").write_bytes(msgpack_serialize(last_state(tables)))
