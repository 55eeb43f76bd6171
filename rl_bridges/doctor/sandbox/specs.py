"""Reads an env as `use_spaces` would with the user's keywords, and plays the actions that those allow."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.masking.sources import Probe, method_of, needs_no_argument, row_of_infos
from rl_bridges.bridge.random_actions import RandomActions
from rl_bridges.bridge.settings import Settings
from rl_bridges.doctor.sandbox.masks import sub_envs_of
from rl_bridges.spaces.errors import SpaceError

KEYWORDS = "use_spaces"
"""This is the path of a fault that the keywords show."""


class SpecFollower:
    """Has the interface of a MaskFollower."""

    activity, not_followed, has_found_one = "following the keywords of use_spaces", "", True

    def __init__(self, env: Any, built: Any, num_envs: int | None, settings: Settings) -> None:
        self._env, self._num_envs, self._settings = env, num_envs, replace(settings, previous=False)
        prefix = "single_" if num_envs else ""
        self._spaces = getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")
        self._sub_envs = sub_envs_of(built, num_envs)
        self._random: RandomActions | None = None
        self.faults: dict[str, str] = {}

    def legal(self, action: Any, obs: Any, info: Any, done: Any, salt: object) -> Any:
        """The same arguments give the same action, in every process."""
        if not (count := self._num_envs):
            return self._draw(0, action, obs, info, salt)
        env = self._env
        rows = zip(iterate(env.action_space, action), iterate(env.observation_space, obs), strict=True)
        infos = [row_of_infos(info, number) for number in range(count)]
        actions = [
            own if has_ended else self._draw(number, own, observation, infos[number], salt)
            for number, ((own, observation), has_ended) in enumerate(
                zip(rows, np.resize(done, count), strict=True)
            )
        ]
        return concatenate(self._spaces[1], actions, create_empty_array(self._spaces[1], count))

    def _draw(self, env: int, action: Any, obs: Any, info: Any, salt: object) -> Any:
        try:
            if self._random is None:
                probe = Probe(lambda: info, lambda name: self._method(env, name), lambda: obs)
                self._random = RandomActions(spec_for(self._settings, Agent(*self._spaces, probe)))
            sources = outside.sources if (outside := self._random.bridge.outside) else ()
            results = {one.name: self._method(env, one.name)() for one in sources if one.kind == "env"}  # type: ignore[misc]
            if not self._random.plan.has_rules:
                self._random.bridge.encode_raw([obs])
                return action
            rng = np.random.default_rng(zlib.crc32(repr((salt, env, action)).encode()))
            return self._random.draw([obs], [{**info, **results}], rng)[0]
        except SpaceError as error:
            self.faults.setdefault(KEYWORDS, str(error))
            return action

    def _method(self, env: int, name: str) -> Callable[[], Any] | None:
        found = method_of(self._sub_envs[env], name) if self._sub_envs else None
        return found if needs_no_argument(found) else None
