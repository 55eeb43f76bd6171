"""Integers that name items. Each stands for its item's fields, and the item learns that it is named."""

import math

import torch
from torch import Tensor, nn

from rl_bridges.nn.inputs import Values
from rl_bridges.nn.layers import initialised
from rl_bridges.nn.packed import Packing
from rl_bridges.nn.part import Part, Scene

_FEW = 8


class IndexEncoder(Part):
    """A few indices keep their places. Of more, it takes the mean."""

    def __init__(self, path: str, shape: tuple[int, ...], target: str, start: int, width: int) -> None:
        super().__init__()
        self.path, self.count, self.target, self.start = path, math.prod(shape), target, start
        self.width, self.dim = width, width * (self.count if self.count <= _FEW else 1)

    def link(self, item_dim: int) -> None:
        self.project = initialised(nn.Linear(item_dim + 1, self.width, bias=False))

    def read(self, values: Values, scene: Scene) -> None:
        slots = values.integers().reshape(values.count, self.count) - self.start
        rows = (
            values.packing.observations
            if values.packing
            else torch.arange(slots.shape[0], device=slots.device)
        )
        scene.indices[self.path] = rows[:, None], slots

    def sketch(self, reading: None, scene: Scene) -> Tensor:
        rows, slots = scene.indices[self.path]
        if not scene.follows_indices:
            return self.project.weight.new_zeros(slots.shape[0], self.dim)
        target, (packing, items, _) = scene.lists[self.target]
        # Items may name each other, so the indices within the named ones stay blank.
        scene.follows_indices = False
        fields = nn.functional.pad(target.item_part.sketch(items, scene), (0, 1), value=1.0)
        scene.follows_indices = True
        numbers, found = packing.find(rows, slots)
        named = nn.functional.pad(fields, (0, 0, 0, 1))[torch.where(found, numbers, fields.shape[0])]
        if self.count > _FEW:
            return self.project(named.sum(1) / found.sum(1, keepdim=True).clamp(min=1))
        return self.project(named).flatten(1)


def mark_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape) if math.prod(shape) <= _FEW else 2


def marks(rows: Tensor, slots: Tensor, packing: Packing) -> Tensor:
    """For each item, how often each of a few indices names it. Of more: how often, and how late, any does."""
    numbers, found = packing.find(rows, slots)
    count, places = slots.shape[1], found.nonzero()[:, 1]
    if count <= _FEW:
        each = nn.functional.one_hot(places, count).float()
    else:
        each = torch.stack([torch.ones_like(places).float(), (places + 1) / count], 1)
    sums = each.new_zeros(packing.owners.shape[0], each.shape[1]).index_add(0, numbers[found], each)
    return sums.log1p() / math.log(2)
