"""Defines the distribution of a whole action. Its logits carry the masks and the used slots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rl_bridges.bridge.acting.logits import outputs_for, size_of
from rl_bridges.bridge.acting.pieces import Choices, ItemList, Piece
from rl_bridges.nests import Keys, part_at
from rl_bridges.nn.policy.distributions import (
    Draws,
    Grid,
    Measure,
    draws_for,
    draws_of,
    entropy_of,
    filled,
    kl_of,
)
from rl_bridges.serving.scores import NO_ITEM


class ActionDistribution:
    """Is a product of independent *factors*: one for each item that gets an action, and one for the rest.

    `space` is the one that the network acts in.
    """

    def __init__(self, space: Space, pieces: Sequence[Piece], logits: Tensor) -> None:
        self._space, self._pieces, self._lead = space, pieces, logits.shape[:-1]
        self._draws: list[Any] = []
        self._used: dict[ItemList, Tensor] = {}
        self._zero = logits.new_zeros(self._lead)
        shares = logits.split([size_of(piece) for piece in pieces], -1) if len(pieces) > 1 else [logits]
        for piece, share in zip(pieces, shares, strict=True):
            if piece.items:
                share = share.unflatten(-1, (piece.items.slots, -1))
                self._used[piece.items], share = share[..., 0] > 0.5, share[..., 1:]
            self._draws.append(_Dependent(piece, share) if None in piece.given else draws_for(piece, share))
        for draws in self._draws:
            if isinstance(draws, _Dependent):
                draws.earlier = self._draws[list(pieces).index(draws.whole)]

    def draw(self, greedy: bool = False) -> Any:
        return assembled(self._space, (), self.draw_pieces(greedy))

    def draw_pieces(self, greedy: bool) -> dict[Keys, Any]:
        """Gives each piece's value by its route."""
        values: dict[Keys, Any] = {}
        drawn = {draws: draws.draw(greedy) for draws in self._draws if not isinstance(draws, _Dependent)}
        for piece, draws in zip(self._pieces, self._draws, strict=True):
            value = drawn[draws] if draws in drawn else draws.after(drawn[draws.earlier]).draw(greedy)
            if isinstance(piece, Choices) and piece.members:
                for member, own in piece.by_member(value):
                    own = own.to(torch.int8 if member.dtype is np.int8 else torch.int64)
                    values[member.route] = own.reshape(self._lead + (member.shape or ()))
                continue
            if piece.items:
                used = self._used[piece.items]
                if isinstance(draws, Grid):
                    value = torch.where(used[..., None], value, draws.start).to(value.dtype)
                else:
                    value = filled(piece.node, value, used)
                if piece.list_route is not None:
                    values[*piece.list_route, "mask"] = used.to(torch.int8)
            values[piece.route] = value if piece.shape is None else value.reshape(self._lead + piece.shape)
        return values

    def probabilities(self) -> dict[str, Tensor]:
        """Gives those of each array of choices by its path, with a row for each slot if it has items."""
        found = {}
        for piece, draws in zip(self._pieces, self._draws, strict=True):
            for path, own in ({} if None in piece.given else draws.probabilities(piece.path)).items():
                blank = 0.0 if piece.list_route is None else NO_ITEM
                found[path] = (
                    torch.where(self._used[piece.items][..., None], own, blank) if piece.items else own
                )
        return found

    def logp(self, action: Any) -> Tensor:
        return sum(self._logps(action), self._zero) if not self._used else self.factor_logps(action).sum(-1)

    def entropy(self) -> Tensor:
        return self._expect(entropy_of, self)

    def kl(self, other: "ActionDistribution") -> Tensor:
        return self._expect(kl_of, other)

    def factor_logps(self, action: Any) -> Tensor:
        """Gives `(..., factors)`, with zeros for unused slots."""
        return self._by_factor(self._logps(action))

    def factor_entropies(self) -> Tensor:
        return self._by_factor([draws.expect(entropy_of, draws) for draws in self._draws])

    def factors_in_use(self) -> Tensor:
        return (
            self._by_factor([self._zero + 1 if not p.items else self._used[p.items] for p in self._pieces])
            > 0
        )

    def _logps(self, action: Any) -> list[Tensor]:
        logps, count = [], self._zero.numel()
        for piece, draws in zip(self._pieces, self._draws, strict=True):
            if isinstance(draws, _Dependent):
                draws = draws.after(draws.whole.value_in(action, count, torch))
            value = (
                piece.value_in(action, count, torch)
                if isinstance(piece, Choices)
                else part_at(action, piece.route)
            )
            if piece.items and not isinstance(piece, Choices):
                if piece.shape is not None:
                    value = value.reshape(*self._lead, piece.items.slots, *piece.node.shape)
                value = filled(piece.node, value, self._used[piece.items])
            logps.append(draws.logp(value))
        return logps

    def _expect(self, measure: Measure, other: "ActionDistribution") -> Tensor:
        each = [own.expect(measure, others) for own, others in zip(self._draws, other._draws, strict=True)]
        return self._by_factor(each).sum(-1) if self._used else sum(each, self._zero)

    def _by_factor(self, by_piece: list[Tensor]) -> Tensor:
        sums: dict[ItemList | None, Any] = {}
        for piece, values in zip(self._pieces, by_piece, strict=True):
            values = values * self._used[piece.items] if piece.items else values[..., None]
            sums[piece.items] = sums.get(piece.items, 0) + values
        return torch.cat(list(sums.values()), -1)


class _Dependent:
    """Is a piece with logits for each combination of the earlier choices, which are components of `whole`."""

    earlier: Any
    """It is the Grid of `whole`."""

    def __init__(self, piece: Piece, logits: Tensor) -> None:
        self._node, self._given = piece.node, piece.given[None]
        self.whole, self._logits = self._given[0].piece, logits.unflatten(-1, (-1, outputs_for(piece)))

    def after(self, chosen: Tensor) -> Draws:
        """Gives its distribution once `whole` has this value."""
        *lead, _, outputs = self._logits.shape
        chosen = chosen.reshape(*lead, len(self.whole.widths)).long()
        rows = chosen.new_zeros(lead)
        for one in self._given:  # zero-padded steps may lie below `start`
            own = (chosen[..., one.number] - int(self.whole.start[one.number])).clamp(0, one.width - 1)
            rows = rows * one.width + own
        return draws_of(
            self._node, self._logits.gather(-2, rows[..., None, None].expand(*lead, 1, outputs))[..., 0, :]
        )

    def expect(self, measure: Measure, other: "_Dependent") -> Tensor:
        """Weights each combination by its chance."""
        widths, numbers = self.whole.widths, [one.number for one in self._given]
        chances = self.earlier.dist.probs[..., 0, :].unflatten(-1, widths)
        if others := [number - len(widths) for number in range(len(widths)) if number not in numbers]:
            chances = chances.sum(others)
        each = draws_of(self._node, self._logits).expect(measure, draws_of(self._node, other._logits))
        return (chances.flatten(-len(numbers)) * each).sum(-1)


def assembled(space: Any, route: Keys, values: dict[Keys, Any]) -> Any:
    if route in values:
        return values[route]
    if isinstance(space, spaces.Tuple):
        return tuple(assembled(part, (*route, number), values) for number, part in enumerate(space))
    return {key: assembled(part, (*route, key), values) for key, part in space.items()}
