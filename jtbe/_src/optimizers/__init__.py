"""The record that describes an optimizer, and the built-in optimizers.

`record` defines the record. Each family of optimizers has one module, with its settings, its
rule in `jax.numpy`, its records and its public functions. `jtbe.optim` imports them all.
"""
