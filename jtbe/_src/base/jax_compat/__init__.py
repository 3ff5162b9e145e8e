"""Answers the questions about JAX's internals that its stable API does not.

A new version of JAX may change any of these without notice, so the rest of jtbe asks here. What to
do about an answer is left to the caller. tests/base/test_jax_compat.py checks each answer against
the installed JAX, and is the first test to run after an upgrade.

| File | Knows |
|---|---|
| `operations.py` | The names of JAX's primitives |
| `jaxprs.py` | The form of a jaxpr, and the parameters of calls, loops and remat |
| `manual_axes.py` | The type of an array inside a `shard_map` |
| `lowering.py` | The MLIR module of a program that is being lowered |
| `hlo.py` | The text of a compiled program |
| `hlo_proto.py` | The form in which a compiler pass is given a program |
"""

from jtbe._src.base.jax_compat.hlo import HloInstruction, hlo_instructions
from jtbe._src.base.jax_compat.hlo_proto import (
    InstructionProto,
    Result,
    ScheduledProgram,
    add_cpu_pass,
    array_results,
)
from jtbe._src.base.jax_compat.jaxprs import (
    Atom,
    Equation,
    Program,
    as_scan,
    as_while,
    call_in_remat,
    called_program,
    cond_branches,
    dtype_of,
    evaluate_equation,
    identity_equation,
    inner_programs,
    is_call,
    jaxpr_and_constants,
    ones_equation,
    remat_policy,
    shape_of,
    with_called_program,
    with_cond_branches,
    with_equations,
    with_scan_body,
    with_while_programs,
    zeros_equation,
)
from jtbe._src.base.jax_compat.lowering import (
    is_lowering_for_export,
    lowering_module,
    lowering_platforms,
    name_ffi_calls,
    signature_if_on_host,
)
from jtbe._src.base.jax_compat.manual_axes import varying_axes, with_varying_axes
from jtbe._src.base.jax_compat.operations import Op, op_axis, op_axis_map, op_kind, op_name

__all__ = [
    "Atom",
    "Equation",
    "HloInstruction",
    "InstructionProto",
    "Op",
    "Program",
    "Result",
    "ScheduledProgram",
    "add_cpu_pass",
    "array_results",
    "as_scan",
    "as_while",
    "call_in_remat",
    "called_program",
    "cond_branches",
    "dtype_of",
    "evaluate_equation",
    "hlo_instructions",
    "identity_equation",
    "inner_programs",
    "is_call",
    "is_lowering_for_export",
    "jaxpr_and_constants",
    "lowering_module",
    "lowering_platforms",
    "name_ffi_calls",
    "ones_equation",
    "op_axis",
    "op_axis_map",
    "op_kind",
    "op_name",
    "remat_policy",
    "shape_of",
    "signature_if_on_host",
    "varying_axes",
    "with_called_program",
    "with_cond_branches",
    "with_equations",
    "with_scan_body",
    "with_varying_axes",
    "with_while_programs",
    "zeros_equation",
]
