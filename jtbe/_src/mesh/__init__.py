"""Runs a function on each device of a mesh, and moves arrays between the devices."""
