"""Brings an env's observations to the layout that a consumer expects."""

from typing import Any, SupportsFloat

import gymnasium as gym

from rl_bridges.wrappers.alignment import Axes, compile_alignment

# Where Gymnasium 0.29, Gymnasium 1.x and Stable-Baselines3 put the observation that an autoreset replaced.
FINAL_OBSERVATION_KEYS = ("final_observation", "final_obs", "terminal_observation")


class ConvertObservation(gym.ObservationWrapper):
    """Converts each observation, and also a final one that an autoreset left in `info`."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        finals = {
            key: self.observation(info[key]) for key in FINAL_OBSERVATION_KEYS if info.get(key) is not None
        }
        return observation, reward, terminated, truncated, {**info, **finals} if finals else info


class AlignObservation(ConvertObservation, gym.utils.RecordConstructorArgs):
    """Gives the observations of `env` the axis order, key order and dtypes of `target_space`.

    Nothing is resized, rescaled or dropped: a difference that would need it raises a SpaceError, and so
    does a pair of shapes that more than one axis order fits. Settle that with `axes`, in the form that
    `np.transpose` takes: one tuple, or a dict from dotted path to tuple.
    """

    def __init__(self, env: gym.Env, target_space: gym.Space, *, axes: Axes = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, target_space=target_space, axes=axes)
        ConvertObservation.__init__(self, env)
        self._align = compile_alignment(env.observation_space, target_space, axes)
        self.observation_space = target_space

    def observation(self, observation: Any) -> Any:
        return self._align(observation, ())
