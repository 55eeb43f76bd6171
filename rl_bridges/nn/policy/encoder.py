"""Gives a head all that it needs: an observation's features, its items, and the legal actions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from rl_bridges.bridge.acting.pieces import Choices, ItemList
from rl_bridges.bridge.masking.action_plan import ActionPlan, Rule
from rl_bridges.bridge.masking.packed_plan import Legal, packed_plan_of
from rl_bridges.bridge.masking.ragged_rules import ItemRule
from rl_bridges.nn.keywords import check_encoder_kwargs
from rl_bridges.nn.layers import apply_initializer, mlp
from rl_bridges.nn.reading.values import as_tensor
from rl_bridges.nn.space_encoder import SpaceEncoder
from rl_bridges.nn.statistics import carry_statistics
from rl_bridges.spaces.codec import Codec
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.packed_batches import read_packed
from rl_bridges.spaces.ragged import Packed, is_packed

POINTER_WIDTH = 32
"""With action roles the actor, its head and the critic each run on every item, so they are narrower."""


class HeadInput(TypedDict):
    """Has plain containers, because distributed training looks through a module's outputs for tensors."""

    features: Tensor
    items: dict[str, tuple[Tensor, Tensor, Tensor]]
    """It has by name the real items' embeddings, and for each its row of the flattened batch and its slot."""
    legal: Tensor
    """It is `ActionPlan.legal` for the flattened batch. Beside `ragged`, it has only the other pieces."""
    ragged: NotRequired[Legal]
    """A packed batch has it if the logits follow its items."""


class LegalActions(nn.Module):
    """Gives `ActionPlan.legal` as a tensor, with a single row if no observation can change it."""

    def __init__(self, plan: ActionPlan) -> None:
        super().__init__()
        self.plan = plan
        for name, array in plan.rule._asdict().items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def forward(self, observations: Any) -> Tensor:
        rule = Rule(**self._buffers)
        if not self.plan.flags:
            return rule.possible[None]

        def on_device(array: Any) -> Tensor:
            return as_tensor(array).to(rule.possible.device)

        return self.plan.allowed_by(self.plan.flags_in(observations, rule, on_device, torch.cat) != 0, rule)


def legal_in(packed: Packed, plan: ActionPlan, device: torch.device) -> tuple[Tensor, Legal | None]:
    """Gives a HeadInput's `legal` and `ragged` for a packed batch."""
    if not plan.has_rules:
        return torch.ones(1, 0, dtype=torch.bool, device=device), None
    own = packed_plan_of(plan)
    legal = own.legal(packed)
    return torch.as_tensor(legal.table, device=device), legal if own.is_ragged else None


class PolicyEncoder(nn.Module):
    """Is a SpaceEncoder in which each item also sees its own mask bits, or without a kind a mere MLP.

    `options` are SpaceEncoder's keywords.
    """

    def __init__(self, codec: Codec, plan: ActionPlan, kind: str | None, **options: Any) -> None:
        super().__init__()
        check_encoder_kwargs(options, only_mlp=kind is None)
        self.plan, self.legal = plan, LegalActions(plan)
        if kind is None and plan.items:
            raise SpaceError("action_roles need the items' embeddings, which encoder=None does not give.")
        if plan.items:
            options.setdefault("width", POINTER_WIDTH)
        self.item_dim: int = options.get("width", POINTER_WIDTH)
        flags = self._item_flags(torch.zeros(1, len(plan.table), dtype=torch.bool))
        sizes = {name: own.shape[2] for name, own in flags.items()}
        self.net: Any = (
            SpaceEncoder(codec, kind, item_flags=sizes, **options) if kind else _Mlp(codec, **options)
        )
        self.output_dim: int = self.net.output_dim

    def forward(self, observations: Any) -> HeadInput:
        ragged = None
        if is_packed(observations) and not isinstance(self.net, _Mlp):
            observations = read_packed(self.net.codec, observations)
            legal, ragged = legal_in(observations, self.plan, self.net.format.device)
        else:
            legal = self.legal(observations)
        if not self.plan.items:
            return {"features": self.net(observations), "items": {}, "legal": legal}
        flags = self._item_flags(legal) if ragged is None else self._ragged_flags(ragged, legal.device)
        features, items = self.net.encode(observations, flags)
        packed = {one.name: items.packed(one.name) for one in self.plan.items}
        inputs: HeadInput = {"features": features, "items": packed, "legal": legal}
        return inputs if ragged is None else inputs | {"ragged": ragged}

    def _ragged_flags(self, legal: Legal, device: torch.device) -> dict[str, Tensor]:
        plan, flags = packed_plan_of(self.plan), dict[str, list[Tensor]]()
        for piece in dict.fromkeys(piece for mask in self.plan.masks for piece, _ in mask.targets):
            for one, own in zip(plan.choosers, legal.flags, strict=True):
                items = piece.items if isinstance(one, ItemRule) else one.pointer and one.pointer.items
                if one.piece is piece and items:
                    own = own if isinstance(one, ItemRule) else own[legal.count * len(one.ordinary) :, None]
                    flags.setdefault(items.name, []).append(torch.as_tensor(own, device=device))
        return {name: torch.cat(each, 1) for name, each in flags.items()}

    def _item_flags(self, legal: Tensor) -> dict[str, Tensor]:
        flags: dict[str, list[Tensor]] = {}
        masked = (self.plan.whole_of[piece] for mask in self.plan.masks for piece, _ in mask.targets)
        for piece in dict.fromkeys(masked):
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
        apply_initializer(self, initializer)
        carry_statistics(self, codec)

    def forward(self, observations: Any) -> Tensor:
        if is_packed(observations):
            raise SpaceError("With encoder=None, the observations must keep the sizes of training.")
        if getattr(observations, "shape", ())[-1:] != (self.size,):
            raise SpaceError('With encoder=None the observations must be vectors. Pass layout="flat".')
        return self.mlp(as_tensor(observations).to(self.mlp[0].weight))
