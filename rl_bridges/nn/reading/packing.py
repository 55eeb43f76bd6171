"""The real items of a batch of lists, one after another, so that unused slots cost nothing."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rl_bridges.nn.layers import cast

COUNT_UNIT = 1024


@dataclass(eq=False)
class Packing:
    """Where each real item came from. Items are in the order of their lists, and of their slots."""

    owners: Tensor
    """For each item, the number of its list."""
    lists: int
    slots: Any = None
    """None for an option of a OneOf, which a value either has or lacks."""
    max_len: int = 1
    outer: "Packing | None" = None
    """That of the lists' owners, if those are items themselves."""

    lengths: Any = None
    """`(lists, 1)`, as floats. Only pooling needs it."""

    @cached_property
    def observations(self) -> Tensor:
        """For each item, its row of the batch."""
        return self.owners if self.outer is None else self.outer.observations[self.owners]

    def find(self, lists: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The number of the item in each of these slots, and whether there is one."""
        keys = self.owners * self.max_len + self.slots
        wanted, fits = (
            lists * self.max_len + slots.clamp(0, self.max_len - 1),
            (slots >= 0) & (slots < self.max_len),
        )
        if torch.compiler.is_compiling():  # ONNX has no search. A table's cost grows with the bound.
            table = keys.new_full((self.lists * self.max_len,), -1)
            numbers = table.index_copy(0, keys, torch.arange(keys.shape[0], device=keys.device))[wanted]
            return numbers.clamp(min=0), (numbers >= 0) & fits
        keys = torch.nn.functional.pad(keys, (0, 1), value=2**62)
        numbers = torch.searchsorted(keys, wanted.contiguous())
        return numbers, (keys[numbers] == wanted) & fits

    def padded(self, items: Tensor) -> Tensor:
        """`(batch, ..., max_len, *items.shape[1:])`, with zeros in unused slots."""
        index: list[Tensor] = []
        shape: list[int] = []
        level, owners = self, torch.arange(items.shape[0], device=items.device)
        while True:
            if level.slots is not None:
                index, shape = [level.slots[owners], *index], [level.max_len, *shape]
            owners = level.owners[owners]
            if level.outer is None:
                return items.new_zeros(level.lists, *shape, *items.shape[1:]).index_put(
                    (owners, *index), items
                )
            level = level.outer


def pooled_dim(width: int) -> int:
    return 2 * width + 2


def pool(items: Tensor, packing: Packing) -> Tensor:
    """Each list's maximum and mean, and its length on two scales. `items` must not be negative."""
    owners, lengths, nothing = packing.owners, packing.lengths, items.new_zeros(packing.lists, items.shape[1])
    largest = nothing.scatter_reduce(0, owners.unsqueeze(1).expand_as(items), items, "amax")
    mean = nothing.index_add(0, owners, items) / lengths.clamp(min=1)
    return cast(torch.cat([largest, mean, lengths / COUNT_UNIT, lengths.log1p()], 1), items.dtype)
