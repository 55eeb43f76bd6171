"""Turns an encoder's output into the logits, or the Q-values, of a whole action.

No weight depends on a list's bound, so a policy can be served with more items than it was trained with.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.bridge.acting.logits import outputs_for
from rl_bridges.bridge.acting.pieces import Choices, Piece
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.packed_plan import packed_plan_of
from rl_bridges.nn.layers import mlp
from rl_bridges.nn.policy.dependent_scorers import Combinations, GivenScorer
from rl_bridges.nn.policy.distributions import ILLEGAL, NO_SUCH_CHOICE, above_illegal, is_legal
from rl_bridges.nn.policy.encoder import HeadInput
from rl_bridges.nn.policy.ragged_logits import UNUSED, RaggedLogits
from rl_bridges.nn.policy.scorers import PerItemScorer, Plain, Pointers
from rl_bridges.nn.reading.constants import constant
from rl_bridges.nn.weights import require_unfilled
from rl_bridges.spaces.errors import SpaceError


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
        require_the_same_dependence(self, state_dict, prefix)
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


def require_the_same_dependence(module: nn.Module, state: Mapping[str, Any], prefix: str = "") -> None:
    """Refuses weights that lack what a dependent choice needs, before an optimiser's state is loaded."""
    for path, head in module.named_modules(prefix=prefix.removesuffix(".")):
        for number, piece in enumerate(head.plan.pieces if isinstance(head, ActionHead) else ()):
            own = f"{path}.pieces.{number}.".removeprefix(".")
            if piece.given and any(name.startswith((f"{own}last.", f"{own}scorers.")) for name in state):
                raise SpaceError(
                    "In these weights no choice depends on another. If they are for a joint mask, add :table "
                    'to its place, as in action_mask="obs.action_mask:table". Otherwise leave out `given`.'
                )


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
    if piece.given:
        return (Combinations if isinstance(piece, Choices) else GivenScorer)(piece, feature_dim, item_dim)
    if piece.items:
        return PerItemScorer(piece.items, feature_dim, item_dim, outputs_for(piece))
    if isinstance(piece, Choices) and piece.pointers:
        return Pointers(piece, feature_dim, item_dim)
    return Plain(feature_dim, outputs_for(piece))
