"""Reading and updating whole `Tables`, on parts, with no differentiation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jtbe import _counter, _descriptors, _faults, _kernels
from jtbe._parts import Part
from jtbe._tables import Tables


def _weights(tables: Tables, parts: Sequence[Part]) -> dict[str, Any]:
    keys = _descriptors.stacks_read(tables.layout, parts)
    return {key: {"weight": tables.stacks[key]["weight"]} for key in keys}


@jax.jit
@jax.named_scope("jtbe.lookup")
def read(tables: Tables, parts: Sequence[Part]) -> tuple[Any, tuple[Any, ...]]:
    """Returns a token, and each part's output."""
    return _kernels.lookup(tables.layout, _weights(tables, parts), parts)


@jax.jit
@jax.named_scope("jtbe.weight_grad")
def weight_grads(
    tables: Tables, parts: Sequence[Part], cotangents: Sequence[Any]
) -> tuple[Any, tuple[Any, ...]]:
    """Returns a token, and the gradient of each part's per-id weights."""
    return _kernels.weight_grad(tables.layout, _weights(tables, parts), parts, cotangents)


@jax.named_scope("jtbe.update")
def _step(tables: Tables, parts: Sequence[Part], cotangents: Sequence[Any], token: Any) -> Tables:
    layout = tables.layout
    # Dropping a frozen feature's cotangent also spares the model the work of computing it.
    cotangents = [
        None if all(layout.table_of(feature).frozen for feature in part.features) else cotangent
        for part, cotangent in zip(parts, cotangents, strict=True)
    ]
    trained = [part for part, y in zip(parts, cotangents, strict=True) if y is not None]
    stacks = {
        key: tables.stacks[key]
        for key in _descriptors.stacks_read(layout, trained)
        if layout.stacks[key].kind != "frozen"
    }
    hyper = _descriptors.hyper(layout, _counter.saturated(tables.step), tables.rates)
    faults, stacks = _kernels.update(layout, stacks, parts, cotangents, hyper, token)
    counters = {
        kind: _counter.add(tables.counters[kind], faults[:, i])
        for i, kind in enumerate(_faults.KINDS)
    }
    return dataclasses.replace(
        tables, stacks=stacks, step=_counter.add(tables.step, 1), counters=counters
    )


_jitted_step = jax.jit(_step)


def step(tables: Tables, parts: Sequence[Part], cotangents: Sequence[Any], token: Any) -> Tables:
    """Takes one optimizer step. A part whose cotangent is None is only checked."""
    # The jitted half returns only the stacks that it changed: it would copy any others.
    changed = _jitted_step(tables, parts, cotangents, token)
    return dataclasses.replace(changed, stacks={**tables.stacks, **changed.stacks})
