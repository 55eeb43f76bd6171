"""Defines the distribution of a whole action from ragged logits, at the cost of the real items."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rl_bridges.bridge.acting.ragged_actions import ItemActions
from rl_bridges.bridge.masking.packed_plan import NARROW
from rl_bridges.bridge.masking.ragged_rules import ItemRule
from rl_bridges.nests import Keys, map_arrays, part_at
from rl_bridges.nn.policy.action_distribution import ActionDistribution, assembled
from rl_bridges.nn.policy.decision import drawn_from
from rl_bridges.nn.policy.distributions import ILLEGAL, draws_for, entropy_of, is_legal, kl_of
from rl_bridges.nn.policy.ragged_logits import RaggedLogits
from rl_bridges.serving.scores import NO_ITEM, path_of
from rl_bridges.spaces.ragged import Packed, Ragged


class _Pick:
    """Is a softmax over each observation's entries. One without a legal entry adds nothing to any sum."""

    def __init__(self, logits: RaggedLogits, number: int) -> None:
        self._logits, self._number, self.rule = logits, number, logits.plan.picks[number]
        self._rows, self._choices = map(logits.tensor, logits.legal.entries[number][:2])

    @cached_property
    def _softmax(self) -> tuple[Tensor, Tensor]:
        own, rows = self._logits.parts[self._number], self._rows
        best = own.new_full((self._logits.legal.count,), 4 * ILLEGAL).scatter_reduce(
            0, rows, own.detach(), "amax"
        )
        centred = own - best.index_select(0, rows)
        return centred - self._sum(centred.exp()).clamp(min=1).log().index_select(0, rows), is_legal(best)

    def draw(self, greedy: bool) -> Tensor:
        if greedy:
            return self._grid().argmax(1)
        if self._logits.is_traced:
            return drawn_from(self._grid().softmax(1))
        chances = self._softmax[0].detach().exp()
        if self._logits.legal.entries[self._number].width <= NARROW:
            grid = self._logits.grid(self._number, chances, 0.0)
            grid[:, 0] += grid.sum(1) == 0  # an empty list
            return torch.multinomial(grid, 1, replacement=True)[:, 0]
        # Each entry runs a race, and one with twice the chance is twice as fast.
        speeds = chances / torch.empty_like(chances).exponential_().clamp_(
            min=torch.finfo(chances.dtype).tiny
        )
        count = self._logits.legal.count
        has_won = speeds == speeds.new_zeros(count).scatter_reduce(0, self._rows, speeds, "amax")[self._rows]
        return self._choices.new_zeros(count).scatter_reduce(0, self._rows, self._choices * has_won, "amax")

    def probabilities(self) -> Tensor:
        return (grid := self._grid()).softmax(1) * is_legal(grid)

    def logp(self, chosen: Tensor) -> Tensor:
        logps, is_open = self._softmax
        return self._sum(torch.where(self._choices == chosen.index_select(0, self._rows), logps, 0)) * is_open

    def entropy(self) -> Tensor:
        logps, is_open = self._softmax
        return -self._sum(logps.exp() * logps) * is_open

    def kl(self, other: "_Pick") -> Tensor:
        logps, is_open = self._softmax
        return self._sum(logps.exp() * (logps - other._softmax[0])) * is_open

    def _grid(self) -> Tensor:
        return self._logits.grid(self._number, self._logits.parts[self._number].detach())

    def _sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._logits.legal.count).index_add(0, self._rows, values)


class RaggedDistribution:
    """Has the methods of an ActionDistribution. The actions for a list's items are packed."""

    def __init__(self, logits: RaggedLogits) -> None:
        self.logits, self._plan, self._legal = logits, logits.plan, logits.legal
        fixed = self._plan.fixed
        self._fixed = (
            ActionDistribution(fixed.actions.space, fixed.pieces, logits.fixed) if fixed.pieces else None
        )
        self._picks = [_Pick(logits, number) for number in range(len(self._plan.picks))]
        # Torch cannot trace a distribution that may have no rows, so there each gets a spare one.
        self._spare = int(logits.is_traced)
        self._for_items = [
            draws_for(rule.piece, functional.pad(own, (0, 0, 0, 1)) if self._spare else own)
            for rule, own in zip(self._plan.rules, logits.parts[len(self._picks) :], strict=True)
        ]

    def with_stored(self, rows: np.ndarray) -> "RaggedDistribution":
        return RaggedDistribution(self.logits.with_stored(rows))

    def draw(self, greedy: bool = False) -> Any:
        lead = self.logits.lead
        values = self._fixed.draw_pieces(greedy) if self._fixed else {}
        values = map_arrays(lambda one: one.reshape(*lead, *one.shape[1:]), values)
        for piece in dict.fromkeys(pick.rule.piece for pick in self._picks):
            own = [
                p.draw(greedy) + int(piece.start[p.rule.number]) for p in self._picks if p.rule.piece is piece
            ]
            values[piece.route] = torch.stack(own, 1).reshape(*lead, *(piece.shape or ()))
        for part in self._parts:
            values[part.route] = self._draw_for_items(part, greedy)
        return assembled(self._plan.plan.actions.space, (), values)

    def probabilities(self) -> dict[str, Tensor]:
        found, count = self._fixed.probabilities() if self._fixed else {}, self._legal.count
        found |= {path_of(pick.rule): pick.probabilities() for pick in self._picks}
        for rule, draws in zip(self._plan.rules, self._for_items, strict=True):
            items, blank = self._items(rule), 0.0 if rule.piece.list_route is None else NO_ITEM
            places = self.logits.tensor(items.owners * items.width + items.slots)
            for path, own in draws.probabilities(rule.piece.path).items():
                grid = own.new_full((count * items.width, own.shape[1]), blank)
                grid = grid.index_copy(0, places, own[:-1] if self._spare else own)
                found[path] = grid.view(count, items.width, own.shape[1])
        return {path: own.reshape(*self.logits.lead, *own.shape[1:]) for path, own in found.items()}

    def logp(self, action: Any) -> Tensor:
        return self._total(*self._logps(action))

    def entropy(self) -> Tensor:
        return self._total(*self._entropies())

    def kl(self, other: "RaggedDistribution") -> Tensor:
        whole = [own.kl(others) for own, others in zip(self._picks, other._picks, strict=True)]
        whole += [self._fixed.kl(other._fixed)] if self._fixed and other._fixed else []
        return self._total(
            whole, [a.expect(kl_of, b) for a, b in zip(self._for_items, other._for_items, strict=True)]
        )

    def factor_logps(self, action: Any) -> Tensor:
        """Gives `(..., factors)`, with as many slots as the longest list needs."""
        return self._by_factor(*self._logps(action))

    def factor_entropies(self) -> Tensor:
        return self._by_factor(*self._entropies())

    def factors_in_use(self) -> Tensor:
        whole = [self.logits.fixed.new_ones(self._legal.count)] * bool(self._picks or self._fixed)
        return (
            self._by_factor(whole, [own.new_ones(len(own)) for own in self.logits.parts[len(self._picks) :]])
            > 0
        )

    @property
    def _parts(self) -> list[ItemActions]:
        return self._plan.any_size_actions.per_item if self._plan.rules else []

    def _items(self, rule: ItemRule) -> Ragged:
        return self._legal.items[rule.piece.item_lists[0].name]

    def _draw_for_items(self, part: ItemActions, greedy: bool) -> Any:
        values: dict[Keys, Any] = {}
        for rule, draws in zip(self._plan.rules, self._for_items, strict=True):
            if rule.route != part.route:
                continue
            name, route = rule.piece.item_lists[0].name, part.route_within(rule.piece.route)
            real, value = self._legal.items[name], map_arrays(Tensor.detach, draws.draw(greedy))
            value = map_arrays(lambda one: one[:-1], value) if self._spare else value
            slots = real if part.is_list else self._legal.slots[name]
            if slots is not real:  # an array keeps its unused rows
                blank = value.new_zeros(slots.owners.shape[0], *value.shape[1:]) + getattr(draws, "start", 0)
                value = blank.to(value.dtype).index_copy(0, self.logits.tensor(real.values), value)
            if rule.piece.shape is None:
                values[route] = map_arrays(lambda one: one[:, None], value)
            else:
                values[route] = value.reshape(value.shape[0], *part_at(part.space, route).shape)
        items = assembled(part.space, (), values)
        if not isinstance(slots.lengths, np.ndarray):
            known = {"width": slots.width, "owners": slots.owners, "slots": slots.slots}
            return Packed(Ragged(items, slots.lengths, **known), self.logits.lead)
        return part.write(
            Ragged(map_arrays(lambda one: one.numpy(force=True), items), slots.lengths), self.logits.lead
        )

    def _logps(self, action: Any) -> tuple[list[Tensor], list[Tensor]]:
        count, axes = self._legal.count, len(self.logits.lead)
        whole = []
        for pick in self._picks:
            piece, number = pick.rule.piece, pick.rule.number
            chosen = part_at(action, piece.route).reshape(count, -1)[:, number].long()
            whole.append(pick.logp(chosen - int(piece.start[number])))
        if self._fixed:
            whole.append(
                self._fixed.logp(map_arrays(lambda one: one.reshape(count, *one.shape[axes:]), action))
            )
        given = {part.route: (part, part.read(part_at(action, part.route))) for part in self._parts}
        for_items = []
        for rule, draws in zip(self._plan.rules, self._for_items, strict=True):
            (part, stored), real = given[rule.route], self._items(rule)
            slots = np.arange(len(real.owners)) - real.starts[real.owners] if part.is_list else real.slots

            def of_items(
                array: np.ndarray, stored: Ragged = stored, at: Any = (real.owners, slots)
            ) -> Tensor:
                return self.logits.tensor(stored.at(array, *at))

            value = map_arrays(of_items, part_at(stored.values, part.route_within(rule.piece.route)))
            for_items.append(
                draws.logp(map_arrays(lambda one: one[:, 0], value) if rule.piece.shape is None else value)
            )
        return whole, for_items

    def _entropies(self) -> tuple[list[Tensor], list[Tensor]]:
        whole = [pick.entropy() for pick in self._picks] + ([self._fixed.entropy()] if self._fixed else [])
        return whole, [draws.expect(entropy_of, draws) for draws in self._for_items]

    def _total(self, whole: list[Tensor], for_items: list[Tensor]) -> Tensor:
        total = sum(whole[1:], whole[0]) if whole else self.logits.fixed.new_zeros(self._legal.count)
        for rule, values in zip(self._plan.rules, for_items, strict=True):
            total = total.index_add(0, self.logits.tensor(self._items(rule).owners), values.to(total.dtype))
        return total.view(self.logits.lead)

    def _by_factor(self, whole: list[Tensor], for_items: list[Tensor]) -> Tensor:
        count, by_list = self._legal.count, dict[Ragged, Any]()
        for rule, values in zip(self._plan.rules, for_items, strict=True):
            by_list[self._items(rule)] = by_list.get(self._items(rule), 0) + values
        grids = [sum(whole[1:], whole[0])[:, None]] if whole else []
        for items, values in by_list.items():
            places = self.logits.tensor(items.owners * items.width + items.slots)
            grids.append(values.new_zeros(count * items.width).index_copy(0, places, values).view(count, -1))
        return torch.cat(grids, 1).view(*self.logits.lead, -1)


def distribution_of(space: Any, pieces: Any, logits: Any) -> Any:
    return (
        RaggedDistribution(logits)
        if isinstance(logits, RaggedLogits)
        else ActionDistribution(space, pieces, logits)
    )
