"""Lookups and updates of tables on a mesh, and the planner that places the tables."""
