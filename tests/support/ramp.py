"""A table "t" whose row i holds i, so that a step's result can be read at a glance."""

import numpy as np
from flax import nnx

import jtbe
from jtbe import optim
from support.cases import constant_tables

IDS = np.int32([3, 7])


def make(optimizer=None, backend="auto", **options):
    """Row i holds i."""
    return constant_tables(range(10), optimizer or optim.sgd(1), backend, **options)


def f(tables, ids=IDS):
    return jtbe.lookup(tables, {"t": ids})["t"].sum()


def rows(tables, ids=IDS):
    return tables.weight("t", ids).ravel().tolist()


class Model(nnx.Module):
    def __init__(self):
        specs = {"t": jtbe.TableSpec(10, 1)}
        self.embed = jtbe.EmbeddingBag(specs, optimizer=optim.sgd(1), rngs=nnx.Rngs(0))
        self.embed.tables = make()

    def __call__(self):
        return self.embed({"t": IDS})["t"].sum()
