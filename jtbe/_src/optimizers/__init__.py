"""The record that describes an optimizer, and the built-in optimizers."""
