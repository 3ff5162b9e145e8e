"""Measurements that are read from compiled GPU programs, and so need no GPU."""
