"""Scores one piece of an action, from the features and the items' embeddings."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_bridges.bridge.acting.pieces import Choices, ItemList
from rl_bridges.nn.layers import cast, initialised
from rl_bridges.nn.policy.ragged_logits import UNUSED
from rl_bridges.nn.reading.packing import are_all_there, layer_with_context

_FIRST_SCALE = 0.1
"""It scales the last layers, so that a new policy is nearly uniform."""
GAIN = 3.0
"""A narrow head's scores grow slowly. Larger hidden values make each step of its last layer count more."""


def last_layer(inputs: int, outputs: int) -> nn.Linear:
    layer = initialised(nn.Linear(inputs, outputs))
    layer.weight.data *= _FIRST_SCALE
    return layer


def at_least_float32(logits: Tensor) -> Tensor:
    return cast(logits, torch.promote_types(logits.dtype, torch.float32))  # ILLEGAL overflows in float16


class Plain(nn.Module):
    def __init__(self, feature_dim: int, outputs: int) -> None:
        super().__init__()
        self.last = last_layer(feature_dim, outputs)

    def forward(self, features: Tensor, items: Any) -> Tensor:
        return at_least_float32(self.last(features))


class PerItemScorer(nn.Module):
    """Applies one network to every item's embedding and the whole observation's features."""

    def __init__(
        self, items: ItemList, feature_dim: int, item_dim: int, outputs: int, blank: float = 0.0
    ) -> None:
        super().__init__()
        self.items, self.blank = items, blank
        self.own = initialised(nn.Linear(item_dim, item_dim))
        self.context = initialised(nn.Linear(feature_dim, item_dim, bias=False))
        self.last = last_layer(item_dim, outputs)
        for layer, factor in (self.own, GAIN), (self.context, GAIN), (self.last, 1 / GAIN):
            layer.weight.data *= factor

    def of_items(self, features: Tensor, items: Any, are_even: bool = False) -> Tensor:
        embeddings, rows, _ = items[self.items.name]
        context = functional.linear(features, self.context.weight, self.own.bias)
        hidden = layer_with_context(embeddings, self.own.weight, [(context, rows)], are_even)
        return at_least_float32(self.last(hidden))

    def forward(self, features: Tensor, items: Any) -> Tensor:
        embeddings, rows, slots = items[self.items.name]
        count, is_full = self.items.slots, are_all_there(embeddings, features.shape[0] * self.items.slots)
        outputs = self.of_items(features, items, is_full)
        if is_full:
            return outputs.view(features.shape[0], -1)
        grid = outputs.new_full((features.shape[0] * count, outputs.shape[1]), self.blank)
        return grid.index_copy(0, rows * count + slots, outputs).view(
            features.shape[0], count * outputs.shape[1]
        )


class Pointers(nn.Module):
    """Scores each item that a component can name, and its other choices from the features alone."""

    def __init__(self, piece: Choices, feature_dim: int, item_dim: int) -> None:
        super().__init__()
        self.piece, pointers = piece, piece.pointers
        self.scorers = nn.ModuleDict(
            {
                str(i): PerItemScorer(pointer.items, feature_dim, item_dim, 1, UNUSED)
                for i, pointer in pointers.items()
            }
        )
        self.sizes = [
            w - len(pointers[i].choices if i in pointers else ()) for i, w in enumerate(piece.widths)
        ]
        self.ordinary = Plain(feature_dim, sum(self.sizes)) if sum(self.sizes) else None

    def of_entries(self, features: Tensor, items: Any) -> list[Tensor]:
        """Gives for each component the logits of all rows' ordinary choices, and then those of the items."""
        ordinary = self.ordinary(features, items).split(self.sizes, 1) if self.ordinary else ()
        components = []
        for number, size in enumerate(self.sizes):
            shares = [ordinary[number].flatten()] if size else []
            if number in self.piece.pointers:
                shares.append(self.scorers[str(number)].of_items(features, items)[:, 0])  # type: ignore[operator]
            components.append(shares[0] if len(shares) == 1 else torch.cat(shares))
        return components

    def forward(self, features: Tensor, items: Any) -> Tensor:
        piece = self.piece
        ordinary = (
            self.ordinary(features, items) if self.ordinary else features.new_zeros(features.shape[0], 0)
        )
        components = list(ordinary.split(self.sizes, 1))
        for number, pointer in piece.pointers.items():
            scores, own = self.scorers[str(number)](features, items)[:, pointer.slots], components[number]
            before = pointer.choices.start
            components[number] = (
                torch.cat([own[:, :before], scores, own[:, before:]], 1) if own.shape[1] else scores
            )
        if len(components) == 1:
            return components[0]
        if not piece.is_joint:
            return torch.cat(
                [functional.pad(own, (0, piece.grid[1] - own.shape[1])) for own in components], 1
            )
        total = components[0]
        for own in components[1:]:
            total = (total[:, :, None] + own[:, None]).flatten(1)
        return total.view(features.shape[0], math.prod(piece.widths))
