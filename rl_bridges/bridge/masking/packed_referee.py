"""Referees envs whose observations are packed."""

import copy
from typing import Any

import numpy as np

from rl_bridges.bridge.acting.action_map import unscaling
from rl_bridges.bridge.acting.pieces import Choices
from rl_bridges.bridge.masking.packed_plan import Entries, Legal, PackedPlan
from rl_bridges.bridge.masking.referee import ALL, Referee, drawn_among, stacked_samples, subject_of
from rl_bridges.nests import map_arrays, part_at, with_part
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.packed_batches import read_packed
from rl_bridges.spaces.ragged import Ragged


class PackedReferee(Referee):
    """Keeps each env's newest row in `legal`, since the number of its choices varies."""

    def __init__(self, plan: PackedPlan, env_count: int, advice: str) -> None:
        super().__init__(plan.fixed, env_count, advice)
        self._packed, self.legal = plan, np.zeros((env_count, 1), object)

    def note(self, encoded: Any, envs: Any = ALL, ended: Any = False) -> Any:
        """Returns `plan.legal`, unless the plan is ragged."""
        self.legal[envs], self.is_running[envs] = encoded[:, :1], np.logical_not(ended)
        return None if self._packed.is_ragged else self._read(envs).table

    def check(self, actions: Any, envs: Any = ALL) -> None:
        plan, legal, is_running = self._packed, self._read(envs), self.is_running[envs]
        self.check_by(legal.table, actions, envs)
        for pick, entries, flags in zip(plan.picks, legal.entries, legal.flags, strict=False):
            piece = pick.piece
            values = np.asarray(part_at(actions, piece.route))
            if values.size != legal.count * len(piece.widths):
                expected = (legal.count, *(piece.shape or ()))
                raise SpaceError(f"{subject_of(piece.path)}: expected shape {expected}, found {values.shape}")
            chosen = (values.reshape(legal.count, -1).astype(np.int64) - piece.start)[:, pick.number]
            rows = entries.rows[flags]
            is_legal = np.bincount(rows[entries.choices[flags] == chosen[rows]], minlength=legal.count) > 0
            has_choice = np.bincount(rows, minlength=legal.count) > 0
            is_outside = (chosen < 0) | (chosen >= max(entries.width, piece.widths[pick.number]))
            wrong = (has_choice > is_legal) | is_outside
            self.refuse(wrong & is_running, values, envs, f"{subject_of(piece.path)} is illegal")
        for part in plan.any_size_actions.per_item if plan.rules else ():
            given = part.read(np.asarray(part_at(actions, part.route), object))
            for rule, flags in self._rules_at(part.route, legal):
                (items,), subject = rule.piece.item_lists, subject_of(rule.piece.path)
                real, slots = (
                    legal.items[items.name],
                    (legal.items if part.is_list else legal.slots)[items.name],
                )
                wrong = (given.lengths != slots.lengths) & is_running
                self.refuse(wrong, given.lengths, envs, f"{subject} has not one entry for each item")
                if isinstance(piece := rule.piece, Choices):
                    values = part_at(given.values, part.route_within(piece.route))
                    own = given.at(values, real.owners, slots.slots if part.is_list else real.slots)
                    chosen = own.reshape(len(own), len(piece.widths)).astype(np.int64) - piece.start
                    grid = flags.reshape(len(own), *piece.grid[-2:])
                    is_legal = np.take_along_axis(grid, chosen.clip(0)[..., None], 2)[..., 0]
                    wrong = (
                        np.bincount(real.owners[(grid.any(2) > is_legal).any(1)], minlength=legal.count) > 0
                    )
                    if (wrong := wrong & is_running).any():
                        self.refuse(wrong, real.padded(own, real.width), envs, f"{subject} is illegal")

    def made_legal(self, actions: Any, rng: np.random.Generator, envs: Any = ALL) -> Any:
        plan, legal = self._packed, self._read(envs)
        actions = self.made_legal_by(legal.table, actions, rng)
        for pick, entries, flags in zip(plan.picks, legal.entries, legal.flags, strict=False):
            values = np.array(part_at(actions, pick.piece.route))
            chosen = drawn_among(as_grid(entries, flags, legal.count), rng)
            values.reshape(legal.count, -1)[:, pick.number] = chosen + pick.piece.start[pick.number]
            actions = with_part(actions, pick.piece.route, values)
        for part in plan.any_size_actions.per_item if plan.rules else ():
            rules = self._rules_at(part.route, legal)
            name = rules[0][0].piece.item_lists[0].name
            real, slots = legal.items[name], (legal.items if part.is_list else legal.slots)[name]
            count = len(slots.owners)
            values = stacked_samples(copy.deepcopy(part.space), count + 1, rng)
            values = map_arrays(
                lambda array, count=count: array[:count], (unscaling(part.space) or copy.copy)(values)
            )
            for rule, flags in rules:
                if isinstance(piece := rule.piece, Choices):
                    own = part_at(values, part.route_within(piece.route)).reshape(count, len(piece.widths))
                    chosen = drawn_among(flags.reshape(len(flags), *piece.grid[-2:]), rng) + piece.start
                    own[ALL if real is slots else real.values] = chosen
            actions = with_part(
                actions, part.route, part.write(Ragged(values, slots.lengths), (legal.count,))
            )
        return actions

    def _read(self, envs: Any) -> Legal:
        return self._packed.legal(read_packed(self.plan.codec, self.legal[envs]))

    def _rules_at(self, route: Any, legal: Legal) -> list[Any]:
        pairs = zip(self._packed.rules, legal.flags[len(self._packed.picks) :], strict=True)
        return [(rule, flags) for rule, flags in pairs if rule.route == route]


def as_grid(entries: Entries, flags: np.ndarray, count: int) -> np.ndarray:
    grid = np.zeros((count, entries.width), bool)
    grid[entries.rows, entries.choices] = flags
    return grid
