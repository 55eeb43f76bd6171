"""Compares an item's fields with those around it that have the same space, such as two positions or two ids.

A ReLU layer learns a distance or an equality only slowly, so each item is told them.
"""

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.nn.parts.base import Level, Outline

_MOST_PAIRS = 16
_SMALLEST_DISTANCE = 0.1


class Closeness(nn.Module):
    """Gives the negative logarithm of the distance of each pair of like fields."""

    own: Tensor
    others: Tensor
    pairs: Tensor

    def __init__(self, item: Outline, around: Outline) -> None:
        super().__init__()
        pairs = [(own, other) for kind, own in item.arrays for like, other in around.arrays if kind == like][
            :_MOST_PAIRS
        ]
        self.dim = len(pairs)
        columns = [(*both, number) for number, pair in enumerate(pairs) for both in zip(*pair, strict=True)]
        for name, numbers in zip(("own", "others", "pairs"), np.reshape(columns, (-1, 3)).T, strict=True):
            self.register_buffer(name, torch.tensor(numbers, dtype=torch.int64), persistent=False)

    def forward(self, fields: Tensor, level: Level) -> Tensor:
        around, _, rows = level
        gaps = fields.index_select(1, self.own) - around.index_select(1, self.others).index_select(0, rows)
        squares = gaps.new_full((gaps.shape[0], self.dim), _SMALLEST_DISTANCE**2).index_add(
            1, self.pairs, gaps * gaps
        )
        return squares.log() / -4
