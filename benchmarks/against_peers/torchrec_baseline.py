"""TorchRec's sharded EmbeddingBagCollection, in one of two processes that gloo joins."""

import numpy as np
import torch
import torchrec
from torch import distributed
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import comm_ops, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from against_peers.baseline import Baseline, Rank
from common.workloads import EPS, LEARNING_RATE, Inputs, Workload


def _placements(workload: Workload, rank: Rank) -> dict[str, object]:
    """Returns each table's placement, on the fused kernel."""
    if rank.placement == "rows":
        return dict.fromkeys(workload.table_names, sharding_plan.row_wise(compute_kernel="fused"))
    if rank.placement == "columns":
        by_columns = sharding_plan.column_wise(ranks=[0, 1], compute_kernel="fused")
        return dict.fromkeys(workload.table_names, by_columns)
    pairs = zip(workload.table_names, workload.balanced_owners(2), strict=True)
    return {name: sharding_plan.table_wise(owner, compute_kernel="fused") for name, owner in pairs}


class TorchRec(Baseline[torch.Tensor]):
    """Each process has half of the examples. The backward pass takes the optimizer's step."""

    def __init__(self, workload: Workload, inputs: Inputs, device: str, rank: Rank) -> None:
        self.version = f"TorchRec {torchrec.__version__}"
        self._names = workload.table_names
        address = f"tcp://{rank.coordinator}"
        distributed.init_process_group("gloo", address, world_size=2, rank=rank.index)
        # By default it would average the processes' gradients, where the others add them.
        comm_ops.set_gradient_division(False)
        self._model = self._sharded_model(workload, rank)
        state = self._model.state_dict()
        self._shards = [state[f"embedding_bags.{n}.weight"].local_shards() for n in self._names]
        with torch.no_grad():
            for shard in (shard for shards in self._shards for shard in shards):
                shard.tensor.fill_(1)

        lengths = torch.tensor(np.repeat(workload.lengths, workload.batch // 2), dtype=torch.int32)
        self._batches = []
        for ids in inputs.ids:
            own = [np.split(of_table, 2)[rank.index] for of_table in workload.split_by_table(ids)]
            values = torch.tensor(np.concatenate(own), dtype=torch.int64)
            self._batches.append(torchrec.KeyedJaggedTensor(self._names, values, lengths=lengths))
        self._cotangent = torch.tensor(np.split(inputs.cotangent, 2)[rank.index])
        self._dim = workload.dim
        # Its output has the tables in an order of its own, and so must the cotangent.
        keys = self._model(self._batches[0]).wait().keys()
        self._order = [self._names.index(key) for key in keys]
        by_table = self._cotangent.split(self._dim, dim=1)
        self._cotangent = torch.hstack([by_table[index] for index in self._order])

    def _sharded_model(self, workload: Workload, rank: Rank) -> torch.nn.Module:
        configs = [
            torchrec.EmbeddingBagConfig(rows, workload.dim, name, feature_names=[name])
            for name, rows in zip(self._names, workload.rows, strict=True)
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        settings = {"lr": LEARNING_RATE, "eps": EPS}
        _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), settings)
        sharder = EmbeddingBagCollectionSharder()
        plan = sharding_plan.construct_module_sharding_plan(
            bags,
            _placements(workload, rank),
            sharder,
            local_size=2,
            world_size=2,
            device_type="cpu",
        )
        return torchrec.distributed.DistributedModelParallel(
            bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
        )

    @torch.no_grad()
    def lookup(self, batch: int) -> torch.Tensor:
        return self._model(self._batches[batch]).wait().values()

    def step(self, batch: int) -> torch.Tensor:
        output = self._model(self._batches[batch]).wait().values()
        output.backward(self._cotangent)
        return output

    def wait(self, output: torch.Tensor) -> None:
        pass

    def to_numpy(self, output: torch.Tensor) -> np.ndarray:
        halves = [torch.empty_like(output) for _ in range(2)]
        distributed.all_gather(halves, output.detach())
        by_table = torch.vstack(halves).split(self._dim, dim=1)
        return torch.hstack([by_table[place] for place in np.argsort(self._order)]).numpy()

    def _held(self, table: int, rows: np.ndarray) -> list[tuple[torch.Tensor, tuple, np.ndarray]]:
        """Returns each local shard, its part of `[len(rows), dim]`, and its own rows there."""
        held = []
        for shard in self._shards[table]:
            (first_row, first_column), (height, width) = (
                shard.metadata.shard_offsets,
                shard.tensor.shape,
            )
            is_here = (rows >= first_row) & (rows < first_row + height)
            part = is_here, slice(first_column, first_column + width)
            held.append((shard.tensor, part, rows[is_here] - first_row))
        return held

    def get_rows(self, rows: list[np.ndarray]) -> list[np.ndarray]:
        result = [np.zeros((len(of_table), self._dim), np.float32) for of_table in rows]
        for table, values in enumerate(result):
            for tensor, part, own_rows in self._held(table, rows[table]):
                values[part] = tensor.detach().numpy()[own_rows]
            distributed.all_reduce(torch.from_numpy(values))
        return result

    def set_rows(self, rows: list[np.ndarray], values: list[np.ndarray]) -> None:
        for table, of_table in enumerate(values):
            for tensor, part, own_rows in self._held(table, rows[table]):
                tensor.detach().numpy()[own_rows] = of_table[part]
