"""Reads integers that name items. Each stands for its item's fields, and the item learns that it is named."""

import math

import torch
from torch import Tensor, nn

from rl_bridges.nn.layers import initialised
from rl_bridges.nn.parts.base import PartEncoder, PassState
from rl_bridges.nn.reading.packing import Packing
from rl_bridges.nn.reading.values import Values

_FEW = 8


class IndexEncoder(PartEncoder):
    """A few indices keep their places. Of more, it takes the mean."""

    def __init__(self, path: str, shape: tuple[int, ...], target: str, start: int, width: int) -> None:
        super().__init__()
        self.path, self.count, self.target, self.start = path, math.prod(shape), target, start
        self.width, self.dim = width, width * (self.count if self.count <= _FEW else 1)

    def link(self, item_dim: int) -> None:
        self.project = initialised(nn.Linear(item_dim + 1, self.width, bias=False))

    def read(self, values: Values, state: PassState) -> None:
        slots = values.integers().to(values.like.device).reshape(values.count, self.count) - self.start
        rows = (
            values.packing.observations
            if values.packing
            else torch.arange(slots.shape[0], device=slots.device)
        )
        state.indices[self.path] = rows[:, None], slots

    def preview(self, reading: None, state: PassState) -> Tensor:
        rows, slots = state.indices[self.path]
        if not state.follows_indices:
            return self.project.weight.new_zeros(slots.shape[0], self.dim)
        target, (packing, items, _) = state.lists[self.target]
        # Items may name each other, so the indices within the named ones stay blank.
        state.follows_indices = False
        fields = nn.functional.pad(target.item_part.preview(items, state), (0, 1), value=1.0)
        state.follows_indices = True
        numbers, found = packing.find(rows, slots)
        named = nn.functional.pad(fields, (0, 0, 0, 1))[torch.where(found, numbers, fields.shape[0])]
        if self.count > _FEW:
            return self.project(named.sum(1) / found.sum(1, keepdim=True).clamp(min=1))
        return self.project(named).flatten(1)


def mark_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape) if math.prod(shape) <= _FEW else 2


def marks(rows: Tensor, slots: Tensor, packing: Packing) -> Tensor:
    """Tells each item how often each of a few indices names it, or how often and late any of many does."""
    numbers, found = packing.find(rows, slots)
    count, items = slots.shape[1], packing.owners.shape[0]
    if count <= _FEW:
        each = torch.eye(count, device=slots.device)
    else:
        lateness = torch.arange(1, count + 1, device=slots.device) / count
        each = torch.stack([torch.ones_like(lateness), lateness], 1)
    # An index that names no item counts in a spare last row.
    places, marked = torch.where(found, numbers, items).flatten(), each.repeat(slots.shape[0], 1)
    return each.new_zeros(items + 1, each.shape[1]).index_add(0, places, marked)[:items].log1p() / math.log(2)
