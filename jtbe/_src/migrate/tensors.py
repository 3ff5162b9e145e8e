"""Reads torch tensors and nested state dicts, without importing torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def host_array(value: object, what: str) -> np.ndarray:
    """Returns a torch tensor, or anything that NumPy takes, as a NumPy array.

    A bfloat16 tensor becomes float32. `what` names the value in errors.
    """
    if hasattr(value, "local_shards") or hasattr(value, "full_tensor"):
        raise TypeError(
            f"{what} is a {type(value).__name__}. Gather it into one tensor first, or save a "
            "checkpoint and convert that with dcp_to_torch_save, as in docs/recipes/torchrec.md."
        )
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor: Any = getattr(value, "elem", value)  # TorchRec wraps rows of 4-bit and 2-bit codes.
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        tensor = tensor.float()
    return np.asarray(tensor)


def leaves_of(state: object, parent: str = "") -> Iterator[tuple[str, str, object]]:
    """Walks a nested dict.

    Yields:
      For each leaf: the keys that lead to its dict, each followed by a dot; its key; its value.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"a state dict must be a dict of arrays, not a {type(state).__name__}.")
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from leaves_of(value, f"{parent}{key}.")
        else:
            yield parent, str(key), value
