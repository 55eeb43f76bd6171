"""Lets imitation collect rollouts from an SB3 expert."""

import copy
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, is_vecenv_wrapped

from rl_bridges.wrappers.alignment import Axes, compile_alignment


class VecAlignObservation(VecEnvWrapper):
    """Does for a VecEnv what `rl_bridges.wrappers.AlignObservation` does, `terminal_observation` included.

    It gives the observations of `venv` the layout of `target_space`. `axes` settles an ambiguous order.
    """

    def __init__(self, venv: VecEnv, target_space: gym.Space, *, axes: Axes = None) -> None:
        if is_vecenv_wrapped(venv, VecEpisodeRecorder):
            raise ValueError(
                "VecEpisodeRecorder would record the observations before they are aligned. "
                "Put it outermost: VecEpisodeRecorder(VecAlignObservation(venv, target_space))"
            )
        self._align = compile_alignment(venv.observation_space, target_space, axes)
        super().__init__(venv, observation_space=target_space)

    def reset(self) -> Any:
        return self._align(self.venv.reset(), (self.num_envs,))

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        infos = [
            {**info, "terminal_observation": self._align(info["terminal_observation"], ())}
            if "terminal_observation" in info
            else info
            for info in infos
        ]
        return self._align(observations, (self.num_envs,)), rewards, dones, infos


class VecEpisodeRecorder(VecEnvWrapper):
    """Puts each episode of `venv` in `info["rollout"]`, as `{"obs": T + 1 observations, "rews": T rewards}`.

    imitation's `rollout.rollout` reads that entry. Its own RolloutInfoWrapper sits on the single env, below
    any frame stack or transpose, and so records observations that the expert never saw. This wrapper goes
    outermost, and replaces what that one recorded.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._observations: list[list[Any]] = []
        self._rewards: list[list[Any]] = []

    def reset(self) -> Any:
        observations = self.venv.reset()
        self._observations = [[_copy_of_row(observations, row)] for row in range(self.num_envs)]
        self._rewards = [[] for _ in range(self.num_envs)]
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        if not self._observations:
            raise RuntimeError("Call reset() on the VecEpisodeRecorder first: it records whole episodes")
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        infos = list(infos)
        for row, done in enumerate(dones):
            self._rewards[row].append(rewards[row])
            if done:
                infos[row] = {**infos[row], "rollout": self._finish_episode(row, infos[row])}
            self._observations[row].append(_copy_of_row(observations, row))
        return observations, rewards, dones, infos

    def _finish_episode(self, row: int, info: dict[str, Any]) -> dict[str, Any]:
        if "terminal_observation" not in info:
            raise ValueError(
                f"env {row} ended an episode without info['terminal_observation'], "
                "so its last observation cannot be recorded"
            )
        observations = _stack([*self._observations[row], info["terminal_observation"]])
        rewards = np.array(self._rewards[row])
        self._observations[row], self._rewards[row] = [], []
        if isinstance(observations, dict) and find_spec("imitation"):
            from imitation.data.types import DictObs

            observations = DictObs(observations)
        # imitation refuses whole-number rewards.
        return {"obs": observations, "rews": rewards if rewards.dtype.kind == "f" else rewards.astype(float)}


def _copy_of_row(batch: Any, row: int) -> Any:
    if isinstance(batch, dict):
        return {key: _copy_of_row(part, row) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_copy_of_row(part, row) for part in batch)
    return copy.copy(batch[row])


def _stack(observations: list[Any]) -> Any:
    first = observations[0]
    if isinstance(first, dict):
        return {key: _stack([observation[key] for observation in observations]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack(list(parts)) for parts in zip(*observations, strict=True))
    # A VecEnv casts its batches to the space's dtype, but hands on terminal observations as they came.
    return np.array(observations, dtype=first.dtype)
