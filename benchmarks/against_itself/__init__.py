"""Benchmarks that compare one use of jtbe with another, such as two dtypes or two optimizers."""
