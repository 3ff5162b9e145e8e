"""Lets a call whose purpose is to copy data run under `jax.transfer_guard`."""

import contextlib
from collections.abc import Iterator

import jax

_GUARDS = {
    "jax_transfer_guard_host_to_device": jax.transfer_guard_host_to_device,
    "jax_transfer_guard_device_to_device": jax.transfer_guard_device_to_device,
    "jax_transfer_guard_device_to_host": jax.transfer_guard_device_to_host,
}


@contextlib.contextmanager
def explicit() -> Iterator[None]:
    """Treats every transfer as explicit, like a `jax.device_put`, in a context or as a decorator.

    It is for calls that make, load, save or inspect tables. A training step must not use it, since
    the guard is how a user finds a step's stray transfers.
    """
    with contextlib.ExitStack() as contexts:
        for option, guard in _GUARDS.items():
            if getattr(jax.config, option) in ("log", "disallow"):
                contexts.enter_context(guard("allow"))
        yield
