"""Wraps one env, so that RLlib never sees a ragged value."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import create_empty_array

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent
from rl_bridges.bridge.masking.sources import method_of
from rl_bridges.bridge.observing.previous import Previous
from rl_bridges.bridge.packed_box import PackedBox
from rllib_ext.env.masks import EnvRequest, FirstReset, env_request, probe_of
from rllib_ext.settings import Settings

_FIRST_MASKS = "_first_masks"


class Unencoded(gym.Space):
    """Holds observations that `bridge` has yet to encode. Gymnasium batches them as a plain tuple."""

    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self.bridge = bridge

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unencoded) and self.bridge.spec.space() == other.bridge.spec.space()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unencoded":
        return self

    def __repr__(self) -> str:
        return repr(self.bridge.spec.codec)


class EncodedEnv(gym.Wrapper):
    """Maps the actions, joins the masks to the observations, and encodes those unless the runner will."""

    def __init__(self, env: gym.Env, settings: Settings, shared: dict[str, Any]) -> None:
        """The first sub-env leaves its masks in `shared`, so that the others need no early reset."""
        super().__init__(env)
        self._reset = FirstReset(env)
        probe = probe_of(env, self._reset)
        if _FIRST_MASKS in shared:
            probe = (
                outside.as_probe() if (outside := shared[_FIRST_MASKS]) else probe._replace(first_info=dict)
            )
        spec = settings.specs({None: Agent(env.observation_space, env.action_space, probe)})[None]
        shared[_FIRST_MASKS] = self._outside = spec.outside
        self._bridge = Bridge(spec)
        self._encodes = not (env_request.get() or EnvRequest()).encodes_all_at_once
        self.observation_space = spec.space() if self._encodes else Unencoded(self._bridge)
        self.action_space = spec.actions.space
        if self._encodes and spec.packed:
            create_empty_array.register(PackedBox, _blank_rows)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self._reset(seed, options)
        return self._observed(observation, info, False, None)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(
            action := self._bridge.actions(action)
        )
        observation, info = self._observed(observation, info, terminated or truncated, (action, reward))
        return observation, reward, terminated, truncated, info

    def _observed(self, observation: Any, info: Any, has_ended: bool, previous: Previous) -> tuple[Any, Any]:
        if self._bridge.spec.previous:
            (observation,) = self._bridge.with_previous([observation], [previous])
        if outside := self._outside:
            observation = outside.with_masks(observation, info, self._call, has_ended)
            info = outside.with_fixed_shapes(info)  # a vector env cannot stack masks of several lengths
        return self._bridge.encode_one(observation) if self._encodes else observation, info

    def _call(self, name: str) -> Any:
        return method_of(self.env, name)()  # type: ignore[misc]


def _blank_rows(space: PackedBox, n: int = 1, fn: Any = np.zeros) -> np.ndarray:
    """Lets Gymnasium's synchronous vector env stack packed observations."""
    return np.zeros((n, *space.low.shape), object)
