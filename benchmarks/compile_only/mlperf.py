"""Compiles a step of MLPerf's DLRM-DCNv2, with its full tables, for hosts of eight H100s."""

from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

import jtbe
from common import dlrm
from common.workloads import MLPERF_LENGTHS, MLPERF_ROWS
from compile_only.devices import h100s, shaped_on

BATCH_SIZE = 65_536
DIM = 128
MEMORY_BUDGET = 40e9
LEARNING_RATE = 0.004


class CompiledStep(NamedTuple):
    """A training step, the shapes of its tables, and the plan that placed them."""

    compiled: jax.stages.Compiled
    tables: jtbe.Tables
    plan: jtbe.sharding.Plan


def compile_step(hosts: int, **options: object) -> CompiledStep:
    """Compiles the step on the planner's placements. `options` are those of `jtbe.init`."""
    mesh = jax.sharding.Mesh(h100s(hosts, 8), ("host", "local"))
    lengths = {f"t{index:02}": length for index, length in enumerate(MLPERF_LENGTHS)}
    specs = {
        name: jtbe.TableSpec(rows, DIM) for name, rows in zip(lengths, MLPERF_ROWS, strict=True)
    }
    options |= {"mesh": mesh, "optimizer": jtbe.optim.rowwise_adagrad(LEARNING_RATE)}
    plan = jtbe.sharding.plan(
        specs, batch_size=BATCH_SIZE, bag_lengths=lengths, memory_budget=MEMORY_BUDGET, **options
    )

    def make() -> tuple[dlrm.DLRM, nnx.Optimizer]:
        rngs = nnx.Rngs(0)
        embed = jtbe.EmbeddingBag(plan.tables, rngs=rngs, **options)
        model = dlrm.DLRM(embed, len(lengths), DIM, rngs)
        return model, nnx.Optimizer(model, optax.adagrad(LEARNING_RATE), wrt=nnx.Param)

    model, optimizer = shaped_on(mesh, nnx.eval_shape(make))
    batch = {
        "ids": {name: np.empty((BATCH_SIZE, length), np.int32) for name, length in lengths.items()},
        "numbers": np.empty((BATCH_SIZE, dlrm.NUMBERS), np.float32),
        "label": np.empty(BATCH_SIZE, np.float32),
    }
    batch = shaped_on(mesh, batch, jax.P(mesh.axis_names))
    compiled = dlrm.train_step.lower(model, optimizer, batch).compile()
    return CompiledStep(compiled, model.embed.tables, plan)
