"""All that a head needs to act: an observation's features, its items, and which actions are legal."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.bridge.acting.pieces import Choices, ItemList
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.nests import part_at
from rl_bridges.nn.keywords import check_encoder_kwargs
from rl_bridges.nn.layers import mlp
from rl_bridges.nn.reading.values import as_tensor
from rl_bridges.nn.space_encoder import SpaceEncoder
from rl_bridges.nn.statistics import carry_statistics
from rl_bridges.spaces.codec import Codec
from rl_bridges.spaces.errors import SpaceError


class HeadInput(TypedDict):
    """Plain containers, because distributed training looks through a module's outputs for tensors."""

    features: Tensor
    items: dict[str, tuple[Tensor, Tensor, Tensor]]
    """By name: the real items' embeddings, and for each its row of the flattened batch and its slot."""
    legal: Tensor
    """`ActionPlan.legal`, for the flattened batch."""


class PolicyEncoder(nn.Module):
    """A SpaceEncoder in which each item also sees its own mask bits. With `kind=None`, a mere MLP."""

    table: Tensor
    columns: Tensor
    always_legal: Tensor

    def __init__(self, codec: Codec, plan: ActionPlan, kind: str | None, **options: Any) -> None:
        super().__init__()
        check_encoder_kwargs(options, only_mlp=kind is None)
        self.plan = plan
        self.register_buffer("table", torch.from_numpy(plan.table.T.copy()), persistent=False)
        self.register_buffer("columns", torch.from_numpy(plan.columns.copy()), persistent=False)
        self.register_buffer("always_legal", (self.table == 0).all(0)[None], persistent=False)
        self._is_plain_mask = np.array_equal(plan.table, 2 + np.arange(len(plan.columns))[:, None])
        if kind is None and plan.items:
            raise SpaceError("action_roles need the items' embeddings, which encoder=None does not give.")
        flags = self._item_flags(torch.zeros(1, len(plan.table), dtype=torch.bool))
        sizes = {name: own.shape[2] for name, own in flags.items()}
        self.net: Any = (
            SpaceEncoder(codec, kind, item_flags=sizes, **options) if kind else _Mlp(codec, **options)
        )
        self.output_dim: int = self.net.output_dim
        self.item_dim: int = getattr(self.net, "width", 0)

    def forward(self, observations: Any) -> HeadInput:
        legal = self._legal(observations)
        if not self.plan.items:
            return {"features": self.net(observations), "items": {}, "legal": legal}
        features, items = self.net.encode(observations, self._item_flags(legal))
        packed = {one.name: items.packed(one.name) for one in self.plan.items}
        return {"features": features, "items": packed, "legal": legal}

    def _legal(self, observations: Any) -> Tensor:
        plan, device = self.plan, self.table.device
        if not plan.flags:
            return self.always_legal
        if isinstance(observations, Tensor | np.ndarray):
            flat = as_tensor(observations)
            values = flat.reshape(-1, flat.shape[-1]).index_select(1, self.columns.to(flat.device)) != 0
        else:
            arrays = [as_tensor(part_at(observations, flags.keys)) != 0 for flags in plan.flags]
            values = torch.cat(
                [a.reshape(-1, f.columns.size) for a, f in zip(arrays, plan.flags, strict=True)], 1
            )
        values = values.to(device)
        if self._is_plain_mask:
            return values
        bits = torch.cat(
            [values.new_ones(values.shape[0], 1), values.new_zeros(values.shape[0], 1), values], 1
        )
        return bits[:, self.table].all(1)

    def _item_flags(self, legal: Tensor) -> dict[str, Tensor]:
        flags: dict[str, list[Tensor]] = {}
        for piece in dict.fromkeys(piece for mask in self.plan.masks for piece, _ in mask.targets):
            for items, own in _flags_of(piece, legal[:, self.plan.spans[piece]]):
                flags.setdefault(items.name, []).append(own)
        return {name: torch.cat(each, 2) for name, each in flags.items()}


def _flags_of(piece: Choices, legal: Tensor) -> list[tuple[ItemList, Tensor]]:
    if piece.items:
        return [(piece.items, legal.unflatten(1, (piece.items.slots, -1)))]
    flags = []
    for number, pointer in piece.pointers.items():
        if piece.is_joint:
            before = math.prod(piece.widths[:number])
            own = legal.unflatten(1, (before, pointer.width, -1)).any(3).any(1)
        else:
            own = legal.unflatten(1, piece.grid)[:, number]
        margins = pointer.slots.start, pointer.items.slots - pointer.slots.stop
        own = nn.functional.pad(own[:, pointer.choices.start : pointer.choices.stop], margins)
        flags.append((pointer.items, own[..., None]))
    return flags


class _Mlp(nn.Module):
    def __init__(
        self,
        codec: Codec,
        hidden_sizes: Sequence[int] = (128, 128),
        activation: Callable[[], nn.Module] = nn.ReLU,
        layer_norm: bool = False,
        initializer: Callable[[nn.Module], object] | None = None,
    ) -> None:
        super().__init__()
        self.size, self.output_dim = codec.flat_space.shape[0], hidden_sizes[-1]
        self.mlp: Any = mlp([self.size, *hidden_sizes], activation, layer_norm)
        for layer in self.mlp:
            if initializer and isinstance(layer, nn.Linear):
                with torch.no_grad():
                    initializer(layer)
        carry_statistics(self, codec)

    def forward(self, observations: Any) -> Tensor:
        if getattr(observations, "shape", ())[-1:] != (self.size,):
            raise SpaceError('With encoder=None the observations must be vectors. Pass layout="flat".')
        return self.mlp(as_tensor(observations).to(self.mlp[0].weight))
