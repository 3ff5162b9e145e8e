"""One contestant's process, started by serving.py."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
import worker
from workloads import BATCHES, Workload, make_inputs

# From a batch's number to its finished output.
Lookup = Callable[[int], Any]


def make_table(workload: Workload, index: int, bits: int) -> np.ndarray:
    rng, rows = np.random.default_rng(index), workload.rows[index]
    table = rng.integers(0, 256, (rows, 4 + workload.dim * bits // 8), np.uint8)
    table[:, :4] = (rng.random((rows, 2)) * [2.0**-bits, -1]).astype(np.float16).view(np.uint8)
    return table


def expected_output(
    workload: Workload, tables: list[np.ndarray], bits: int, ids: np.ndarray
) -> np.ndarray:
    pooled = []
    for table, own in zip(tables, np.split(ids, workload.bounds[1:-1]), strict=True):
        rows = table[own]
        scale, bias = np.hsplit(rows[:, :4].copy().view(np.float16).astype(np.float32), 2)
        codes = rows[:, 4:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
        values = codes.reshape(len(rows), -1) * scale + bias
        pooled.append(values.reshape(workload.batch, -1, workload.dim).sum(axis=1))
    return np.hstack(pooled)


def with_jtbe(workload: Workload, tables: list[np.ndarray], bits: int, ids: np.ndarray) -> Lookup:
    import jax

    import jtbe

    packed = [jtbe.quant.PackedTable(table, f"int{bits}", workload.dim) for table in tables]
    served = jtbe.quant.from_packed({f"t{i:03}": table for i, table in enumerate(packed)})
    batches = jax.device_put([jtbe.Batch(values, workload.offsets) for values in ids])
    lookup = jax.jit(jtbe.lookup)
    return lambda batch: lookup(served, batches[batch]).block_until_ready()


def with_fbgemm(workload: Workload, tables: list[np.ndarray], bits: int, ids: np.ndarray) -> Lookup:
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    kind = tbe.SparseType[f"INT{bits}"]
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, workload.dim, kind, tbe.EmbeddingLocation.HOST) for rows in workload.rows],
        device="cpu",
        output_dtype=tbe.SparseType.FP32,
    )
    module.initialize_weights()
    for (weight, _), table in zip(module.split_embedding_weights(False), tables, strict=True):
        weight.copy_(torch.from_numpy(table))
    batches, offsets = torch.tensor(ids), torch.tensor(workload.offsets)
    return lambda batch: module(batches[batch], offsets)


def serve(requests: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    job = next(requests)
    workload, bits = Workload(**job["workload"]), job["bits"]
    ids = make_inputs(workload).ids
    tables = [make_table(workload, i, bits) for i in range(len(workload.rows))]
    make = {"jtbe": with_jtbe, "fbgemm": with_fbgemm}[job["contestant"]]
    lookup = make(workload, tables, bits, ids)
    error = np.abs(np.asarray(lookup(0)) - expected_output(workload, tables, bits, ids[0])).max()
    if not error < 1e-3:
        raise ValueError(f"the output of {job['contestant']} is off by up to {error:.3g}")
    yield {}
    outputs = map(lookup, cycle(range(BATCHES)))
    for turn in requests:
        yield {"seconds": worker.measure(outputs.__next__, id, "cpu", turn["least_calls"])}


if __name__ == "__main__":
    worker.answer(serve)
