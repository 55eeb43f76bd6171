"""Parts that hold other parts: records and choices."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_bridges.nn.inputs import Values
from rl_bridges.nn.packed import Packing
from rl_bridges.nn.part import Context, Items, Level, Outline, Part, Scene, side_by_side, within
from rl_bridges.spaces.nodes.rows import Route


class Fields(Part):
    """Its parts' features side by side. Each list among them sees all the others."""

    def __init__(self, parts: list[Part], routes: list[Route], attends: bool) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.routes, self.attends = routes, attends
        self._has_several_lists = sum(part.has_lists for part in parts) > 1
        self.dim, self.has_lists = sum(part.dim for part in parts), any(part.has_lists for part in parts)

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        for part in self.parts:
            others = [other for other in self.parts if other is not part]
            if part.has_lists:
                beside = [side_by_side(other.outline() for other in others)] if others else []
                part.connect(levels + beside, beside_lists or any(other.has_lists for other in others))

    def outline(self) -> Outline:
        return side_by_side(part.outline() for part in self.parts)

    def read(self, values: Values, scene: Scene) -> list[tuple[Part, Any]]:
        return [
            (part, part.read(values.at(route), scene))
            for part, route in zip(self.parts, self.routes, strict=True)
        ]

    def sketch(self, reading: list[tuple[Part, Any]], scene: Scene) -> Tensor:
        return _joined([part.sketch(own, scene) for part, own in reading])

    def lists(self, reading: list[tuple[Part, Any]], scene: Scene) -> list[Items]:
        return [items for part, own in reading for items in part.lists(own, scene)]

    def forward(self, reading: list[tuple[Part, Any]], context: Context, scene: Scene) -> Tensor:
        several = self._has_several_lists
        # A lone list is seen by no other, so it needs no sketch.
        sketches: list[Any] = [
            part.sketch(own, scene) if several or not part.has_lists else None for part, own in reading
        ]
        lists = [part.lists(own, scene) if several and self.attends else [] for part, own in reading]
        features = list(sketches)
        for i, (part, own) in enumerate(reading):
            if part.has_lists:
                others = sketches[:i] + sketches[i + 1 :]
                peers = [items for found in lists[:i] + lists[i + 1 :] for items in found]
                features[i] = part(
                    own, (*context, Level(_joined(others), peers)) if others else context, scene
                )
        return _joined(features)


class Choice(Part):
    """The one-hot index, and the features of the chosen option beside zeros for the others."""

    def __init__(self, parts: list[Part]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.dim = len(parts) + sum(part.dim for part in parts)
        self.has_lists = any(part.has_lists for part in parts)

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        for part in self.parts:
            part.connect(levels, beside_lists)

    def read(self, values: Values, scene: Scene) -> list[tuple[Part, Packing, Any]]:
        options = [values.option(number) for number in range(len(self.parts))]
        return [
            (part, chosen, part.read(own, scene))
            for part, (chosen, own) in zip(self.parts, options, strict=True)
        ]

    def sketch(self, reading: list[tuple[Part, Packing, Any]], scene: Scene) -> Tensor:
        return _beside_zeros([Items(part.sketch(own, scene), chosen) for part, chosen, own in reading])

    def forward(self, reading: list[tuple[Part, Packing, Any]], context: Context, scene: Scene) -> Tensor:
        return _beside_zeros(
            [Items(part(own, within(context, chosen), scene), chosen) for part, chosen, own in reading]
        )


class Nothing(Part):
    dim = 0

    def read(self, values: Values, scene: Scene) -> Tensor:
        return values.like.new_zeros(values.count, 0)


def _joined(features: list[Tensor]) -> Tensor:
    return features[0] if len(features) == 1 else torch.cat(features, 1)


def _beside_zeros(options: list[Items]) -> Tensor:
    flags = [Items(features.new_ones(features.shape[0], 1), chosen) for features, chosen in options]
    return torch.cat(
        [
            own.new_zeros(chosen.lists, own.shape[1]).index_copy(0, chosen.owners, own)
            for own, chosen in flags + options
        ],
        1,
    )
