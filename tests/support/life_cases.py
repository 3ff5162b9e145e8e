"""Small collections of every placement, memory and dtype, for what follows a model's first run."""

import jax
import jax.numpy as jnp
import numpy as np

import jtbe
from support import meshes

DTYPES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8"]
MEMORIES = {
    "device": {},
    "host": {"memory": "host"},
    "cached": {"memory": "host", "cache": jtbe.Cache(0.3)},
}
# No mesh, and then each placement on a mesh of 2 x 2 devices.
PLACEMENTS = ["none", *meshes.PLACEMENTS[2]]
ADAM = jtbe.optim.adam(0.1, eps=0.05)
ROWS = {"fixed": 301, "small": 7, "dynamic": 2048}
DIM = 12


def mesh_of(placement):
    return None if placement == "none" else meshes.make(2, 2)


def make(placement="none", memory="device", optimizer=ADAM, seed=0, backend="auto", **spec):
    """Returns two tracked tables that share a stack, and a dynamic one."""
    spec = {"sharding": meshes.PLACEMENTS[2].get(placement), **MEMORIES[memory], **spec}
    spec.setdefault("track_changes", True)
    specs = {
        name: jtbe.TableSpec(
            rows, DIM, dynamic=jtbe.Dynamic() if name == "dynamic" else None, **spec
        )
        for name, rows in ROWS.items()
    }
    return jtbe.init(seed, specs, optimizer=optimizer, mesh=mesh_of(placement), backend=backend)


def inputs(seed):
    """Returns a batch. A few of them overfill the dynamic table."""
    rng = np.random.default_rng(seed)
    return {
        "fixed": rng.integers(-1, 301, (8, 3)).astype(np.int32),
        "small": rng.integers(0, 7, (8, 1)).astype(np.int32),
        "dynamic": jtbe.raw_ids(rng.integers(0, 6000, (8, 120)) << 25),
    }


@jax.jit
def _step(tables, ids, key):
    output, pullback = jtbe.vjp(tables, ids)
    cotangent = jax.tree.map(lambda out: jax.random.normal(key, out.shape, out.dtype), output)
    return jtbe.update(tables, pullback(cotangent))


def train(tables, *seeds):
    """Takes a step on the `inputs` of each seed, which it first brings into any cache."""
    for seed in seeds:
        ids = {name: value for name, value in inputs(seed).items() if name in tables.features}
        if any(spec.cache for spec in tables.specs.values()):
            tables = jtbe.prefetch(tables, ids)
        tables = _step(tables, ids, jax.random.key(seed))
    return tables


def looked_up(tables, name):
    """Returns what a lookup gives for each row of a table, in float64, and those rows' ids."""
    spec = tables.specs[name]
    if spec.dynamic is None:
        ids = given = np.arange(spec.rows)
    else:
        ids = tables.state_dict()["tables"][name]["ids"]
        given = jtbe.raw_ids(ids)
    rows = np.asarray(jtbe.lookup(tables, {name: given})[name].astype(jnp.float32), np.float64)
    is_held = ids != 2**64 - 1 if spec.dynamic else slice(None)
    return rows[is_held], ids[is_held]


def assert_same_bits(a, b):
    """Asserts that two collections have the same state dict, byte for byte."""

    def as_bytes(state):
        return jax.tree.map(
            lambda leaf: (np.asarray(leaf).dtype, np.asarray(leaf).tobytes()), state
        )

    a, b = as_bytes(a.state_dict()), as_bytes(b.state_dict())
    assert a.keys() == b.keys()
    for name in a["tables"]:
        assert a["tables"][name].keys() == b["tables"][name].keys()
        assert [
            key for key, value in a["tables"][name].items() if value != b["tables"][name][key]
        ] == []
    assert a["step"] == b["step"]
