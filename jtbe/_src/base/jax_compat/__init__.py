"""Answers the questions about JAX's internals that its stable API does not."""

from jtbe._src.base.jax_compat.jaxprs import (
    Dataflow,
    Fact,
    Rewritten,
    inner_programs,
    opened,
    operation,
    remat_params,
    scan_counts,
)
from jtbe._src.base.jax_compat.lowering import (
    is_lowering_for_export,
    lowering_module,
    lowering_platforms,
    name_ffi_calls,
    signature_if_on_host,
)
from jtbe._src.base.jax_compat.manual_axes import varying_axes, with_varying_axes

__all__ = [
    "Dataflow",
    "Fact",
    "Rewritten",
    "inner_programs",
    "is_lowering_for_export",
    "lowering_module",
    "lowering_platforms",
    "name_ffi_calls",
    "opened",
    "operation",
    "remat_params",
    "scan_counts",
    "signature_if_on_host",
    "varying_axes",
    "with_varying_axes",
]
