"""The `Tables` pytree, and the functions that make and summarize one."""
