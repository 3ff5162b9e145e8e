"""FBGEMM, and what one would write in PyTorch without it."""

from importlib.util import find_spec

import numpy as np
import torch
from torch.nn import functional

from against_peers.baseline import Baseline, Unsupported
from common.workloads import B1, B2, EPS, LEARNING_RATE, Inputs, Workload


class TorchBaseline(Baseline[torch.Tensor]):
    """A baseline with one tensor for each table."""

    weights: list[torch.Tensor]

    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None:
        self.workload, self.device = workload, device
        # 64-bit ids are what both libraries work in; 32-bit ones would be widened on each call.
        self.batches = [torch.tensor(ids, dtype=torch.int64, device=device) for ids in inputs.ids]
        self.cotangent = torch.tensor(inputs.cotangent, device=device)

    def wait(self, output: torch.Tensor) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def to_numpy(self, output: torch.Tensor) -> np.ndarray:
        return output.numpy(force=True)

    def _index(self, rows: np.ndarray) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.int64, device=self.device)

    @torch.no_grad()
    def get_rows(self, rows: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(self.weights, rows, strict=True)
        return [self.to_numpy(weight[self._index(ids)]) for weight, ids in pairs]

    @torch.no_grad()
    def set_rows(self, rows: list[np.ndarray], values: list[np.ndarray]) -> None:
        for weight, ids, value in zip(self.weights, rows, values, strict=True):
            weight[self._index(ids)] = torch.tensor(value, device=self.device)


class Fbgemm(TorchBaseline):
    """FBGEMM's table-batched embeddings, whose backward pass takes the optimizer's step."""

    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None:
        if device == "cuda" and find_spec("fbgemm_gpu") is None:
            raise Unsupported("fbgemm-gpu is not installed")
        if device == "cpu" and workload.optimizer == "adam":
            raise Unsupported("FBGEMM has no Adam on the CPU")
        # Imported here so that plain PyTorch can run without it.
        import fbgemm_gpu
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        super().__init__(workload, inputs, device)
        self.version = f"FBGEMM {fbgemm_gpu.__version__}"
        placement = {
            "cpu": (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU),
            "cuda": (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA),
        }[device]
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, workload.dim, *placement) for rows in workload.rows],
            pooling_mode=tbe.PoolingMode.SUM if workload.pooled else tbe.PoolingMode.NONE,
            optimizer={
                "sgd": tbe.OptimType.EXACT_SGD,
                "rowwise_adagrad": tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
                "adam": tbe.OptimType.ADAM,
            }[workload.optimizer],
            learning_rate=LEARNING_RATE,
            eps=EPS,
            beta1=B1,
            beta2=B2,
        )
        self.weights = [weight.fill_(1) for weight in self.module.split_embedding_weights()]
        self.offsets = self._index(workload.offsets)

    @torch.no_grad()
    def lookup(self, batch: int) -> torch.Tensor:
        return self.module(self.batches[batch], self.offsets)

    def step(self, batch: int) -> torch.Tensor:
        output = self.module(self.batches[batch], self.offsets)
        output.backward(self.cotangent)
        return output


class PlainTorch(TorchBaseline):
    """An `embedding_bag` per table, with sparse gradients and the optimizer written by hand.

    Its output and its cotangent are an array for each table, since joining those takes a copy.
    """

    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None:
        super().__init__(workload, inputs, device)
        self.version = f"torch {torch.__version__}"
        self.steps = 0
        self.table_ids = [ids.tensor_split(workload.bounds[1:-1]) for ids in self.batches]
        with torch.device(device):
            self.offsets = [torch.arange(workload.batch) * length for length in workload.lengths]
            self.weights = [torch.ones(n, workload.dim, requires_grad=True) for n in workload.rows]
            self.slots = [self._make_slots(weight) for weight in self.weights]
        if workload.pooled:
            by_table = self.cotangent.split(workload.dim, dim=1)
        else:
            by_table = self.cotangent.tensor_split(workload.bounds[1:-1])
        self.cotangents = [cotangent.contiguous() for cotangent in by_table]

    def to_numpy(self, output: torch.Tensor | list[torch.Tensor]) -> np.ndarray:
        if isinstance(output, list):
            output = torch.cat(output, dim=1 if self.workload.pooled else 0)
        return super().to_numpy(output)

    def _make_slots(self, weight: torch.Tensor) -> list[torch.Tensor]:
        shapes = {"sgd": [], "rowwise_adagrad": [len(weight)], "adam": [weight.shape] * 2}
        return [torch.zeros(shape) for shape in shapes[self.workload.optimizer]]

    def _forward(self, batch: int) -> list[torch.Tensor]:
        tables = zip(self.table_ids[batch], self.weights, self.offsets, strict=True)
        if not self.workload.pooled:
            return [functional.embedding(ids, weight, sparse=True) for ids, weight, _ in tables]
        return [
            functional.embedding_bag(ids, weight, offsets, mode="sum", sparse=True)
            for ids, weight, offsets in tables
        ]

    @torch.no_grad()
    def lookup(self, batch: int) -> list[torch.Tensor]:
        return self._forward(batch)

    def step(self, batch: int) -> list[torch.Tensor]:
        output = self._forward(batch)
        grads = torch.autograd.grad(output, self.weights, self.cotangents)
        self.steps += 1
        for weight, slots, grad in zip(self.weights, self.slots, grads, strict=True):
            self._update(weight, slots, grad)
        return output

    @torch.no_grad()
    def _update(
        self, weight: torch.Tensor, slots: list[torch.Tensor], sparse: torch.Tensor
    ) -> None:
        if self.workload.optimizer == "sgd":  # Linear, so repeated rows need not be summed first.
            weight.add_(sparse, alpha=-LEARNING_RATE)
            return
        sparse = sparse.coalesce()
        rows, grad = sparse.indices()[0], sparse.values()
        if self.workload.optimizer == "rowwise_adagrad":
            total = slots[0][rows] = slots[0][rows] + grad.square().mean(dim=1)
            grad /= total.sqrt()[:, None] + EPS
        else:
            mean = slots[0][rows] = slots[0][rows].lerp_(grad, 1 - B1)
            square = slots[1][rows] = slots[1][rows].lerp_(grad.square(), 1 - B2)
            grad = mean / (1 - B1**self.steps) / ((square / (1 - B2**self.steps)).sqrt() + EPS)
        weight.index_add_(0, rows, grad, alpha=-LEARNING_RATE)
