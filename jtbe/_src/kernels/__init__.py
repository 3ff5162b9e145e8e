"""The JAX primitives that work on one device's arrays, and the backends that implement them."""
