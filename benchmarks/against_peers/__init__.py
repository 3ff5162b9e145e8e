"""Benchmarks of jtbe against FBGEMM, plain PyTorch and plain JAX."""
