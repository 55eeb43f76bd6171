"""Defines embeddings for symbols: alone, in an array, or in a row like the characters of a text."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.nn.layers import initialised, position_table
from rl_bridges.nn.parts.base import PartEncoder, PassState
from rl_bridges.nn.reading.constants import constant
from rl_bridges.nn.reading.packing import Packing, pool, pooled_dim
from rl_bridges.nn.reading.values import Values, checks_values
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.ranges import ends, value_range

_CHARACTERS_PER_WINDOW = 5
_FEW_SYMBOLS = 4
_NARROW = 16


class Embeddings(PartEncoder):
    """Embeds each element of an array. Elements with the same range share a table."""

    shifts: Tensor

    def __init__(self, node: ArrayNode, width: int) -> None:
        super().__init__()
        count = math.prod(node.shape)
        pairs = np.stack([end.ravel() for end in ends(node)], 1).astype(np.int64)
        ranges, tables = np.unique(pairs, axis=0, return_inverse=True)
        firsts = np.cumsum([0, *(ranges[:, 1] - ranges[:, 0] + 1)])
        self.table = nn.Embedding(int(firsts[-1]), width if count <= _FEW_SYMBOLS else min(width, _NARROW))
        nn.init.normal_(self.table.weight, std=0.5)
        self.dim = count * self.table.embedding_dim
        self.ends = pairs.T
        self.register_buffer("shifts", torch.tensor(firsts[tables.ravel()] - pairs[:, 0]), persistent=False)

    def read(self, values: Values, state: PassState) -> Tensor:
        symbols = values.integers().reshape(values.count, len(self.shifts))
        low, high = constant(self, "ends", lambda: self.ends, symbols.device)
        return self.table(_within(symbols, low, high, values) + self.shifts).flatten(1)


class TextEncoder(PartEncoder):
    """Embeds characters and positions, convolves short runs of them, and pools those.

    It reads a list of `characters`, or a vector of them.
    """

    def __init__(self, characters: ArrayNode, max_len: int, width: int) -> None:
        super().__init__()
        (self.low, self.high), self.dim = value_range(characters), pooled_dim(width)
        self.max_len = max_len
        self.characters = nn.Embedding(self.high - self.low + 1, width)
        self.positions = position_table(max_len, width)
        self.windows = initialised(nn.Conv1d(width, width, _CHARACTERS_PER_WINDOW, padding="same"))

    def read(self, values: Values, state: PassState) -> Tensor:
        if isinstance(values.node, ArrayNode):
            packing = Packing.full(values.count, self.max_len, None, values.like.device)
        else:
            packing, values = values.items()
        symbols = _within(values.integers().flatten(), self.low, self.high, values)
        embedded = self.characters(symbols - self.low) + self.positions[packing.slots % len(self.positions)]
        # All texts stand in one row, with gaps that no window reaches across.
        gap = _CHARACTERS_PER_WINDOW // 2
        places = torch.arange(symbols.shape[0], device=symbols.device) + gap * packing.owners
        row = embedded.new_zeros(symbols.shape[0] + gap * packing.lists + 1, embedded.shape[1])
        windows = self.windows(row.index_copy(0, places, embedded).T).T
        return pool(windows[places].relu(), packing)


def _within(symbols: Tensor, low: Tensor | int, high: Tensor | int, values: Values) -> Tensor:
    if checks_values(symbols) and (outside := (symbols < low) | (symbols > high)).any():
        raise SpaceError(
            f"expected values of {values.node.summary()}, found {symbols[outside][0].item()}, which has no "
            "embedding. Give the space bounds that hold every value."
        )
    return symbols.to(values.like.device)
