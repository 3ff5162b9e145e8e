"""What the CUDA handlers need beyond the CPU's: workspace, and someone to read their warnings."""

import atexit
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.types import Stacks
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels.ffi_backend import FfiBackend, like
from jtbe._src.layout.structure import Layout

_POLL_SECONDS = 0.25
# An update sorts rows by one 32-bit key, and needs one more key for padding.
_MAX_ROWS = 2**32 - 1


class CudaBackend(FfiBackend):
    def __init__(self, name: str, module: Any, platform: str) -> None:
        super().__init__(name, module.handlers(), platform)
        self._module = module
        self._lock = threading.Lock()
        self._polling = False

    def log_warnings(self) -> None:
        """Logs what finished kernels have reported."""
        with self._lock:
            for message in self._module.take_warnings():
                bounds_check.warn(message)

    def _start_polling(self) -> None:
        def poll() -> None:
            while True:
                time.sleep(_POLL_SECONDS)
                self.log_warnings()

        with self._lock:
            if not self._polling:
                self._polling = True
                # A thread, because a CUDA graph replays the kernels without calling any handler.
                threading.Thread(target=poll, name="jtbe-warnings", daemon=True).start()
                atexit.register(self.log_warnings)

    def tuning(self) -> dict[str, int]:
        """Returns the launch parameters of ffi/cuda/tuning.h by name."""
        return self._module.tuning()

    @contextlib.contextmanager
    def tuned(self, **parameters: int) -> Iterator[None]:
        """Changes some launch parameters for a while, in the whole process.

        A compiled program has a workspace and a CUDA graph for the old ones, so JAX's caches are
        cleared at both ends. No kernel may be running then.
        """
        before = self.tuning()
        try:
            for name, value in parameters.items():
                self._module.tune(name, value)
            jax.clear_caches()
            yield
        finally:
            for name, value in before.items():
                self._module.tune(name, value)
            jax.clear_caches()

    def target(self, op: str, bounds: str) -> str:
        self._start_polling()
        return super().target(f"{op}_checked" if bounds == "error" else op, bounds)

    def norm_terms(self, id_batches: Sequence[IdBatch], cotangents: Sequence[Any]) -> int:
        """One for each entry that is sorted."""
        pairs = zip(id_batches, cotangents, strict=True)
        return sum(id_batch.ids.size for id_batch, y in pairs if y is not None and y.size)

    def zeros(self, layout: Layout, *, like: jax.ShapeDtypeStruct) -> Any:
        return jnp.zeros(like.shape, like.dtype)

    def count(
        self, layout: Layout, step: Any, counters: Sequence[Any], bounds_errors: Any, taken: Any
    ) -> tuple[Any, Sequence[Any]]:
        """In one kernel, where XLA would make a kernel and a copy of each counter."""
        arrays = [step, *counters]
        aliases = {2 + i: i for i in range(len(arrays))}
        call = self.handler(
            "count", "ignore", list(map(like, arrays)), input_output_aliases=aliases
        )
        step, *counters = call(bounds_errors, taken, *arrays)
        return step, counters

    def workspace_bytes(
        self,
        op: str,
        layout: Layout,
        stacks: Stacks,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
        segments: int,
    ) -> int:
        sums_rows = op in ("update", "norm")
        held = [layout.stacks[key] for key in stacks]
        rows = sum(stack.rows for stack in held)
        if sums_rows and rows > _MAX_ROWS:
            raise ValueError(
                f"one update on a GPU trains at most {_MAX_ROWS:,} rows, not {rows:,}. Split the "
                "tables into two collections."
            )
        sizes = abi.CALL_SIZES.pack(
            1,
            segments=segments,
            tables=len(layout.tables) if sums_rows else 0,
            stacks=len(held) + sum(stack.sets > 0 for stack in held),
            id_batches=len(id_batches),
            offsets=sum(
                id_batch.offsets.size for id_batch in id_batches if id_batch.offsets is not None
            ),
            entries=self.norm_terms(id_batches, cotangents) if sums_rows else 0,
            widest_dim=max((stack.dim for stack in held), default=0),
        )
        counts = sizes.view(np.int64)[0].tolist()
        total = self._module.workspace_bytes(counts)
        # All of a part's ids may belong to its costliest table.
        for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
            ids, dims = id_batch.ids.size, set(id_batch.dims(layout))
            if sums_rows and cotangent is not None:
                total += max(self._module.partial_bytes(counts, ids, dim) for dim in dims)
            elif not sums_rows and id_batch.pooled:
                total += self._module.long_bag_bytes(counts, ids, id_batch.ids.shape[-1], max(dims))
        if sums_rows:
            # Each table rounds up to a whole chunk.
            for stack in held:
                total += len(stack.tables) * self._module.partial_bytes(counts, 1, stack.dim)
        return total
