"""Differentiates a loss that looks up tables, and applies its gradients with optax."""
