"""Atheris's targets: `python readers.py packed|checkpoint [libFuzzer's options]`."""

import inspect
import json
import pathlib
import sys
import tempfile
import zlib

import atheris
import jax
import numpy as np

import jtbe
from jtbe import quant
from jtbe._src.base import checks
from jtbe._src.checkpoint import array_files, index_file, restoring
from jtbe._src.formats import packing
from jtbe._src.inputs import host_arrays
from jtbe._src.quant import packed_table, serving
from jtbe._src.storage import state_dicts, value_checks

# One by one, since Atheris's import hook misses an editable install.
for module in (
    checks,
    packing,
    host_arrays,
    state_dicts,
    value_checks,
    restoring,
    array_files,
    index_file,
    packed_table,
    serving,
):
    for scope in (module, *filter(inspect.isclass, vars(module).values())):
        for value in vars(scope).values():
            if inspect.isfunction(value) and value.__code__.co_filename == module.__file__:
                atheris.instrument_func(value)

BITS = {"fp32": 32, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4, "int2": 2, "int8_training": 8}


def decoded(data, name, dim):
    """The values, and the size of the terms that make each."""
    if name in ("fp32", "fp16"):
        values = data[:, : dim * BITS[name] // 8].copy().view(f"f{BITS[name] // 8}").astype(float)
    elif name == "fp8":
        sign, exponent, fraction = data[:, :dim] >> 7, data[:, :dim] >> 3 & 15, data[:, :dim] & 7
        size = ((exponent > 0) + fraction / 8) * 2.0 ** (np.maximum(exponent, 1) - 7.0)
        values = np.where(sign, -size, size)
    else:
        last = name == "int8_training"
        affine = data[:, dim : dim + 8].copy().view("f4") if last else data[:, :4].copy().view("f2")
        bits = np.unpackbits(data[:, 0 if last else 4 :], axis=1, bitorder="little")
        codes = bits[:, : dim * BITS[name]].reshape(len(data), dim, -1) @ 2 ** np.arange(BITS[name])
        scale, bias = np.hsplit(affine.astype(float), 2)
        return codes * scale + bias, 255 * abs(scale) + abs(bias) + 0 * codes
    return values, abs(values)


def packed(raw):
    """Any bytes are refused, or read as the format says. Few shapes, so that few are compiled."""
    given = atheris.FuzzedDataProvider(raw)
    name, dim = (
        given.PickValueInList([*BITS, "int3"]),
        given.PickValueInList([8, 8, 8, 0, -4, 2**21]),
    )
    remap = [given.ConsumeIntInRange(-2, 3) for _ in range(3)] if given.ConsumeBool() else None
    width = given.ConsumeIntInRange(0, 40)
    data = np.frombuffer(given.ConsumeBytes(3 * width).ljust(3 * width, b"<"), np.uint8)
    try:
        table = quant.PackedTable(data.reshape(3, width), name, dim, remap)
    except (ValueError, TypeError):
        return
    found = jtbe.lookup(quant.from_packed({"t": table}), {"t": np.arange(3)})["t"]
    with np.errstate(all="ignore"):
        rows = slice(None) if remap is None else remap
        values, sizes = (
            np.r_[x, np.zeros((1, dim))][: 3 + bool(remap)][rows]
            for x in decoded(table.data, name, dim)
        )
        # Beyond float32's range, or with a NaN for a scale, any result will do.
        assert (abs(found - values) <= 1e-6 * sizes + 1e-35)[sizes < 1e38].all(), (found, values)


ODD = [None, True, -1, 0, 1.5, 2**31, 2**70, float("nan"), "", "a", [], {}, [[1]], {"a": None}]


def replace_a_value(node, given):
    key = given.PickValueInList(list(node) if isinstance(node, dict) else list(range(len(node))))
    if isinstance(node[key], dict | list) and node[key] and given.ConsumeIntInRange(0, 3):
        replace_a_value(node[key], given)
    elif given.ConsumeIntInRange(0, 4):
        node[key] = given.PickValueInList(ODD)
    else:
        del node[key]


def checkpoint_target(folder):
    specs = {"a": jtbe.TableSpec(5, 4, dtype="int8"), "b": jtbe.TableSpec(3, 2)}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.counter_adagrad(1, 2))
    jtbe.checkpoint.save(folder, tables := tables.with_learning_rate(0.5).with_step(7))
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    saved = tables.state_dict()

    def checkpoint(raw):
        """A damaged one is refused, or gives what was saved."""
        given = atheris.FuzzedDataProvider(raw)
        edited = given.ConsumeBool()
        path = folder / "jtbe.json" if edited else given.PickValueInList(list(files))
        if edited:  # With a checksum to match, as from a faulty writer.
            index = json.loads(files[path])
            replace_a_value(index, given)
            contents = json.dumps(index.get("contents"), sort_keys=True).encode()
            path.write_text(json.dumps(index | {"checksum": zlib.crc32(contents)}))
        elif given.ConsumeIntInRange(0, 9) == 9:
            path.write_bytes(given.PickValueInList(list(files.values())))
        else:
            start, cut = (given.ConsumeIntInRange(0, n) for n in (len(files[path]), 4))
            patch = given.ConsumeBytes(given.ConsumeIntInRange(0, 4))
            path.write_bytes(files[path][:start] + patch + files[path][start + cut :])
        try:
            state = jtbe.checkpoint.restore(folder, tables).state_dict()
        except ValueError as error:
            assert "checkpoint" in str(error), error  # noqa: PT017
        else:
            ours, theirs = (s["tables"] if edited else s for s in (state, saved))
            jax.tree.map(np.testing.assert_array_equal, ours, theirs)
        finally:
            path.write_bytes(files[path])

    return checkpoint


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        is_packed = sys.argv.pop(1) == "packed"
        atheris.Setup(
            sys.argv, packed if is_packed else checkpoint_target(pathlib.Path(folder, "saved"))
        )
        atheris.Fuzz()
