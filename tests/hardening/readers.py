"""Atheris's targets: `python readers.py packed|checkpoint|chain|changes [libFuzzer's options]`."""

import importlib
import inspect
import json
import pathlib
import pkgutil
import struct
import sys
import tempfile
import zlib

import atheris
import jax
import numpy as np
import xxhash

import jtbe
from jtbe import quant

# The modules and packages of jtbe._src whose coverage guides the fuzzer.
INSTRUMENTED = [
    "base.checks",
    "checkpoint",
    "formats.packing",
    "inputs.host_arrays",
    "quant",
    "storage.state_dicts",
    "storage.value_checks",
    "tables.applying_changes",
    "tables.changes",
]
BITS = {"fp32": 32, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4, "int2": 2, "int8_training": 8}


def instrument(name):
    """Instruments a module's functions one by one: Atheris's hook misses an editable install."""
    module = importlib.import_module(name)
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        instrument(f"{name}.{child.name}")
    classes = filter(inspect.isclass, vars(module).values())
    for scope in (module, *classes):
        for value in vars(scope).values():
            if inspect.isfunction(value) and value.__code__.co_filename == module.__file__:
                atheris.instrument_func(value)


def decode(data, name, dim):
    """Returns packed rows' values, `[rows, dim]`, and the size of the terms that make each."""
    if name in ("fp32", "fp16"):
        dtype = np.float32 if name == "fp32" else np.float16
        values = data[:, : dim * BITS[name] // 8].copy().view(dtype).astype(float)
        return values, abs(values)
    if name == "fp8":
        codes = data[:, :dim]
        sign, exponent, fraction = codes >> 7, (codes >> 3) & 15, codes & 7
        size = ((exponent > 0) + fraction / 8) * 2.0 ** (np.maximum(exponent, 1) - 7.0)
        return np.where(sign, -size, size), size
    if name == "int8_training":
        payload, affine = data, data[:, dim : dim + 8].copy().view(np.float32)
    else:
        payload, affine = data[:, 4:], data[:, :4].copy().view(np.float16)
    bits = np.unpackbits(payload, axis=1, bitorder="little")
    codes = bits[:, : dim * BITS[name]].reshape(len(data), dim, -1) @ 2 ** np.arange(BITS[name])
    scale, bias = np.hsplit(affine.astype(float), 2)
    return codes * scale + bias, np.broadcast_to(255 * abs(scale) + abs(bias), codes.shape)


def remapped(rows, remap):
    """Returns the row that each id reads. A pruned id, -1, reads zeros."""
    if remap is None:
        return rows
    return np.vstack([rows, np.zeros_like(rows[:1])])[remap]


def packed_target(raw):
    """Checks that any bytes are refused, or read as the format says."""
    choices = atheris.FuzzedDataProvider(raw)
    # There are few shapes, so that few programs are compiled.
    name = choices.PickValueInList([*BITS, "int3"])
    dim = choices.PickValueInList([8, 8, 8, 0, -4, 2**21])
    remap = [choices.ConsumeIntInRange(-2, 3) for _ in range(3)] if choices.ConsumeBool() else None
    width = choices.ConsumeIntInRange(0, 40)
    data = np.frombuffer(choices.ConsumeBytes(3 * width).ljust(3 * width, b"<"), np.uint8)
    try:
        table = quant.PackedTable(data.reshape(3, width), name, dim, remap)
    except (ValueError, TypeError):
        return
    actual = jtbe.lookup(quant.from_packed({"t": table}), {"t": np.arange(3)})["t"]
    with np.errstate(all="ignore"):
        values, sizes = decode(table.data, name, dim)
        values, sizes = remapped(values, remap), remapped(sizes, remap)
        # Beyond float32's range, or with a NaN for a scale, any result will do.
        assert (abs(actual - values) <= 1e-6 * sizes + 1e-35)[sizes < 1e38].all(), (actual, values)


ODD = [None, True, -1, 0, 1.5, 2**31, 2**70, float("nan"), "", "a", [], {}, [[1]], {"a": None}]


def replace_a_value(node, choices):
    """Replaces or deletes one value somewhere in parsed JSON."""
    key = choices.PickValueInList(list(node) if isinstance(node, dict) else list(range(len(node))))
    if isinstance(node[key], dict | list) and node[key] and choices.ConsumeIntInRange(0, 3):
        replace_a_value(node[key], choices)
    elif choices.ConsumeIntInRange(0, 4):
        node[key] = choices.PickValueInList(ODD)
    else:
        del node[key]


def edited_index(data, choices):
    """Returns an index with one odd value and a checksum to match, as from a faulty writer."""
    index = json.loads(data)
    replace_a_value(index, choices)
    contents = json.dumps(index.get("contents"), sort_keys=True).encode()
    return json.dumps(index | {"checksum": zlib.crc32(contents)}).encode()


def damaged_file(data, all_files, choices):
    """Returns a file with a few bytes changed, or now and then another of the checkpoint's."""
    if choices.ConsumeIntInRange(0, 9) == 9:
        return choices.PickValueInList(all_files)
    start = choices.ConsumeIntInRange(0, len(data))
    cut = choices.ConsumeIntInRange(0, 4)
    patch = choices.ConsumeBytes(choices.ConsumeIntInRange(0, 4))
    return data[:start] + patch + data[start + cut :]


def make_checkpoint_target(folder, is_chain):
    """Saves a checkpoint, and returns a target that damages it and then restores it.

    The last link of a chain is loaded with no template.
    """
    specs = {"a": jtbe.TableSpec(5, 4, dtype="int8"), "b": jtbe.TableSpec(3, 2, track_changes=True)}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.counter_adagrad(1, 2))
    tables = tables.with_learning_rate(0.5).with_step(7)
    base = folder.with_name("base") if is_chain else None
    if is_chain:
        jtbe.checkpoint.save(base, tables)
        tables = tables.reset_rows("a", [1]).reset_rows("b", [0, 2])
    jtbe.checkpoint.save(folder, tables, base=base)
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    saved = tables.state_dict()

    def target(raw):
        """Checks that a damaged checkpoint is refused, or gives what was saved."""
        choices = atheris.FuzzedDataProvider(raw)
        edits_index = choices.ConsumeBool()
        if edits_index:
            path = folder / "jtbe.json"
            path.write_bytes(edited_index(files[path], choices))
        else:
            path = choices.PickValueInList(list(files))
            path.write_bytes(damaged_file(files[path], list(files.values()), choices))
        try:
            opened = (
                jtbe.checkpoint.load(folder)
                if is_chain
                else jtbe.checkpoint.restore(folder, tables)
            )
            state = opened.state_dict()
        except (ValueError, FileNotFoundError) as error:
            assert "checkpoint" in str(error), error  # noqa: PT017
        else:
            if edits_index:  # It may now hold another step or learning rate.
                jax.tree.map(np.testing.assert_array_equal, state["tables"], saved["tables"])
            else:
                jax.tree.map(np.testing.assert_array_equal, state, saved)
        finally:
            path.write_bytes(files[path])

    return target


def make_changes_target():
    """Returns a target that edits the header of some changes, and then applies them."""
    specs = {"a": jtbe.TableSpec(5, 4, dtype="int8", track_changes=True)}
    replica = jtbe.init(0, specs, optimizer=jtbe.optim.counter_adagrad(1, 2))
    tables = replica.reset_rows("a", [1, 3])
    data, expected = tables.changes(since=0).to_bytes(), np.asarray(tables.weight("a"))
    magic, version, size, _ = struct.unpack_from("<12sIQQ", data)

    def target(raw):
        """Checks that changes from a faulty writer are refused, or give the rows that were sent."""
        header = json.loads(data[32 : 32 + size])
        replace_a_value(header, atheris.FuzzedDataProvider(raw))
        text = json.dumps(header).encode()
        body = text + data[32 + size :]
        prefix = struct.pack("<12sIQQ", magic, version, len(text), xxhash.xxh3_64_intdigest(body))
        try:
            weight = replica.with_changes(jtbe.Changes.from_bytes(prefix + body)).weight("a")
        except ValueError as error:
            assert "changes" in str(error), error  # noqa: PT017
        else:
            np.testing.assert_array_equal(weight, expected)

    return target


def main():
    for name in INSTRUMENTED:
        instrument(f"jtbe._src.{name}")
    with tempfile.TemporaryDirectory() as folder:
        reader = sys.argv.pop(1)
        if reader == "packed":
            target = packed_target
        elif reader == "changes":
            target = make_changes_target()
        else:
            target = make_checkpoint_target(pathlib.Path(folder, "saved"), reader == "chain")
        atheris.Setup(sys.argv, target)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
