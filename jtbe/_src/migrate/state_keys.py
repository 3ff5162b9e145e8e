"""The keys under which TorchRec's state dicts hold a collection's tables."""

from collections.abc import Mapping

from jtbe._src.layout.structure import Layout, Table
from jtbe._src.migrate.tensors import leaves_of

_POOLED_GROUP = "embedding_bags"
_UNPOOLED_GROUP = "embeddings"
# What precedes a table's name in a key: `<collection's path>.<group>.<table>.weight`.
GROUPS = (_POOLED_GROUP, _UNPOOLED_GROUP)


def weight_key(layout: Layout, table: Table, prefix: str) -> str:
    """Returns the key of a table's weight, in a collection whose path in the model is `prefix`."""
    if "." in table.name:
        raise ValueError(f"table {table.name!r} has a dot in its name, which torch does not allow.")
    poolings = {spec.pooling for spec in layout.features.values() if spec.table == table.name}
    group = _UNPOOLED_GROUP if poolings == {None} else _POOLED_GROUP
    names = [prefix.rstrip("."), group, table.name, "weight"]
    return ".".join(name for name in names if name)


def _choose_collection(is_nested: Mapping[str, bool], prefix: str | None) -> str:
    """Returns the path of the collection that `prefix` names, or of the only one.

    `is_nested` says for each collection's path whether it lies in a nested dict.
    """
    paths = list(is_nested)
    if prefix is None:
        # A collection among the dict's own keys wins over any in a nested dict.
        matches = [path for path in paths if not is_nested[path]] or paths
    elif prefix.rstrip(".") in paths:
        matches = [prefix.rstrip(".")]
    else:
        # A checkpoint puts its own keys, such as "model", before the path in the model.
        matches = [path for path in paths if path.endswith(f".{prefix.rstrip('.')}")]
    if len(matches) != 1:
        raise ValueError(f"the state dict has collections at {paths}. Pass one as prefix=.")
    return matches[0]


def collection_entries(state: Mapping[str, object], prefix: str | None) -> dict[str, object]:
    """Returns the arrays of one collection in a state dict, under keys such as "table.weight"."""
    collections: dict[str, dict[str, object]] = {}
    is_nested: dict[str, bool] = {}
    for parent, key, value in leaves_of(state):
        names = f"{parent}{key}".split(".")  # A module's name has no dot.
        # An optimizer keeps its state in a dict under each weight's key.
        if len(names) < 3 or names[-3] not in GROUPS or parent.endswith(".weight."):
            continue
        path = ".".join(names[:-3])
        collections.setdefault(path, {})[".".join(names[-2:])] = value
        is_nested[path] = bool(parent)
    if not collections:
        raise ValueError("the state dict has no key such as 'embedding_bags.<table>.weight'.")
    return collections[_choose_collection(is_nested, prefix)]
