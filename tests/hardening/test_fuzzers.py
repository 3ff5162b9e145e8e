"""Short seeded runs of the fuzzers, for `make fuzz`. JTBE_FUZZ_TIMES multiplies their length."""

import hashlib
import os
import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jtbe
import piped
from jtbe import quant
from support import column_shards, scenarios
from support.cases import OPTIMIZERS, Case

TIMES = float(os.environ.get("JTBE_FUZZ_TIMES", 1))


def fuzz(command, runs, folder):
    """Runs a fuzzer, and returns its coverage at the start and at the end."""
    options = [
        "-seed=1",
        f"-runs={round(runs * TIMES)}",
        "-timeout=60",
        f"-artifact_prefix={folder}/",
    ]
    done = subprocess.run([*command, *options], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    first, *_, last = map(int, re.findall(r"cov: (\d+)", done.stderr))
    return first, last


def train_once(tables, inputs):
    """Calls the handlers of the lookup, the weights' gradient, the norm and the update."""

    def total(inputs):
        return sum(output.sum() for output in jtbe.lookup(tables, inputs).values())

    out, pullback = jtbe.vjp(tables, inputs)
    grads = jax.tree.leaves(jax.grad(total, allow_int=True)(inputs))
    weight_grads = [grad for grad in grads if grad.dtype == np.float32]
    return weight_grads, jtbe.global_norm(pullback(out)), jtbe.update(tables, pullback(out))


def train_a_variant(index, optimizer):
    """Trains a tiny table. Its dim, dtype, memory and inputs each cycle with `index`."""
    dim = [3, 16, 20][index % 3]
    dtype = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8"][index % 5]
    is_cached = index % 4 == 0
    spec = {"memory": "host", "cache": jtbe.Cache(1)} if is_cached else {}
    spec["track_changes"] = index % 3 == 0
    features = {"p": ("t", "mean"), "u": ("t", None)}
    case = Case(index, {"t": (5, dim, optimizer)}, features, "cpu", {"t": dtype}, spec=spec)
    if index % 2 == 0:
        jagged_feature, dense_feature, shards = "p", "u", None
    else:
        jagged_feature, dense_feature, shards = "u", "p", 2
    arrays = case.ragged([jagged_feature], 2, 3, weighted=index % 3 == 0, shards=shards)[0]
    inputs = {jagged_feature: jtbe.Jagged(*arrays), dense_feature: case.ids("p", (2, 2))}
    tables = jtbe.prefetch(case.tables, inputs) if is_cached else case.tables
    jax.block_until_ready(jax.jit(train_once)(tables.with_backend("asan"), inputs))


def train_a_dynamic_table(eviction, dtype):
    """Calls the handlers that find, claim, and read absent ids, on a table of one group."""
    specs = {"t": jtbe.TableSpec(1024, 2, dtype=dtype, dynamic=jtbe.Dynamic(eviction))}
    features = {"p": jtbe.FeatureSpec("t", "mean"), "u": jtbe.FeatureSpec("t", None)}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.rowwise_adagrad(1), backend="asan")
    ids = jtbe.raw_ids([5, 2**40, -1, 5])
    inputs = {"p": jtbe.Jagged(ids, np.int32([0, 1, 4]), np.ones(4, np.float32)), "u": ids}
    for _ in range(2):
        *_, tables = jax.block_until_ready(jax.jit(train_once)(tables, inputs))


def make_calls():
    """Calls every handler, rule and format, on so little data that most bytes are descriptors."""
    key_by_rule = {rule: key for key, (rule, _) in OPTIMIZERS.items()}
    for index, optimizer in enumerate([*key_by_rule.values(), "global"]):
        train_a_variant(index, optimizer)
    for name in ("fp8", "int8", "int4", "int2"):
        packed = quant.PackedTable(quant.pack(np.eye(2, 8), name).data, name, 8, [1, -1, 0])
        served = quant.from_packed({"t": packed}, backend="asan")
        jax.block_until_ready(jtbe.lookup(served, {"t": [[0, 1, 2]]}))
    scenarios.every_exchange_kernel("asan")
    train_a_dynamic_table("lfu", "float32")
    train_a_dynamic_table("lru", "int8")
    for optimizer, dtype in [("rowwise", "float32"), ("lamb", "int8"), ("lars", "float8_e4m3fn")]:
        column_shards.check_steps("asan", [optimizer], dtype, 3, 2, bags=2, steps=1)
    specs = {"t": jtbe.TableSpec(3, 2)}
    jax.block_until_ready(jtbe.init(0, specs, optimizer=jtbe.optim.adam(1), backend="asan"))


def test_the_kernels(tmp_path, monkeypatch):
    corpus = tmp_path / "corpus"
    corpus.mkdir()

    def record(request):
        (corpus / hashlib.sha256(request).hexdigest()).write_bytes(request)

    monkeypatch.setattr(piped.load("asan"), "record", record)
    make_calls()
    command = [*piped.UNRANDOMIZED, piped.program("asan", "fuzzer"), corpus, "-reload=0"]
    first, last = fuzz(command, 100_000, tmp_path)
    assert last > first > 1000


@pytest.mark.parametrize(
    ("reader", "runs"), [("packed", 3000), ("checkpoint", 1000), ("chain", 500), ("changes", 1000)]
)
def test_the_readers(reader, runs, tmp_path):
    script = pathlib.Path(__file__).with_name("readers.py")
    first, last = fuzz(
        [sys.executable, script, reader, "-len_control=0", "-max_len=200"], runs, tmp_path
    )
    assert last > first + 10
