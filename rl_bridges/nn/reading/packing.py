"""Keeps the real items of a batch of lists one after another, so that unused slots cost nothing."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rl_bridges.nn.layers import cast

COUNT_UNIT = 1024
_MAXIMUM = 2  # a mode of `embedding_bag`
ORDER_FEATURES = 3
_ORDER_GAIN = 4.0
"""Weights that start at zero need a strong input to catch up with the others."""
_MOST_KEPT_ITEMS = 2**16


@dataclass(eq=False)
class Packing:
    """Tells where each real item came from. Items are in the order of their lists, and of their slots."""

    owners: Tensor
    """It has for each item the number of its list."""
    lists: int
    slots: Any = None
    """It is None for an option of a OneOf, which a value either has or lacks."""
    max_len: int = 1
    outer: "Packing | None" = None
    """It is the packing of the lists' owners, if those are items themselves."""

    lengths: Any = None
    """It has the shape `(lists, 1)`, as floats. Only pooling needs it."""
    rows: Any = None
    """For Rows of which some are unused, it has the number of all: an int, or one for each list."""

    @classmethod
    def full(cls, lists: int, max_len: int, outer: "Packing | None", device: torch.device) -> "Packing":
        is_kept = not _is_traced() and lists * max_len <= _MOST_KEPT_ITEMS
        packing = copy(_kept_full(lists, max_len, device)) if is_kept else _full(lists, max_len, device)
        packing.outer = outer
        return packing

    @property
    def is_full(self) -> bool:
        return are_all_there(self.owners, self.lists * self.max_len)

    @cached_property
    def order(self) -> Tensor:
        """Tells for each item whether it is its list's first or last, and how far along the list it lies."""
        if self.owners.is_cpu and not _is_traced():  # NumPy takes a fifth of the time for a few items
            lengths = self.lengths.numpy()[:, 0].astype(np.int64)
            return torch.from_numpy(_order_features(np, self.owners.numpy(), lengths).astype(np.float32))
        return _order_features(torch, self.owners, self.lengths[:, 0].long()).float()

    @cached_property
    def observations(self) -> Tensor:
        """Gives each item's row of the batch."""
        return self.owners if self.outer is None else self.outer.observations[self.owners]

    @property
    def numbered(self) -> Any:
        """Tells how many numbers each list's items take up, where edges count on through another list."""
        return self.lengths[:, 0].long() if self.rows is None else self.rows

    def find(self, lists: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the number of the item in each of these slots, and whether there is one."""
        wanted = lists * self.max_len + slots.clamp(0, self.max_len - 1)
        fits = (slots >= 0) & (slots < self.max_len)
        if self.is_full:
            return wanted, fits
        keys = self.owners * self.max_len + self.slots
        if torch.compiler.is_compiling():  # ONNX has no search. A table's cost grows with the bound.
            table = keys.new_full((self.lists * self.max_len,), -1)
            numbers = table.index_copy(0, keys, torch.arange(keys.shape[0], device=keys.device))[wanted]
            return numbers.clamp(min=0), (numbers >= 0) & fits
        keys = functional.pad(keys, (0, 1), value=2**62)
        numbers = torch.searchsorted(keys, wanted.contiguous())
        return numbers, (keys[numbers] == wanted) & fits

    def padded(self, items: Tensor) -> Tensor:
        """Gives `(batch, ..., max_len, *items.shape[1:])`, with zeros in unused slots."""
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


def _full(lists: int, max_len: int, device: torch.device) -> Packing:
    owners = torch.arange(lists, device=device)[:, None].expand(lists, max_len).flatten()
    lengths = owners.new_full((lists, 1), max_len, dtype=torch.float32)
    return Packing(owners, lists, torch.arange(max_len, device=device).repeat(lists), max_len, None, lengths)


@lru_cache(16)
@torch.inference_mode(False)
def _kept_full(lists: int, max_len: int, device: torch.device) -> Packing:
    """A run has only a few sizes of batch, so their packings are made once."""
    packing = _full(lists, max_len, device)
    _ = packing.order
    return packing


def _order_features(arrays: Any, owners: Any, lengths: Any) -> Any:
    """`arrays` is NumPy or torch."""
    ranks = arrays.ones_like(owners).cumsum(0) - (lengths.cumsum(0) - lengths + 1)[owners]
    last = lengths[owners] - 1
    along = (2 * ranks - last) / (2 * (last + (last == 0)))
    return _ORDER_GAIN * arrays.stack([1.0 * (ranks == 0), 1.0 * (ranks == last), along], 1)


def pooled_dim(width: int) -> int:
    return 2 * width + 2


def pool(items: Tensor, packing: Packing) -> Tensor:
    """Gives each list's maximum and mean, and its length on two scales. `items` must not be negative."""
    owners, lengths = packing.owners, packing.lengths
    # The backward pass of `gather` is several times quicker than that of any of torch's maxima.
    if packing.is_full:
        grid = items.view(packing.lists, packing.max_len, -1)
        sums = grid.sum(1)
        largest = grid.gather(1, _largest_slots(grid))[:, 0] if items.requires_grad else grid.amax(1)
    else:
        nothing = items.new_zeros(packing.lists, items.shape[1])
        sums = nothing.index_add(0, owners, items)
        if items.requires_grad and not _is_traced() and len(items):
            largest = items.gather(0, _largest_items(items, lengths[:, 0].long())) * (lengths > 0)
        else:
            largest = nothing.scatter_reduce(0, owners.unsqueeze(1).expand_as(items), items, "amax")
    pooled = [largest, sums / lengths.clamp(min=1), lengths / COUNT_UNIT, lengths.log1p()]
    return cast(torch.cat(pooled, 1), items.dtype)


def _largest_slots(grid: Tensor) -> Tensor:
    images = grid.detach()[:, :, None].permute(0, 3, 1, 2)  # this is five times quicker than `argmax`
    return functional.max_pool2d(images, (grid.shape[1], 1), return_indices=True)[1].flatten(1)[:, None]


def _largest_items(items: Tensor, lengths: Tensor) -> Tensor:
    numbers = torch.arange(len(items), device=items.device)
    *_, largest = torch.embedding_bag(items.detach(), numbers, lengths.cumsum(0) - lengths, False, _MAXIMUM)
    return largest.clamp(0, len(items) - 1)  # an empty list has no such item


def are_all_there(items: Tensor, slots: int) -> bool:
    """Tells whether every slot has an item. A traced graph must also serve batches in which that differs."""
    return not _is_traced() and 0 < slots == items.shape[0]


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def layer_with_context(
    items: Tensor, weight: Tensor, contexts: list[tuple[Tensor, Tensor]], are_even: bool
) -> Tensor:
    """Projects the items, adds `values[rows]` for each of `contexts`, and then applies a ReLU.

    If `are_even`, each of their rows has equally many items, one after another.
    """
    if are_even:
        items = items.reshape(contexts[0][0].shape[0], -1, items.shape[1])
    total = functional.linear(items, weight)
    for values, rows in contexts:
        total += values[:, None] if are_even else values.index_select(0, rows)
    # The view comes last, because work in place on one costs the backward pass two more copies.
    return total.relu_().flatten(0, -2)
