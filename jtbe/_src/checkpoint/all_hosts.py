"""Keeps the hosts of a save or a restore together, so that none waits for one that has raised."""

import contextlib
import contextvars
import itertools
import json
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import multihost

# A host raises another's error as the first of these types that fits it.
_SHARED_TYPES = (FileExistsError, FileNotFoundError, OSError, ValueError, Exception)

# How long a host waits for another's writes. JAX itself notices a host that has died.
_PATIENCE_MILLISECONDS = 24 * 3600 * 1000

_T = TypeVar("_T")
# Under `off_the_devices`, it yields the coordinator's key for each `gather`.
_keys: contextvars.ContextVar[Iterator[str] | None] = contextvars.ContextVar("keys", default=None)


def is_first() -> bool:
    """Returns whether this is the host that does whatever only one host may do."""
    return jax.process_index() == 0


@contextlib.contextmanager
def off_the_devices(identity: str) -> Iterator[None]:
    """Makes this thread's `gather`s go through JAX's coordinator, under a save's identity.

    A collective from another thread could cross those of the training steps, and hang.
    """
    previous = _keys.set(f"jtbe/{identity}/{turn}" for turn in itertools.count())
    try:
        yield
    finally:
        _keys.reset(previous)


def _gather_by_coordinator(text: str, key: str) -> list[str]:
    client = multihost.get_jax_distributed_client()
    client.key_value_set(f"{key}/{jax.process_index()}", text)
    return [
        client.blocking_key_value_get(f"{key}/{host}", _PATIENCE_MILLISECONDS)
        for host in range(jax.process_count())
    ]


def gather(value: _T) -> list[_T]:
    """Returns every host's value, in order of host. Every host must call it.

    Values travel as JSON, so a tuple may come back as a list.
    """
    if jax.process_count() == 1:
        return [value]
    if (keys := _keys.get()) is not None:
        return [json.loads(text) for text in _gather_by_coordinator(json.dumps(value), next(keys))]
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
