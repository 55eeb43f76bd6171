"""Plays legal moves at random for the seats of one group, and checks the moves of other players."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.masking.sources import in_info, usual_source_in
from rl_bridges.bridge.random_actions import (
    MaskedActions,
    RandomActions,
    keys_of_usual_mask,
    without_stand_ins,
)
from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import part_at
from rl_bridges.spaces.errors import SpaceError, brief, brief_space
from rl_bridges.spaces.tree import is_ragged


class RandomPlayer:
    """Follows a mask under a usual name, until `follow` tells it what the learner's policy follows."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._space, self._has_lists = copy.deepcopy(action_space), is_ragged(observation_space)
        self._keys = keys_of_usual_mask(observation_space)
        self._spec: Spec | None = None
        self._legal: RandomActions | None = None

    def follow(self, spec: Spec) -> None:
        self._spec, self._legal = spec, RandomActions(spec) if spec.plan else None

    def draw(self, observations: Any, infos: Any, rng: np.random.Generator) -> list[Any]:
        if inputs := self._inputs(observations, infos):
            return self._legal.draw(*inputs, rng)  # type: ignore[union-attr]
        self._space.seed(int(rng.integers(2**31)))
        return [self._space.sample() for _ in observations]

    def check(self, actions: Any, observations: Any, infos: Any, name: str) -> None:
        """Refuses a choice that is illegal, since an env may take it for a loss and hide the fault."""
        if len(actions) != len(observations):
            raise SpaceError(f"The player {name} gave {len(actions)} actions for {len(observations)} games.")
        if not isinstance(self._space, spaces.Discrete):
            return
        first, count = int(self._space.start), int(self._space.n)
        for action in actions:
            if np.shape(action) or action not in range(first, first + count):
                expected = brief_space(self._space)
                raise SpaceError(
                    f"The player {name}: expected an action in {expected}, found {brief(action)}"
                )
        if inputs := self._inputs(observations, infos):
            referee = self._legal.referee_for(*inputs, f"The player {name} chose it.")  # type: ignore[union-attr]
            referee.check(np.array(actions, np.int64) - first)

    def _inputs(self, observations: Any, infos: Any) -> tuple[Any, Any] | None:
        """Gives what tells the legal actions, or None if all are legal."""
        if self._spec:
            return (observations, infos) if self._legal else None
        if self._keys:
            masks = [part_at(obs, self._keys) for obs in observations]
        elif not (source := usual_source_in(infos if isinstance(infos, Mapping) else infos[0])):
            return None
        else:
            masks = (
                in_info(infos, source) if isinstance(infos, Mapping) else [in_info(i, source) for i in infos]
            )
        if self._has_lists and isinstance(self._space, spaces.Discrete):  # it may end with the last item
            masks = [np.pad(mask, (0, max(int(self._space.n) - len(mask), 0))) for mask in masks]
        try:
            self._legal = self._legal or MaskedActions(self._space, masks[0])
        except SpaceError as error:
            raise SpaceError(f"A random player cannot follow this env: {without_stand_ins(error)}") from None
        return MaskedActions.inputs(masks)
