"""Where each feature's pooled bags lie in the output of an id batch with offsets.

At one batch size, a shard's output is `[bags per feature, ΣD]`, and a feature has its own columns.
With variable batch sizes it is flat, and goes by rank, then feature, then example, as in FBGEMM.
The ids go by feature, then rank, in both.
"""

from collections.abc import Sequence
from typing import NamedTuple


class OutputBlock(NamedTuple):
    """Consecutive bags of one feature. Bag `i` is at `start + i * stride` in a shard's output."""

    feature: int  # Its index among the id batch's features.
    first_bag: int  # Among the shard's bags.
    bags: int
    dim: int
    start: int
    stride: int
    width: int  # The elements that it takes of the output's last axis.

    @property
    def bag_slice(self) -> slice:
        return slice(self.first_bag, self.first_bag + self.bags)

    @property
    def output_slice(self) -> slice:
        """Its place on the last axis of the output."""
        return slice(self.start, self.start + self.width)


def of_one_batch_size(batch_size: int, dims: Sequence[int]) -> list[OutputBlock]:
    """Returns a block for each feature, in the order of the output."""
    blocks = []
    start, stride = 0, sum(dims)
    for feature, dim in enumerate(dims):
        first_bag = feature * batch_size
        blocks.append(OutputBlock(feature, first_bag, batch_size, dim, start, stride, width=dim))
        start += dim
    return blocks


def of_variable_batch_sizes(
    batch_sizes: Sequence[Sequence[int]], edges: Sequence[int], dims: Sequence[int]
) -> list[OutputBlock]:
    """Returns a block for each rank and feature, in the order of the output.

    Args:
      batch_sizes: `[feature][rank]`.
      edges: each feature's first bag.
      dims: each feature's dim.
    """
    blocks = []
    start, next_bags = 0, list(edges)
    for sizes_of_rank in zip(*batch_sizes, strict=True):
        for feature, (bags, dim) in enumerate(zip(sizes_of_rank, dims, strict=True)):
            width = bags * dim
            blocks.append(OutputBlock(feature, next_bags[feature], bags, dim, start, dim, width))
            next_bags[feature] += bags
            start += width
    return blocks


def in_order_of_ids(blocks: Sequence[OutputBlock]) -> list[OutputBlock]:
    """Returns the blocks by feature, and then by rank."""
    return sorted(blocks, key=lambda block: block.feature)
