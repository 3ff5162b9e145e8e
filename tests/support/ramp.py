"""A table "t" whose row i holds i, so that a step's result can be read at a glance."""

import numpy as np
from flax import nnx

import jtbe
from jtbe import optim
from support.cases import constant_tables

IDS = np.int32([3, 7])


def make(optimizer=None, backend="auto", **options):
    """Returns ten rows of one column, trained by SGD at rate 1 unless told otherwise."""
    return constant_tables(range(10), optimizer or optim.sgd(1), backend, **options)


def total(tables, ids=IDS):
    """Returns the sum of the rows that a lookup reads, whose gradient is 1 for each."""
    return jtbe.lookup(tables, {"t": ids})["t"].sum()


def rows(tables, ids=IDS):
    """Returns the stored values of these rows as a list."""
    return tables.weight("t", ids).ravel().tolist()


class Model(nnx.Module):
    """An NNX model whose call is `total` of its tables."""

    def __init__(self):
        specs = {"t": jtbe.TableSpec(10, 1)}
        self.embed = jtbe.EmbeddingBag(specs, optimizer=optim.sgd(1), rngs=nnx.Rngs(0))
        self.embed.tables = make()

    def __call__(self):
        return self.embed({"t": IDS})["t"].sum()
