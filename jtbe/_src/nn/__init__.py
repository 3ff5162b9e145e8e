"""The NNX and Linen modules. No other package imports Flax."""
