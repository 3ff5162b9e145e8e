"""What a library must provide to enter the race."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from workloads import Inputs, Workload


class Unsupported(Exception):
    """The library does not offer this workload on this device. That is no failure."""


class Contestant(ABC):
    """One library's tables and inputs, on the device.

    All of a table must be written at the start: pages never touched would share one page of
    zeros, and reading them would cost nothing.
    """

    version: str

    @abstractmethod
    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None: ...

    @abstractmethod
    def lookup(self, batch: int) -> Any:
        """Starts a lookup of `inputs.ids[batch]`, and returns its output."""

    @abstractmethod
    def step(self, batch: int) -> Any:
        """Starts a lookup and then an update from `inputs.cotangent`, and returns the output."""

    @abstractmethod
    def wait(self, output: Any) -> None:
        """Blocks until `output` and every update so far are done."""

    @abstractmethod
    def to_numpy(self, output: Any) -> np.ndarray: ...

    @abstractmethod
    def get_rows(self, rows: list[np.ndarray]) -> list[np.ndarray]:
        """Reads some rows of each table."""

    @abstractmethod
    def set_rows(self, rows: list[np.ndarray], values: list[np.ndarray]) -> None:
        """Overwrites some rows of each table, without copying the rest."""
