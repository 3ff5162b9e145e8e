"""Makes the copies that a call exists to make count as explicit, under `jax.transfer_guard`."""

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
    """A context or decorator in which every transfer is guarded as `jax.device_put` would be.

    It is for calls that make, load, save or inspect tables. A training step must not use it, since
    the guard is how a user finds a step's stray transfers.
    """
    with contextlib.ExitStack() as contexts:
        for option, guard in _GUARDS.items():
            if getattr(jax.config, option) in ("log", "disallow"):
                contexts.enter_context(guard("allow"))
        yield
