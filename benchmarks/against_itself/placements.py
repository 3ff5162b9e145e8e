"""What the benchmarks that run both on one device and on two have in common."""

from typing import NamedTuple

import jax

import jtbe
from against_itself.harness import Trainer, time_in_turns


class Placement(NamedTuple):
    """Where every table of a workload lies."""

    title: str
    sharding: jax.P | None = None
    mesh: jax.sharding.Mesh | None = None


def placements() -> list[Placement]:
    """Returns one device, and two if there are two."""
    if jax.device_count() < 2:
        print("There is one device. On a CPU, JAX_NUM_CPU_DEVICES=2 adds the sharded benchmark.\n")
        return [Placement("one device")]
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["x"])
    return [Placement("one device"), Placement("two, by rows", jax.P("x"), mesh)]


def lookups_and_steps(variants: list[tuple[Trainer, list[jtbe.Batch]]], rounds: int) -> list[str]:
    """Times some tables on some batches, and returns "lookup / step" in milliseconds for each."""
    calls = {}
    for index, (trainer, batches) in enumerate(variants):
        calls[index, "lookup"] = trainer.reader(batches)
        calls[index, "step"] = trainer.stepper(batches)
    ms = time_in_turns(calls, rounds)
    return [f"{ms[i, 'lookup']:.1f} / {ms[i, 'step']:.1f}" for i in range(len(variants))]
