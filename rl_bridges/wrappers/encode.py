"""Wrappers that give an env fixed-shape observations or actions."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.codec import Codec


class _EncodeObservation(gym.ObservationWrapper, RecordConstructorArgs):
    def __init__(self, env: gym.Env, max_len: MaxLen, overflow: str) -> None:
        RecordConstructorArgs.__init__(self, max_len=max_len, overflow=overflow)
        gym.ObservationWrapper.__init__(self, env)
        self.codec = Codec(env.observation_space, max_len, overflow)


class PadObservation(_EncodeObservation):
    """Observations in `codec.padded_space`: nested, exact, and with a mask for every list."""

    def __init__(self, env: gym.Env, max_len: MaxLen = None, overflow: str = "error") -> None:
        super().__init__(env, max_len, overflow)
        self.observation_space = self.codec.padded_space

    def observation(self, observation: Any) -> Any:
        return self.codec.pad(observation)


class FlattenObservation(_EncodeObservation):
    """Observations in `codec.flat_space`: one float32 vector."""

    def __init__(self, env: gym.Env, max_len: MaxLen = None, overflow: str = "error") -> None:
        super().__init__(env, max_len, overflow)
        self.observation_space = self.codec.flat_space

    def observation(self, observation: Any) -> np.ndarray:
        return self.codec.flatten(observation)


class PadAction(gym.ActionWrapper, RecordConstructorArgs):
    """Takes padded actions, and hands the env real lists: the items whose mask is set."""

    def __init__(self, env: gym.Env, max_len: MaxLen = None) -> None:
        RecordConstructorArgs.__init__(self, max_len=max_len)
        gym.ActionWrapper.__init__(self, env)
        self.codec = Codec(env.action_space, max_len)
        self._decode = ActionDecoder(self.codec)
        self.action_space = self._decode.space

    def action(self, action: Any) -> Any:
        return self._decode(action)
