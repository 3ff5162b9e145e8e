"""A step on column shards that all lie on one device, so that one GPU can check its kernels."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jtbe
from jtbe._src.base import ordering
from jtbe._src.kernels import hyperparams
from jtbe._src.layout import placements
from jtbe._src.sharded.local_shard import LocalShard, Received
from jtbe._src.storage import column_split
from support.cases import assert_close, make_optimizer, spacing, values_of


@functools.partial(jax.jit, static_argnums=3)
def _step_both_ways(tables, batch, cotangent, shards):
    """Returns the tables after a plain step, and after one in which `vmap` plays the mesh."""
    _, pullback = jtbe.vjp(tables, batch)
    expected = jtbe.update(tables, pullback(cotangent))

    ((key, whole),) = tables.layout.stacks.items()
    mesh_config = placements.make_mesh_config(jax.sharding.AbstractMesh((shards,), ("x",)), None)
    layout = dataclasses.replace(tables.layout, mesh_config=mesh_config)
    stack = dataclasses.replace(whole, placement=mesh_config.placement((), (), ("x",)))
    state = tables.step, tables.rates, tables.seed, expected.max_counter
    hyper, count = hyperparams.current(layout, *state), len(stack.tables)

    @functools.partial(jax.vmap, in_axes=1, out_axes=1, axis_name="x")
    def on_each_shard(arrays, by_bag):
        shard = LocalShard(layout, stack, hyper)
        runs = [len(cotangent)] * count, np.arange(count, dtype=np.int32)[None]
        bags = shard.bags(batch.values[None], batch.offsets[None], batch.weights[None], *runs)
        received = Received(bags, len(batch.values), by_bag[None])
        return shard.update(arrays, [received], ordering.no_token())

    by_bag = jnp.concatenate(jnp.split(cotangent, count, axis=1))
    shares = {name: column_split.split(stack, name, x) for name, x in tables.stacks[key].items()}
    shares = on_each_shard(shares, column_split.split(stack, "weight", by_bag))
    joined = {name: column_split.join(stack, name, x) for name, x in shares.items()}
    return expected, dataclasses.replace(expected, stacks={key: joined})


def check_steps(backend, optimizers, dtype, dim, shards, bags=12, steps=3):
    """Checks steps on a table for each of these keys of OPTIMIZERS, which must share a rule."""
    rng = np.random.default_rng(0)
    specs = {
        key: jtbe.TableSpec(40, dim, dtype=dtype, optimizer=make_optimizer(key))
        for key in sorted(optimizers)
    }
    tables = jtbe.init(0, specs, backend=backend)
    for _ in range(steps):
        lengths = rng.integers(0, 6, (len(specs), bags))
        # Half the ids are of one row, and some are padding.
        ids = np.where(rng.random(lengths.sum()) < 0.5, 7, rng.integers(-1, 40, lengths.sum()))
        weights = rng.normal(size=len(ids))
        batch = jtbe.Batch.from_lengths(ids, lengths, 5 * lengths.size, weights=weights)
        # No table clips these, which is the senders' job.
        cotangent = rng.uniform(-0.4, 0.4, (bags, len(specs) * dim)).astype(np.float32)
        tables, actual = _step_both_ways(tables, batch, cotangent, shards)
        for name, state in actual.state_dict()["tables"].items():
            expected = tables.state_dict()["tables"][name]
            for slot in state.keys() - {"weight"}:
                assert_close(state[slot], expected[slot], f"{slot} of {name}")
            if dtype == "float32":
                assert_close(state["weight"], expected["weight"], name)
                continue
            # A last bit of float32 can tip a rare rounding. Other random numbers would tip a third.
            assert (state["weight"] == expected["weight"]).mean() > 0.99
            error = np.abs(values_of(state) - values_of(expected))
            assert (error <= 1.001 * spacing(values_of(expected), dtype)).all()
