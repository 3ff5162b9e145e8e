"""Keeps the hosts of a save or a restore together, so that none waits for one that has raised."""

import contextlib
import json
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

# A host raises another's error as the first of these types that fits it.
_SHARED_TYPES = (FileExistsError, FileNotFoundError, OSError, ValueError, Exception)

_T = TypeVar("_T")


def is_first() -> bool:
    """Returns whether this is the host that does whatever only one host may do."""
    return jax.process_index() == 0


def gather(value: _T) -> list[_T]:
    """Returns every host's value, in order of host. Every host must call it.

    Values travel as JSON, so a tuple may come back as a list.
    """
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(data.size)).max())
    # The size is a power of two, so that few programs are compiled. JSON ignores the spaces.
    padded = np.full(max(1 << longest.bit_length(), 1024), ord(" "), np.uint8)
    padded[: data.size] = data
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


class Failures:
    """Holds a host's first error back until `finish`, where every host raises."""

    def __init__(self) -> None:
        self._first_error: Exception | None = None

    @property
    def has_failed(self) -> bool:
        """Whether this host has met an error."""
        return self._first_error is not None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Records an error in the body and goes on after it. A single host raises at once.

        The body must hold no collective, since an error skips the rest of it.
        """
        try:
            yield
        except Exception as error:
            if jax.process_count() == 1:
                raise
            self._first_error = self._first_error or error

    def finish(self) -> None:
        """Waits for every host, and raises if any of them has failed."""
        report = None
        if self._first_error is not None:
            fits = [isinstance(self._first_error, kind) for kind in _SHARED_TYPES]
            report = fits.index(True), str(self._first_error)
        reports = gather(report)
        if self._first_error is not None:
            raise self._first_error
        for host, report in enumerate(reports):
            if report is not None:
                kind, message = report
                raise _SHARED_TYPES[kind](f"on host {host}: {message}")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Raises on every host if the body raises on any. The body must hold no collective."""
    failures = Failures()
    with failures.catching():
        yield
    failures.finish()
