"""The process of TorchRec's managed-collision module, in the benchmark of dynamic tables.

The module turns raw ids into rows, and FBGEMM's fused kernels train those, as in a sharded
ManagedCollisionEmbeddingBagCollection but with no exchange. The rows that it evicts are not reset,
which spares it some work. Its other module, HashZch, cannot insert on a CPU.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torchrec import JaggedTensor
from torchrec.modules import mc_modules

from against_peers.process import Message, answer
from against_peers.torch_baselines import Fbgemm
from common.raw_stream import RawStream, raw_id_of, rows_for
from common.timing import measure_prepared
from common.workloads import Workload, make_inputs


def filled_module(ids: int) -> mc_modules.MCHManagedCollisionModule:
    """Returns a module that holds so many ids, and admits new ones in every step."""
    policy = mc_modules.LRU_EvictionPolicy()
    # It keeps its last row for the ids that it does not hold.
    rows = rows_for(ids) + 1
    module = mc_modules.MCHManagedCollisionModule(rows, torch.device("cpu"), policy, 1)
    held = np.sort(raw_id_of(np.arange(ids)))
    module.state_dict()["_mch_sorted_raw_ids"][:ids] = torch.from_numpy(held)
    some = JaggedTensor(torch.from_numpy(held[:100]), lengths=torch.tensor([len(held[:100])]))
    if module.remap({"ids": some})["ids"].values().tolist() != list(range(len(held[:100]))):
        raise ValueError("the managed-collision module does not hold the ids that it was given")
    return module


def serve(requests: Iterator[Message]) -> Iterator[Message]:
    """Sets up the job's tables, and replies to each turn with samples of seconds."""
    job = next(requests)
    workload = Workload(**job["workload"])
    modules = [filled_module(ids) for ids in workload.rows]
    sizes = tuple(module.output_size() for module in modules)
    tables = Fbgemm(replace(workload, rows=sizes), make_inputs(workload), "cpu")
    lengths = [torch.full((workload.batch,), length) for length in workload.lengths]
    stream = RawStream(workload, job["new_share"])

    def prepare() -> list[JaggedTensor]:
        by_table = map(torch.from_numpy, workload.split_by_table(next(stream)))
        pairs = zip(by_table, lengths, strict=True)
        return [JaggedTensor(ids, lengths=its_lengths) for ids, its_lengths in pairs]

    def step(by_table: list[JaggedTensor]) -> None:
        rows = []
        for module, ids in zip(modules, by_table, strict=True):
            rows.append(module({"ids": ids})["ids"].values())
            module.evict()
        tables.module(torch.cat(rows), tables.offsets).backward(tables.cotangent)

    measure_prepared(prepare, step, 1)
    yield {}
    for turn in requests:
        # Out of training it only remaps, which bounds what any eviction interval could save it.
        for module in modules:
            module.train(turn["admits"])
        yield {"seconds": measure_prepared(prepare, step, turn["calls"])}


if __name__ == "__main__":
    answer(serve)
