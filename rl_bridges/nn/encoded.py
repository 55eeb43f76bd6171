"""Defines what `SpaceEncoder.encode` returns."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_bridges.nn.parts.base import PackedItems


class ItemEmbeddings(Mapping[str, Tensor]):
    """Maps a list's name to `(..., max_len, width)`, in slot order, with zeros in unused slots."""

    def __init__(self, items: dict[str, PackedItems], batch_shape: tuple[int, ...]) -> None:
        self._items, self._batch_shape = items, batch_shape

    def __getitem__(self, name: str) -> Tensor:
        return self._padded(name, self.packed(name)[0])

    def mask(self, name: str) -> Tensor:
        """Tells whether each slot holds an item, in the shape `(..., max_len)`."""
        return self._padded(name, torch.ones_like(self.packed(name)[1], dtype=torch.bool))

    def packed(self, name: str) -> tuple[Tensor, Tensor, Any]:
        """Gives the real items alone, `(items, width)`, and for each its row of the batch and its slot."""
        if name not in self._items:
            raise KeyError(f"{name!r} is no list of this space. The lists are: {list(self._items)}")
        embeddings, packing = self._items[name]
        return embeddings, packing.observations, packing.slots

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def _padded(self, name: str, values: Tensor) -> Tensor:
        padded = self._items[name].packing.padded(values)
        return padded.reshape(*self._batch_shape, *padded.shape[1:])


class Encoded(NamedTuple):
    features: Tensor
    items: ItemEmbeddings
