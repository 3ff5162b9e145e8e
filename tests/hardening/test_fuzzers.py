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
from support.cases import OPTIMIZERS, Case

TIMES = float(os.environ.get("JTBE_FUZZ_TIMES", 1))


def fuzz(command, runs, folder):
    """Returns the coverage at the start and at the end."""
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


def make_calls():
    """Every handler, rule and format, on little data, so that most changes hit a descriptor."""
    dtypes = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8"]
    keys = {kind: key for key, (kind, _) in OPTIMIZERS.items()}
    for i, key in enumerate([*keys.values(), "global"]):
        spec = {"memory": "host", "cache": jtbe.Cache(1)} if i % 4 == 0 else {}
        features = {"p": ("t", "mean"), "u": ("t", None)}
        tables = {"t": (5, [3, 16, 20][i % 3], key)}
        case = Case(i, tables, features, "cpu", {"t": dtypes[i % 5]}, spec=spec)
        jagged = jtbe.Jagged(*case.ragged(["pu"[i % 2]], 2, 3, i % 3 == 0, [None, 2][i % 2])[0])
        inputs = {"pu"[i % 2]: jagged, "up"[i % 2]: case.ids("p", (2, 2))}

        @jax.jit
        def calls(tables, inputs):
            out, pullback = jtbe.vjp(tables, inputs)
            total = lambda x: sum(y.sum() for y in jtbe.lookup(tables, x).values())  # noqa: E731
            grads = jax.tree.leaves(jax.grad(total, allow_int=True)(inputs))
            grads = [grad for grad in grads if grad.dtype == np.float32]
            return grads, jtbe.global_norm(pullback(out)), jtbe.update(tables, pullback(out))

        cached = jtbe.prefetch(case.tables, inputs) if spec else case.tables
        jax.block_until_ready(calls(cached.with_backend("asan"), inputs))
    for name in ("fp8", "int8", "int4", "int2"):
        packed = quant.PackedTable(quant.pack(np.eye(2, 8), name).data, name, 8, [1, -1, 0])
        served = quant.from_packed({"t": packed}, backend="asan")
        jax.block_until_ready(jtbe.lookup(served, {"t": [[0, 1, 2]]}))
    specs = {"t": jtbe.TableSpec(3, 2)}
    jax.block_until_ready(jtbe.init(0, specs, optimizer=jtbe.optim.adam(1), backend="asan"))


def test_the_kernels(tmp_path, monkeypatch):
    (corpus := tmp_path / "corpus").mkdir()

    def record(request):
        (corpus / hashlib.sha256(request).hexdigest()).write_bytes(request)

    monkeypatch.setattr(piped.load("asan"), "record", record)
    make_calls()
    command = [*piped.UNRANDOMIZED, piped.program("asan", "fuzzer"), corpus, "-reload=0"]
    first, last = fuzz(command, 100_000, tmp_path)
    assert last > first > 1000


@pytest.mark.parametrize(("reader", "runs"), [("packed", 3000), ("checkpoint", 1000)])
def test_the_readers(reader, runs, tmp_path):
    script = pathlib.Path(__file__).with_name("readers.py")
    first, last = fuzz(
        [sys.executable, script, reader, "-len_control=0", "-max_len=200"], runs, tmp_path
    )
    assert last > first + 10
