"""Turns an encoder's output into the logits, or the Q-values, of a whole action.

No weight depends on a list's bound, so a policy can be served with more items than it was trained with.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_bridges.bridge.acting.logits import outputs_for
from rl_bridges.bridge.acting.pieces import Choices, ItemList, Piece
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.packed_plan import packed_plan_of
from rl_bridges.nn.layers import cast, initialised, mlp
from rl_bridges.nn.policy.distributions import ILLEGAL, NO_SUCH_CHOICE, above_illegal, is_legal
from rl_bridges.nn.policy.encoder import HeadInput
from rl_bridges.nn.policy.ragged_logits import UNUSED, RaggedLogits
from rl_bridges.nn.reading.constants import constant
from rl_bridges.nn.reading.packing import are_all_there, with_rows_added
from rl_bridges.nn.weights import require_unfilled

_FIRST_SCALE = 0.1
"""It scales the last layers, so that a new policy is nearly uniform."""
_GAIN = 3.0
"""A narrow head's scores grow slowly. Larger hidden values make each step of its last layer count more."""


class ActionHead(nn.Module):
    """Gives the logits of an ActionDistribution. Those of illegal choices are ILLEGAL, without gradient."""

    def __init__(
        self,
        plan: ActionPlan,
        feature_dim: int,
        item_dim: int,
        hidden_sizes: Sequence[int] = (),
        activation: Callable[[], nn.Module] = nn.ReLU,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.plan, sizes = plan, [feature_dim, *hidden_sizes]
        self.hidden = mlp(sizes, activation, layer_norm)
        self.pieces = nn.ModuleList(_head_for(piece, sizes[-1], item_dim) for piece in plan.pieces)
        self.is_free = len(plan.pieces) == 1 and not (plan.items or plan.table.any())
        """It tells whether every choice is always legal."""

    def forward(self, inputs: HeadInput) -> Any:
        """Gives RaggedLogits if the input is ragged."""
        features = self.hidden(inputs["features"])
        if self.is_free:
            return self.pieces[0](features, {})
        lead, features = features.shape[:-1], features.reshape(-1, features.shape[-1])
        if "ragged" in inputs:
            return self._ragged(features, lead, inputs)
        logits = self._of_pieces(self.plan, self.pieces, features, inputs)
        return logits.reshape(*lead, logits.shape[1])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for number, piece in enumerate(self.plan.pieces):
            if isinstance(piece, Choices) and piece.is_end_to_end:
                require_unfilled(state_dict, f"{prefix}pieces.{number}.last.bias", piece.widths)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def by_choice(self, inputs: HeadInput, has_every_choice: bool = False) -> Tensor:
        """Gives the logits of one Discrete as a tensor. If ragged, it may end with the longest list."""
        logits = ActionHead.forward(self, inputs)
        if not isinstance(logits, RaggedLogits):
            return logits
        grid = logits.grid(0, logits.parts[0], least_width=self.plan.choices[0].widths[0] * has_every_choice)
        return grid.view(*logits.lead, grid.shape[1])

    def _ragged(self, features: Tensor, lead: tuple[int, ...], inputs: HeadInput) -> RaggedLogits:
        plan, legal = packed_plan_of(self.plan), inputs["ragged"]
        heads: dict[Piece, Any] = dict(zip(self.plan.pieces, self.pieces, strict=True))
        fixed = features.new_zeros(features.shape[0], 0)
        if others := [head for piece, head in heads.items() if not piece.item_lists]:
            fixed = self._of_pieces(plan.fixed, others, features, inputs)
        logits = RaggedLogits(plan, legal, tuple(lead), fixed, [])
        for piece in dict.fromkeys(pick.piece for pick in plan.picks):
            logits.parts += heads[piece].of_entries(features, inputs["items"])
        logits.parts += [heads[rule.piece].of_items(features, inputs["items"]) for rule in plan.rules]
        for number, (one, flags) in enumerate(zip(plan.choosers, legal.flags, strict=True)):
            if isinstance(choices := one.piece, Choices):
                own, refused = above_illegal(logits.parts[number]), ILLEGAL
                if choices.items and len(set(choices.widths)) > 1:
                    beyond = _beyond_the_widths(choices, own.device)[: own.shape[1]]
                    refused = torch.where(beyond, NO_SUCH_CHOICE, ILLEGAL)  # type: ignore[assignment]
                is_all_legal = isinstance(flags, np.ndarray) and flags.all()
                logits.parts[number] = (
                    own if is_all_legal else torch.where(logits.tensor(flags), own, refused)
                )
        return logits

    def _of_pieces(self, plan: ActionPlan, heads: Any, features: Tensor, inputs: HeadInput) -> Tensor:
        legal, spans, shares = inputs["legal"], plan.spans, []
        for piece, head in zip(plan.pieces, heads, strict=True):
            logits = head(features, inputs["items"])
            if isinstance(piece, Choices):
                refused = torch.where(logits.detach() < ILLEGAL, UNUSED, ILLEGAL).to(logits.dtype)
                if not (piece.is_joint or piece.is_uneven) and len(set(piece.widths)) > 1:
                    refused = refused.masked_fill(_beyond_the_widths(piece, logits.device), NO_SUCH_CHOICE)
                logits = torch.where(legal[:, spans[piece]], above_illegal(logits), refused)
            if piece.items:
                used = legal[:, spans[piece.items], None].expand(logits.shape[0], -1, 1).to(logits.dtype)
                logits = torch.cat([used, logits.unflatten(1, (piece.items.slots, -1))], 2).flatten(1)
            shares.append(logits)
        return shares[0] if len(shares) == 1 else torch.cat(shares, 1)


def with_one_legal(logits: Tensor) -> Tensor:
    """Prepares the logits of one choice for a plain softmax: where none is legal, one is certain."""
    best, first = logits.detach().max(-1, keepdim=True)
    return logits.masked_fill(
        (torch.arange(logits.shape[-1], device=logits.device) == first) > is_legal(best), 0
    )


def q_values(logits: Tensor) -> Tensor:
    """Gives zero for illegal choices, so that a state without a legal one is worth nothing."""
    return logits.masked_fill(~is_legal(logits), 0)


def _beyond_the_widths(piece: Choices, device: torch.device) -> Tensor:
    def make() -> np.ndarray:
        beyond = np.arange(piece.grid[-1]) >= np.array(piece.widths)[:, None]
        return np.broadcast_to(beyond, piece.grid).ravel()

    return constant(piece, "beyond", make, device)


def _head_for(piece: Piece, feature_dim: int, item_dim: int) -> nn.Module:
    if piece.items:
        return _PerItem(piece.items, feature_dim, item_dim, outputs_for(piece))
    if isinstance(piece, Choices) and piece.pointers:
        return _Pointers(piece, feature_dim, item_dim)
    return _Plain(feature_dim, outputs_for(piece))


def _last_layer(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = initialised(nn.Linear(inputs, outputs, bias))
    layer.weight.data *= _FIRST_SCALE
    return layer


def _at_least_float32(logits: Tensor) -> Tensor:
    return cast(logits, torch.promote_types(logits.dtype, torch.float32))  # ILLEGAL overflows in float16


class _Plain(nn.Module):
    def __init__(self, feature_dim: int, outputs: int) -> None:
        super().__init__()
        self.last = _last_layer(feature_dim, outputs)

    def forward(self, features: Tensor, items: Any) -> Tensor:
        return _at_least_float32(self.last(features))


class _PerItem(nn.Module):
    """Applies one network to every item's embedding and the whole observation's features."""

    def __init__(
        self, items: ItemList, feature_dim: int, item_dim: int, outputs: int, blank: float = 0.0
    ) -> None:
        super().__init__()
        self.items, self.blank = items, blank
        self.own = initialised(nn.Linear(item_dim, item_dim))
        self.context = initialised(nn.Linear(feature_dim, item_dim, bias=False))
        self.last = _last_layer(item_dim, outputs)
        for layer, factor in (self.own, _GAIN), (self.context, _GAIN), (self.last, 1 / _GAIN):
            layer.weight.data *= factor

    def of_items(self, features: Tensor, items: Any, are_even: bool = False) -> Tensor:
        embeddings, rows, _ = items[self.items.name]
        hidden = with_rows_added(self.own(embeddings), self.context(features), rows, are_even)
        return _at_least_float32(self.last(hidden.relu_()))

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


class _Pointers(nn.Module):
    """Scores each item that a component can name, and its other choices from the features alone."""

    def __init__(self, piece: Choices, feature_dim: int, item_dim: int) -> None:
        super().__init__()
        self.piece, pointers = piece, piece.pointers
        self.scorers = nn.ModuleDict(
            {
                str(i): _PerItem(pointer.items, feature_dim, item_dim, 1, UNUSED)
                for i, pointer in pointers.items()
            }
        )
        self.sizes = [
            w - len(pointers[i].choices if i in pointers else ()) for i, w in enumerate(piece.widths)
        ]
        self.ordinary = _Plain(feature_dim, sum(self.sizes)) if sum(self.sizes) else None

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
