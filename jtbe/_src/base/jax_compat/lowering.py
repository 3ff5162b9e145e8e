"""Reads and edits the MLIR module that JAX is lowering a program into."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.interpreters import mlir

_HOST_MEMORY_KIND = "pinned_host"


class Argument(NamedTuple):
    """Describes one argument of a lowered program."""

    type: ir.Type  # It prints as `tensor<100x8xf32>`.
    is_on_host: bool
    donated_to: int | None  # The index of the result that takes over its buffer.


class Result(NamedTuple):
    """Describes one result of a lowered program."""

    path: str  # Its place in the returned pytree, as `jax.tree_util.keystr` writes it.
    is_on_host: bool


class Signature(NamedTuple):
    """Lists the arguments and results of a lowered program, in order."""

    arguments: list[Argument]
    results: list[Result]


def lowering_platforms(context: mlir.LoweringRuleContext) -> Sequence[str]:
    """Returns the platforms that an operation is being lowered for, such as `["cuda"]`."""
    return context.platforms or context.module_context.platforms


def is_lowering_for_export(context: mlir.LoweringRuleContext) -> bool:
    """Returns whether `jax.export` is lowering the operation, and not `jax.jit`."""
    return context.module_context.lowering_parameters.for_export


def lowering_module(context: mlir.LoweringRuleContext) -> ir.Module:
    """Returns the module that an operation is being lowered into. Its signature is complete."""
    return context.module_context.module


def name_ffi_calls(target_prefix: str, name: str) -> None:
    """Names the unnamed FFI calls in the block that is being lowered, for profiles to show.

    XLA names an instruction after the end of its location. `jax.ffi.ffi_call` takes no name, so
    every call would appear as `ffi_call.N`.

    Args:
      target_prefix: only the calls whose target starts with this are named.
      name: their new name.
    """
    for op in ir.InsertionPoint.current.block.operations:
        if op.operation.name != "stablehlo.custom_call":
            continue
        if op.call_target_name.value.startswith(target_prefix) and "ffi_call" in str(op.location):
            op.operation.location = ir.Location.name(name, ir.Location.unknown())


def signature_if_on_host(module: ir.Module) -> Signature | None:
    """Returns the signature of a program that has an argument in host memory, or else None."""
    main = _main_function(module)
    if main is None or "arg_attrs" not in main.attributes:
        return None
    # Most programs have none, and this is much cheaper than reading every attribute.
    if _HOST_MEMORY_KIND not in str(main.attributes["arg_attrs"]):
        return None

    function_type = ir.FunctionType(ir.TypeAttr(main.attributes["function_type"]).value)
    arguments = []
    for tensor, attributes in zip(
        function_type.inputs, _attributes(main, "arg_attrs"), strict=True
    ):
        alias = attributes.get("tf.aliasing_output")
        donated_to = None if alias is None else ir.IntegerAttr(alias).value
        arguments.append(Argument(tensor, _is_on_host(attributes), donated_to))
    results = [
        Result(str(attributes.get("jax.result_info")), _is_on_host(attributes))
        for attributes in _attributes(main, "res_attrs")
    ]
    return Signature(arguments, results)


def _main_function(module: ir.Module) -> ir.OpView | None:
    for op in module.body.operations:
        if op.operation.name != "func.func":
            continue
        if ir.StringAttr(op.attributes["sym_name"]).value == "main":
            return op
    return None


def _attributes(function: ir.OpView, key: str) -> list[dict[str, ir.Attribute]]:
    """Returns the attributes of each of a function's arguments or results, by name."""
    if key not in function.attributes:
        return []
    by_name = []
    for entry in map(ir.DictAttr, ir.ArrayAttr(function.attributes[key])):
        by_name.append({entry[i].name: entry[i].attr for i in range(len(entry))})
    return by_name


def _is_on_host(attributes: dict[str, ir.Attribute]) -> bool:
    return _HOST_MEMORY_KIND in str(attributes.get("mhlo.memory_kind"))
