"""Keeps the hosts of a save or a restore together, so that none waits for one that has raised."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

# A host raises another's error as the first of these types that fits it.
_SHARED_TYPES = FileExistsError, FileNotFoundError, OSError, ValueError, Exception


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Returns every host's JSON value, in order of host. Every host must call it."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(data.size)).max())
    # A power of two, so that few programs are compiled. JSON ignores the spaces.
    padded = np.full(max(1 << longest.bit_length(), 1024), ord(" "), np.uint8)
    padded[: data.size] = data
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


class Failures:
    """Holds a host's first error back until `finish`, where every host raises."""

    def __init__(self) -> None:
        self._first: Exception | None = None

    @property
    def has_failed(self) -> bool:
        return self._first is not None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """The body must hold no collective, since an error skips the rest of it."""
        try:
            yield
        except Exception as error:
            if jax.process_count() == 1:
                raise
            self._first = self._first or error

    def finish(self) -> None:
        """Waits for every host, and raises if any of them has failed."""
        report = None
        if self._first is not None:
            fits = [isinstance(self._first, kind) for kind in _SHARED_TYPES]
            report = fits.index(True), str(self._first)
        reports = gather(report)
        if self._first is not None:
            raise self._first
        for host, report in enumerate(reports):
            if report is not None:
                kind, message = report
                raise _SHARED_TYPES[kind](f"on host {host}: {message}")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the body raises on any host, it raises on all. It must hold no collective."""
    failures = Failures()
    with failures.catching():
        yield
    failures.finish()
