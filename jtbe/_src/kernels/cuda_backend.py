"""What the CUDA handlers need beyond the CPU's: workspace, and someone to read their warnings."""

import atexit
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import jax
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.types import Array
from jtbe._src.inputs import bounds_check
from jtbe._src.kernels.backend import Backend
from jtbe._src.kernels.ffi_backend import FfiBackend, KernelCall, shape_of
from jtbe._src.kernels.index_calls import IndexCall
from jtbe._src.layout.structure import Layout, Stack

_POLL_SECONDS = 0.25
# An update sorts rows by one 32-bit key, and needs one more key for padding.
_MAX_ROWS = 2**32 - 1


class CudaModule(Protocol):
    """The functions of `jtbe._cuda`, which the tests' emulator has too. See ffi/cuda/module.cc."""

    def handlers(self) -> dict[str, object]: ...
    def take_warnings(self) -> list[str]: ...
    def tuning(self) -> dict[str, int]: ...
    def tune(self, name: str, value: int) -> None: ...
    def workspace_bytes(self, sizes: list[int]) -> int: ...
    def partial_bytes(self, sizes: list[int], ids: int, dim: int) -> int: ...
    def long_bag_bytes(self, sizes: list[int], ids: int, capacity: int, dim: int) -> int: ...
    def index_bytes(self, sizes: list[int], claimed_ids: int) -> int: ...

    def sorting_bytes(self, count: int) -> int: ...


def _sums_rows(call: KernelCall | IndexCall) -> bool:
    """Returns whether a call sorts its ids, to sum each row's gradient."""
    return call.op in ("update", "column_update", "norm", "row_gradients")


def _stacks_of(call: KernelCall | IndexCall) -> list[Stack]:
    return [call.layout.stacks[key] for key in call.stacks]


class CudaBackend(FfiBackend):
    """The backend of the CUDA handlers."""

    def __init__(self, name: str, module: CudaModule, platform: str) -> None:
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

    def norm_terms(self, call: KernelCall) -> int:
        """Returns the number of ids that are sorted, each of which gives one term."""
        return sum(
            id_batch.ids.size
            for id_batch, cotangent in zip(call.id_batches, call.cotangents, strict=True)
            if cotangent is not None and cotangent.size
        )

    def sorting_bytes(self, count: int) -> int:
        return self._module.sorting_bytes(count)

    def new_array(self, like: jax.ShapeDtypeStruct, values: Array) -> jax.Array:
        return Backend.new_array(self, like, values)

    def count(
        self,
        layout: Layout,
        step: jax.Array,
        counters: Sequence[jax.Array],
        bounds_errors: jax.Array,
        taken: jax.Array,
    ) -> tuple[jax.Array, Sequence[jax.Array]]:
        """Counts in one kernel, where XLA would make a kernel and a copy for each counter."""
        inputs, arrays = [bounds_errors, taken], [step, *counters]
        aliases = {len(inputs) + i: i for i in range(len(arrays))}
        handler = self.handler("count", "ignore", [shape_of(array) for array in arrays], aliases)
        step, *counters = handler(*inputs, *arrays)
        return step, counters

    def _call_sizes(self, call: KernelCall | IndexCall, segments: int) -> list[int]:
        """Returns the shapes that decide a call's workspace, as the fields of `CallSizes`."""
        stacks = _stacks_of(call)
        caches = sum(stack.sets > 0 for stack in stacks)
        offsets = [id_batch.offsets for id_batch in call.id_batches if id_batch.offsets is not None]
        entries = self.norm_terms(call) if isinstance(call, KernelCall) and _sums_rows(call) else 0
        if call.op == "route":
            entries = sum(id_batch.ids.size for id_batch in call.id_batches)
        sizes = abi.CALL_SIZES.pack(
            1,
            segments=segments,
            tables=len(call.layout.tables) if _sums_rows(call) else 0,
            stacks=len(stacks) + caches,
            id_batches=len(call.id_batches),
            offsets=sum(array.size for array in offsets),
            entries=entries,
            widest_dim=max((stack.dim for stack in stacks), default=0),
        )
        return sizes.view(np.int64)[0].tolist()

    def _partial_sum_bytes(self, call: KernelCall, sizes: list[int]) -> int:
        """Returns the room for the partial sums of rows whose ids span several chunks."""
        total = 0
        for id_batch, cotangent in zip(call.id_batches, call.cotangents, strict=True):
            if cotangent is not None:
                # All of an id batch's ids may belong to its costliest table.
                ids, dims = id_batch.ids.size, set(id_batch.dims(call.layout))
                total += max(self._module.partial_bytes(sizes, ids, dim) for dim in dims)
        # Each table rounds up to a whole chunk.
        for stack in _stacks_of(call):
            total += len(stack.tables) * self._module.partial_bytes(sizes, 1, stack.dim)
        return total

    def _long_bag_bytes(self, call: KernelCall, sizes: list[int]) -> int:
        """Returns the room for the partial sums of bags that several blocks share."""
        total = 0
        for id_batch in call.id_batches:
            if id_batch.pooled:
                ids, dim = id_batch.ids, max(id_batch.dims(call.layout))
                total += self._module.long_bag_bytes(sizes, ids.size, ids.shape[-1], dim)
        return total

    def index_bytes(self, call: IndexCall) -> int:
        sizes = self._call_sizes(call, len(call.segments))
        ids = sum(id_batch.ids.size for id_batch in call.id_batches) if call.op == "claim" else -1
        return self._module.workspace_bytes(sizes) + self._module.index_bytes(sizes, ids)

    def workspace_bytes(self, call: KernelCall, segments: int) -> int:
        sizes = self._call_sizes(call, segments)
        if call.op == "route":
            return self._module.workspace_bytes(sizes)
        if not _sums_rows(call):
            return self._module.workspace_bytes(sizes) + self._long_bag_bytes(call, sizes)
        rows = sum(stack.rows for stack in _stacks_of(call))
        if rows > _MAX_ROWS:
            raise ValueError(
                f"one update on a GPU trains at most {_MAX_ROWS:,} rows, not {rows:,}. Split the "
                "tables into two collections."
            )
        return self._module.workspace_bytes(sizes) + self._partial_sum_bytes(call, sizes)
