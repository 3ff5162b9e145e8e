"""Reads and writes stored rows by id, wherever they live, and decides what a cache holds."""
