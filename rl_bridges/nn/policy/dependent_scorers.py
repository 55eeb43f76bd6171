"""Scores the parts of an action that depend on earlier choices, for every value that those can have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_bridges.bridge.acting.logits import outputs_for
from rl_bridges.bridge.acting.pieces import Choices, Component, Piece, Pointer
from rl_bridges.nn.layers import initialised
from rl_bridges.nn.policy.ragged_logits import UNUSED
from rl_bridges.nn.policy.scorers import GAIN, at_least_float32, last_layer


def _by_choice(
    pointer: Pointer, of_items: Tensor, ordinary: Tensor, items: Any, blank: float = 0.0
) -> Tensor:
    """Gives `(batch, choices, ...)`, from a row for each real item and `(batch, ordinary choices, ...)`."""
    _, rows, slots = items[pointer.items.name]
    count, width, each = ordinary.shape[0], pointer.items.slots, of_items.shape[1:]
    grid = of_items.new_full((count * width, *each), blank).index_copy(0, rows * width + slots, of_items)
    before = pointer.choices.start
    return torch.cat(
        [ordinary[:, :before], grid.view(count, width, *each)[:, pointer.slots], ordinary[:, before:]], 1
    )


def _ordinary_count(component: Component) -> int:
    return component.width - len(component.pointer.choices if component.pointer else ())


class _Values(nn.Module):
    """Gives a vector for each value of a choice: that of the item which it names, or else a learnt one."""

    def __init__(self, component: Component, width: int) -> None:
        super().__init__()
        self.pointer, self.width = component.pointer, width
        self.named: Any = initialised(nn.Linear(width, width, bias=False)) if self.pointer else None
        count = _ordinary_count(component)
        self.ordinary = nn.Parameter(torch.randn(count, width)) if count else None
        if self.named:
            self.named.weight.data *= GAIN

    def forward(self, features: Tensor, items: Any) -> Tensor:
        ordinary = features.new_zeros(0, self.width) if self.ordinary is None else self.ordinary
        ordinary = ordinary.expand(features.shape[0], -1, -1)
        if not self.pointer:
            return ordinary
        return _by_choice(self.pointer, self.named(items[self.pointer.items.name][0]), ordinary, items)


class _Context(nn.Module):
    """Adds up the features and the values of some choices, with an axis for each of those."""

    def __init__(self, given: Sequence[Component], feature_dim: int, width: int) -> None:
        super().__init__()
        self.features = initialised(nn.Linear(feature_dim, width))
        self.given = nn.ModuleList(_Values(one, width) for one in given)

    def forward(self, features: Tensor, items: Any) -> Tensor:
        total = self.features(features)
        for values in self.given:
            total = total[..., None, :] + _behind(values(features, items), total.ndim - 2)
        return total


def _behind(by_choice: Tensor, axes: int) -> Tensor:
    """Puts so many new axes between the batch's and the choices'."""
    return by_choice[(slice(None), *[None] * axes)]


def _output_layer(width: int, outputs: int) -> nn.Linear:
    (layer := last_layer(width, outputs)).weight.data.div_(GAIN)
    return layer


class GivenScorer(nn.Module):
    """Gives the logits of a piece that is no choice, for each combination of its earlier choices."""

    def __init__(self, piece: Piece, feature_dim: int, width: int) -> None:
        super().__init__()
        self.context = _Context(piece.given[None], feature_dim, width)
        self.outputs = _output_layer(width, outputs_for(piece))

    def forward(self, features: Tensor, items: Any) -> Tensor:
        return at_least_float32(self.outputs(self.context(features, items).relu())).flatten(1)


class _OneChoice(nn.Module):
    """Gives `(batch, *the earlier choices, its own)`."""

    def __init__(
        self, component: Component, given: Sequence[Component], feature_dim: int, width: int
    ) -> None:
        super().__init__()
        self.pointer, self.context = component.pointer, _Context(given, feature_dim, width)
        self.ordinary: Any = _output_layer(width, count) if (count := _ordinary_count(component)) else None
        if self.pointer:
            self.named, self.score = initialised(nn.Linear(width, width, bias=False)), _output_layer(width, 1)
            self.named.weight.data *= GAIN

    def forward(self, features: Tensor, items: Any) -> Tensor:
        context, pointer = self.context(features, items), self.pointer
        ordinary = at_least_float32(self.ordinary(context.relu()) if self.ordinary else context[..., :0])
        if not pointer:
            return ordinary
        embeddings, rows, _ = items[pointer.items.name]
        hidden = context.index_select(0, rows) + _behind(self.named(embeddings), context.ndim - 2)
        scores = at_least_float32(self.score(functional.relu(hidden)))[..., 0]
        return _by_choice(pointer, scores, ordinary.movedim(-1, 1), items, UNUSED).movedim(1, -1)


class Combinations(nn.Module):
    """A combination's logit is the sum of each component's score, given the choices before it.

    So an earlier choice also gains from the good later ones that it leaves open.
    """

    def __init__(self, piece: Any, feature_dim: int, width: int) -> None:
        super().__init__()
        self.piece: Choices = piece
        self.components = nn.ModuleList(
            _OneChoice(Component(piece, number), piece.given.get(number, []), feature_dim, width)
            for number in range(len(piece.widths))
        )

    def forward(self, features: Tensor, items: Any) -> Tensor:
        total: Any = 0
        for number, component in enumerate(self.components):
            numbers = [*(one.number for one in self.piece.given.get(number, ())), number]
            scores = component(features, items).permute(
                0, *(1 + numbers.index(one) for one in sorted(numbers))
            )
            axes = (slice(None) if one in numbers else None for one in range(len(self.components)))
            total = total + scores[(slice(None), *axes)]
        return total.flatten(1)
