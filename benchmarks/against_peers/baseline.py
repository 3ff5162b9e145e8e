"""The interface through which a library is checked and timed. jtbe implements it too."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple

import numpy as np

from common.reference import CHECK_STEPS, Results
from common.timing import Output
from common.workloads import Inputs, Workload, distinct_rows, split_like

# Each class is named and not imported, since no one Python has all of these libraries.
BASELINES = {
    "jtbe": "against_peers.jax_baselines:Jtbe",
    "jtbe-dict": "against_peers.jax_baselines:JtbeDict",
    "fbgemm": "against_peers.torch_baselines:Fbgemm",
    "torch": "against_peers.torch_baselines:PlainTorch",
    "jax": "against_peers.jax_baselines:PlainJax",
    "limit": "against_peers.limit:Limit",
}
PEERS = {"fbgemm", "torch"}  # These run in the peers' Python.
OPERATIONS = ("lookup", "step")  # The methods that are timed.


class Rank(NamedTuple):
    """One of the two processes of a sharded baseline."""

    index: int
    coordinator: str  # The host and port at which they meet.
    placement: str  # That of every table: "table-wise", "rows" or "columns".


class Unsupported(Exception):
    """The library does not offer this workload on this device. That is no failure."""


class Baseline(ABC, Generic[Output]):
    """One library's tables and inputs for a workload, on the device.

    All of a table must be written at the start: pages never touched would share one page of
    zeros, and reading them would cost nothing.
    """

    version: str

    @abstractmethod
    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None: ...

    @abstractmethod
    def lookup(self, batch: int) -> Output:
        """Starts a lookup of `inputs.ids[batch]`, and returns its output."""

    @abstractmethod
    def step(self, batch: int) -> Output:
        """Starts a lookup and then an update from `inputs.cotangent`, and returns the output."""

    @abstractmethod
    def wait(self, output: Output) -> None:
        """Blocks until `output` and every update so far are done."""

    @abstractmethod
    def to_numpy(self, output: Output) -> np.ndarray:
        """Copies an output to the host."""

    @abstractmethod
    def get_rows(self, rows: list[np.ndarray]) -> list[np.ndarray]:
        """Reads some rows of each table."""

    @abstractmethod
    def set_rows(self, rows: list[np.ndarray], values: list[np.ndarray]) -> None:
        """Overwrites some rows of each table, without copying the rest."""


def run_check(baseline: Baseline, workload: Workload, inputs: Inputs) -> Results:
    """Returns a library's results for the check. This also compiles and warms up its operations."""
    rows = distinct_rows(workload, inputs.ids[0])
    baseline.set_rows(rows, split_like(inputs.weights, rows))
    # The steps come first, because FBGEMM's Adam counts a lookup as a step.
    step_output = baseline.to_numpy(baseline.step(0))
    for _ in range(CHECK_STEPS - 1):
        baseline.step(0)
    lookup_output = baseline.to_numpy(baseline.lookup(0))
    return Results(step_output, np.vstack(baseline.get_rows(rows)), lookup_output)
