"""The process of one library in the serving benchmark."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from against_peers.process import Message, answer
from common.timing import measure, rotating
from common.workloads import Workload, make_inputs

# Takes a batch's index, and returns its finished output.
Lookup = Callable[[int], ArrayLike]


def make_table(workload: Workload, index: int, bits: int) -> np.ndarray:
    """Draws a packed table. Each row is a float16 scale and bias, and then its codes."""
    rng = np.random.default_rng(index)
    rows = workload.rows[index]
    table = rng.integers(0, 256, (rows, 4 + workload.dim * bits // 8), np.uint8)
    table[:, :4] = (rng.random((rows, 2)) * [2.0**-bits, -1]).astype(np.float16).view(np.uint8)
    return table


def expected_output(
    workload: Workload, tables: list[np.ndarray], bits: int, ids: np.ndarray
) -> np.ndarray:
    """Computes the lookup of one batch in NumPy."""
    pooled = []
    for table, table_ids in zip(tables, workload.split_by_table(ids), strict=True):
        rows = table[table_ids]
        scale, bias = np.hsplit(rows[:, :4].copy().view(np.float16).astype(np.float32), 2)
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        codes = (rows[:, 4:, None] >> shifts) & (2**bits - 1)
        values = codes.reshape(len(rows), -1) * scale + bias
        pooled.append(values.reshape(workload.batch, -1, workload.dim).sum(axis=1))
    return np.hstack(pooled)


def with_jtbe(workload: Workload, tables: list[np.ndarray], bits: int, ids: np.ndarray) -> Lookup:
    """Loads the tables into jtbe, and returns its lookup."""
    import jax

    import jtbe

    packed = [jtbe.quant.PackedTable(table, f"int{bits}", workload.dim) for table in tables]
    served = jtbe.quant.from_packed(dict(zip(workload.table_names, packed, strict=True)))
    batches = jax.device_put([jtbe.Batch(values, workload.offsets) for values in ids])
    lookup = jax.jit(jtbe.lookup)
    return lambda batch: lookup(served, batches[batch]).block_until_ready()


def with_fbgemm(workload: Workload, tables: list[np.ndarray], bits: int, ids: np.ndarray) -> Lookup:
    """Loads the tables into FBGEMM, and returns its lookup."""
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


def serve(requests: Iterator[Message]) -> Iterator[Message]:
    """Checks the job's library against NumPy, and replies to each turn with samples of seconds."""
    job = next(requests)
    workload, bits = Workload(**job["workload"]), job["bits"]
    ids = make_inputs(workload).ids
    tables = [make_table(workload, i, bits) for i in range(len(workload.rows))]
    make = {"jtbe": with_jtbe, "fbgemm": with_fbgemm}[job["baseline"]]
    lookup = make(workload, tables, bits, ids)
    error = np.abs(np.asarray(lookup(0)) - expected_output(workload, tables, bits, ids[0])).max()
    if not error < 1e-3:
        raise ValueError(f"the output of {job['baseline']} is off by up to {error:.3g}")
    yield {}
    call = rotating(lookup)
    for turn in requests:
        # A lookup returns when it is done, so there is nothing to wait for.
        yield {"seconds": measure(call, lambda output: None, "cpu", turn["least_calls"])}


if __name__ == "__main__":
    answer(serve)
