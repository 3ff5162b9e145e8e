"""The operations on `Tables`: `lookup`, `vjp`, `update`, `prefetch` and their gradients."""
