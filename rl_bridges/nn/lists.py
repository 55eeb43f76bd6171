"""Encoders for lists and text."""

import torch
from torch import Tensor, nn

from rl_bridges.nn.layers import Part, initialised, into_slots, mlp, pool, pooled_dim, split_slots

_CHARACTERS_PER_WINDOW = 5


class SetEncoder(Part):
    """The same network on every item, then pooling: order plays no part."""

    def __init__(self, item: Part, max_len: int, width: int) -> None:
        super().__init__()
        self.item, self.max_len, self.dim = item, max_len, pooled_dim(width)
        self.embed = mlp([item.dim + 1, width, width])

    def embedded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        used, items = split_slots(rows, self.max_len)
        # The constant gives an item of zeros, or one without features, an embedding of its own.
        return self.embed(nn.functional.pad(self.item(items), (0, 1), value=1.0)), used

    def forward(self, rows: Tensor) -> Tensor:
        return pool(*self.embedded(rows))


class AttentionEncoder(SetEncoder):
    """Items know their position and attend to each other before pooling."""

    def __init__(self, item: Part, max_len: int, width: int, heads: int, depth: int) -> None:
        super().__init__(item, max_len, width)
        self.positions = nn.Parameter(0.5 * torch.randn(max_len, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 2 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )

    def forward(self, rows: Tensor) -> Tensor:
        items, used = self.embedded(rows)
        slots = into_slots(items, used) + self.positions
        # A softmax over nothing is NaN, so an empty list attends to blank slots, which pooling drops.
        ignored = ~used & used.any(1, keepdim=True)
        for block in self.blocks if len(rows) else ():
            slots = block(slots, src_key_padding_mask=ignored)
        return pool(slots[used].relu(), used)


class TextEncoder(Part):
    """Character and position embeddings, a convolution that sees short runs of them, then pooling."""

    def __init__(self, characters: int, max_len: int, width: int) -> None:
        super().__init__()
        self.max_len, self.dim = max_len, pooled_dim(width)
        self.characters = nn.Embedding(characters, width)
        self.positions = nn.Parameter(0.5 * torch.randn(max_len, width))
        self.windows = initialised(nn.Conv1d(width, width, _CHARACTERS_PER_WINDOW, padding="same"))

    def forward(self, rows: Tensor) -> Tensor:
        used, one_hots = split_slots(rows, self.max_len)
        embedded = self.characters(one_hots.argmax(1)) + self.positions[used.nonzero()[:, 1]]
        windows = self.windows(into_slots(embedded, used).transpose(1, 2)).transpose(1, 2)
        return pool(windows[used].relu(), used)
