"""Sparse optimizers, fused into the update.

A step changes only the rows that its batch names, each once, from its gradient `g` summed over
every use. Other rows and their slots stay as they are: no decay, no momentum. Slots start at zero
unless an option says otherwise. `w` is a row, `|w|` its norm, and `t` counts the collection's
updates, from 1.

These arguments are common to the optimizers:

- `learning_rate` is a float, or an optax schedule, which is called with 0 for the first update.
- `max_gradient`, if given, clamps each element of the cotangent to this size first, before pooling
  scales, per-id weights and the sum over duplicates.
- `moment_dtype=jnp.bfloat16` halves any moments of shape `[rows, dim]`. They are rounded as the
  table's `stochastic_rounding` says.
"""

from jtbe._src.optimizers.adagrad import adagrad, rowwise_adagrad
from jtbe._src.optimizers.adam import adam, lamb, partial_rowwise_adam, partial_rowwise_lamb
from jtbe._src.optimizers.counters import counter_adagrad, cowclip
from jtbe._src.optimizers.ensemble import ensemble_rowwise_adagrad
from jtbe._src.optimizers.ftrl import ftrl
from jtbe._src.optimizers.lars import lars
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.optimizers.sgd import frozen, sgd
from jtbe._src.optimizers.transformations import from_optax

__all__ = [
    "Optimizer",
    "adagrad",
    "adam",
    "counter_adagrad",
    "cowclip",
    "ensemble_rowwise_adagrad",
    "from_optax",
    "frozen",
    "ftrl",
    "lamb",
    "lars",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
    "rowwise_adagrad",
    "sgd",
]
