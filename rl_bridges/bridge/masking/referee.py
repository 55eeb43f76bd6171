"""Stands between a policy and its envs, and knows which actions each env's newest observation allows."""

import copy
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space

from rl_bridges.bridge.acting.pieces import Choices
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.nests import batch_of_one, map_arrays, part_at, with_part
from rl_bridges.spaces.errors import SpaceError, brief

ALL = slice(None)


class Referee:
    """Refuses illegal actions, in batches of the network's space. `envs` picks the rows' envs."""

    row_name = "env"

    def __init__(self, plan: ActionPlan, env_count: int, advice: str) -> None:
        self.plan, self._advice = plan, advice
        self.legal = np.zeros((env_count, len(plan.table)), bool)
        self.is_running = np.zeros(env_count, bool)

    def note(self, encoded: Any, envs: Any = ALL, ended: Any = False) -> np.ndarray:
        """Returns `plan.legal`. An env ignores the action after its episode's end."""
        self.legal[envs] = legal = self.plan.legal(encoded)
        self.is_running[envs] = np.logical_not(ended)
        return legal

    def check(self, actions: Any, envs: Any = ALL) -> None:
        """Where no choice is legal, any value of the space passes."""
        self.check_by(self.legal[envs], actions, envs)

    def check_by(self, legal: np.ndarray, actions: Any, envs: Any) -> None:
        is_running = self.is_running[envs]
        for piece in self.plan.choices:
            rows = legal[:, self.plan.spans[piece]].reshape(-1, piece.grid[-1])
            chosen = _chosen(piece, values := np.asarray(piece.value_in(actions, len(legal), np)), len(legal))
            if piece.is_end_to_end:
                is_legal = np.take_along_axis(rows, chosen.reshape(len(rows), -1) + piece.firsts, 1).ravel()
            else:
                is_legal = rows[np.arange(len(rows)), chosen]
            if not (is_legal := is_legal & (chosen >= 0)).all():
                has_choice = np.logical_or.reduceat(rows, piece.firsts if piece.is_end_to_end else [0], 1)
                is_wrong = (has_choice.ravel() > is_legal) | (chosen < 0)
                wrong = is_wrong.reshape(len(legal), -1).any(1) & is_running
                self.refuse(wrong, values, envs, f"{subject_of(piece.path)} is illegal")
        for one in self.plan.pieces:
            if one.list_route is not None and one.items:
                flags = np.asarray(part_at(actions, (*one.list_route, "mask")))
                wrong = ((flags != 0) != legal[:, self.plan.spans[one.items]]).any(1) & is_running
                self.refuse(wrong, flags, envs, f"{subject_of(one.path)} has not one entry for each item")

    def made_legal(self, actions: Any, rng: np.random.Generator, envs: Any = ALL) -> Any:
        """Draws each choice of some random actions again, among the legal ones."""
        return self.made_legal_by(self.legal[envs], actions, rng)

    def made_legal_by(self, legal: np.ndarray, actions: Any, rng: np.random.Generator) -> Any:
        for piece in self.plan.choices:
            grid = legal[:, self.plan.spans[piece]].reshape(len(legal), *piece.grid)
            chosen = (
                _drawn_end_to_end(grid[:, 0], piece, rng) if piece.is_end_to_end else drawn_among(grid, rng)
            )
            if piece.is_joint:
                chosen = np.stack(np.unravel_index(chosen[:, 0], piece.widths), 1)
            for member, values in piece.by_member(chosen + piece.start):
                earlier = np.asarray(part_at(actions, member.route))
                actions = with_part(
                    actions, member.route, values.reshape(earlier.shape).astype(earlier.dtype)
                )
        for one in self.plan.pieces:
            if one.list_route is not None and one.items:
                flags = legal[:, self.plan.spans[one.items]].astype(np.int8)
                actions = with_part(actions, (*one.list_route, "mask"), flags)
        return actions

    def sampling_legally(self, space: Space, env: int | None = None, keys: Any = None) -> Space:
        """Copies the action space of one env, or of all, so that it samples only legal actions.

        Frameworks take their random actions from there. `keys` is for a space whose keys were renamed.
        """
        space.np_random  # noqa: B018 - made on first use, and the copy must share it
        space = copy.copy(space)
        vars(space)["sample"] = _LegalSampler(space, self, env, keys)
        return space

    def refuse(self, wrong: np.ndarray, values: np.ndarray, envs: Any, problem: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            place = (
                f" in {self.row_name} {np.arange(len(self.legal))[envs][row]}" if len(self.legal) > 1 else ""
            )
            raise SpaceError(f"{problem}{place}: found {brief(values[row].tolist())}. {self._advice}")


class _LegalSampler:
    """A copy of the space belongs to no env, and samples as any other."""

    def __init__(self, space: Space, referee: Referee, env: int | None, keys: Any) -> None:
        self._space, self._referee, self._env, self._keys = space, referee, env, keys

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        action = type(self._space).sample(self._space, *args, **kwargs)
        if any(one is not None for one in (*args, *kwargs.values())):
            return action
        if self._env is None:
            return self._referee.made_legal(action, self._space.np_random)
        batch = batch_of_one(self._keys.restored(action) if self._keys else action)
        batch = self._referee.made_legal(batch, self._space.np_random, [self._env])
        action = map_arrays(lambda array: array[0], batch)
        return self._keys.stored(action) if self._keys else action

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._space).sample, self._space)


def _chosen(piece: Choices, values: np.ndarray, count: int) -> np.ndarray:
    """Numbers the chosen alternative in each row of the batch's grids, with -1 where there is none."""
    if values.size != count * len(piece.widths) * (piece.items.slots if piece.items else 1):
        raise SpaceError(
            f"{subject_of(piece.path)}: expected shape {(count, *(piece.shape or ()))}, found {values.shape}"
        )
    chosen = values.reshape(-1, len(piece.widths)).astype(np.int64) - piece.start
    fits = (chosen >= 0) & (chosen < piece.widths)
    if not piece.is_joint:
        return np.where(fits, chosen, -1).ravel()
    return np.where(fits.all(1), np.ravel_multi_index(chosen.T, piece.widths, mode="clip"), -1)


def subject_of(path: str) -> str:
    return f"The action's part {path!r}" if path else "The action"


def drawn_among(legal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws evenly among the true entries of the last axis."""
    return ((1 + rng.random(legal.shape)) * legal).argmax(-1)


def _drawn_end_to_end(legal: np.ndarray, piece: Choices, rng: np.random.Generator) -> np.ndarray:
    scores = (1 + rng.random(legal.shape)) * legal
    is_best = scores == np.maximum.reduceat(scores, piece.firsts, 1).repeat(piece.widths, 1)
    places = np.where(is_best, np.arange(legal.shape[1]), legal.shape[1])
    return np.minimum.reduceat(places, piece.firsts, 1) - piece.firsts


def stacked_samples(space: Space, count: int, rng: np.random.Generator) -> Any:
    """Seeds `space` from `rng`, so it must be the caller's own."""
    space.seed(int(rng.integers(2**31)))
    return map_arrays(lambda *rows: np.stack(rows), *(space.sample() for _ in range(count)))
