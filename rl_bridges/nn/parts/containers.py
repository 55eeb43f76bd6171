"""Defines parts that hold other parts: records and choices."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_bridges.nests import Keys
from rl_bridges.nn.layers import mlp
from rl_bridges.nn.parts.base import (
    Context,
    Level,
    Outline,
    PackedItems,
    PartEncoder,
    PassState,
    side_by_side,
    within,
)
from rl_bridges.nn.reading.packing import Packing
from rl_bridges.nn.reading.values import Values


class Fields(PartEncoder):
    """Puts its parts' features side by side. Each list among them sees all the others.

    With a `summary_dim`, the lists see the rest through one shared layer, so that the weights grow only
    linearly with their number.
    """

    def __init__(self, parts: list[PartEncoder], routes: list[Keys], attends: bool, summary_dim: int) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.routes, self.attends = routes, attends
        self._has_several_lists = sum(part.has_lists for part in parts) > 1
        self.dim, self.has_lists = sum(part.dim for part in parts), any(part.has_lists for part in parts)
        self.summary: Any = mlp([self.dim, summary_dim]) if summary_dim else None
        plain = [number for number, part in enumerate(parts) if not part.has_lists]
        self._beside_summary = plain if sum(parts[number].dim for number in plain) <= summary_dim else []

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        for part in (part for part in self.parts if part.has_lists):
            others = [other.outline() for other in self.parts if other is not part]
            if self.summary:
                others = [self.parts[number].outline() for number in self._beside_summary]
                others.append(Outline(self.summary[0].out_features, []))
            beside = [side_by_side(others)] if others else []
            part.connect(levels + beside, beside_lists or self._has_several_lists)

    def outline(self) -> Outline:
        return side_by_side(part.outline() for part in self.parts)

    def read(self, values: Values, state: PassState) -> list[tuple[PartEncoder, Any]]:
        return [
            (part, part.read(values.at(route), state))
            for part, route in zip(self.parts, self.routes, strict=True)
        ]

    def preview(self, reading: list[tuple[PartEncoder, Any]], state: PassState) -> Tensor:
        return _concatenated([part.preview(own, state) for part, own in reading])

    def lists(self, reading: list[tuple[PartEncoder, Any]], state: PassState) -> list[PackedItems]:
        return [items for part, own in reading for items in part.lists(own, state)]

    def forward(self, reading: list[tuple[PartEncoder, Any]], context: Context, state: PassState) -> Tensor:
        several = self._has_several_lists
        # A lone list is seen by no other, so it needs no preview.
        previews: list[Any] = [
            part.preview(own, state) if several or not part.has_lists else None for part, own in reading
        ]
        lists = [part.lists(own, state) if several and self.attends else [] for part, own in reading]
        features, shared = list(previews), []
        if self.summary:
            plain = [previews[number] for number in self._beside_summary]
            shared = [_concatenated([*plain, self.summary(_concatenated(previews))])]
        for i, (part, own) in enumerate(reading):
            if part.has_lists:
                others = shared or previews[:i] + previews[i + 1 :]
                peers = [items for found in lists[:i] + lists[i + 1 :] for items in found]
                around = (*context, Level(_concatenated(others), peers)) if others else context
                features[i] = part(own, around, state)
        return _concatenated(features)


class Choice(PartEncoder):
    """Gives the one-hot index, and the features of the chosen option beside zeros for the others."""

    def __init__(self, parts: list[PartEncoder]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.dim = len(parts) + sum(part.dim for part in parts)
        self.has_lists = any(part.has_lists for part in parts)

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        for part in self.parts:
            part.connect(levels, beside_lists)

    def read(self, values: Values, state: PassState) -> list[tuple[PartEncoder, Packing, Any]]:
        options = [values.option(number) for number in range(len(self.parts))]
        return [
            (part, chosen, part.read(own, state))
            for part, (chosen, own) in zip(self.parts, options, strict=True)
        ]

    def preview(self, reading: list[tuple[PartEncoder, Packing, Any]], state: PassState) -> Tensor:
        return _beside_zeros([PackedItems(part.preview(own, state), chosen) for part, chosen, own in reading])

    def forward(
        self, reading: list[tuple[PartEncoder, Packing, Any]], context: Context, state: PassState
    ) -> Tensor:
        return _beside_zeros(
            [PackedItems(part(own, within(context, chosen), state), chosen) for part, chosen, own in reading]
        )


class Nothing(PartEncoder):
    dim = 0

    def read(self, values: Values, state: PassState) -> Tensor:
        return values.like.new_zeros(values.count, 0)


def _concatenated(features: list[Tensor]) -> Tensor:
    return features[0] if len(features) == 1 else torch.cat(features, 1)


def _beside_zeros(options: list[PackedItems]) -> Tensor:
    flags = [PackedItems(features.new_ones(features.shape[0], 1), chosen) for features, chosen in options]
    return torch.cat(
        [
            own.new_zeros(chosen.lists, own.shape[1]).index_copy(0, chosen.owners, own)
            for own, chosen in flags + options
        ],
        1,
    )
