"""Shows a vector env of the user's as a single env."""

from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rl_bridges.bridge.masking.sources import USUAL_METHODS, results_of_methods, row_of_infos
from rl_bridges.players.random_player import RandomPlayer


def is_vector(env: object) -> bool:
    return isinstance(env, gym.vector.VectorEnv) or (hasattr(env, "env_method") and hasattr(env, "step_wait"))


class OneLane(gym.Env):
    """Plays each episode in one sub-env of a Gymnasium vector env or an SB3 VecEnv, drawn at random.

    Those cannot step or reset a sub-env alone, so the others play legal moves at random meanwhile.
    """

    def __init__(self, envs: Any) -> None:
        self._envs, self._is_sb3 = envs, not isinstance(envs, gym.vector.VectorEnv)
        prefix = "" if self._is_sb3 else "single_"
        self.observation_space = getattr(envs, f"{prefix}observation_space")
        self.action_space = getattr(envs, f"{prefix}action_space")
        self._stacked = batch_space(self.observation_space, envs.num_envs)
        self._others = RandomPlayer(self.observation_space, self.action_space)
        mode = None if self._is_sb3 else envs.metadata.get("autoreset_mode")
        self._needs_resets = getattr(mode, "value", mode) == "Disabled"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        envs, self._lane = self._envs, int(self.np_random.integers(self._envs.num_envs))
        own = None if seed is None else int(self.np_random.integers(2**30))
        if not self._is_sb3:
            return self._seen(*envs.reset(seed=own))
        if own is not None:
            envs.seed(own)
        return self._seen(envs.reset(), envs.unwrapped.reset_infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        envs, lane, space = self._envs, self._lane, self.action_space
        actions = self._others.draw(*self._latest, self.np_random)
        actions[lane] = action
        results = envs.step(concatenate(space, actions, create_empty_array(space, len(actions))))
        if self._is_sb3:
            stacked, rewards, ended, infos = results
            truncated = ended & [info.get("TimeLimit.truncated", False) for info in infos]
            terminated, last = ended & ~truncated, infos[lane].get("terminal_observation")
            infos = [
                first if end else own
                for own, first, end in zip(infos, envs.unwrapped.reset_infos, ended, strict=True)
            ]
        else:
            stacked, rewards, terminated, truncated, infos = results
            ended, last = terminated | truncated, infos["final_obs"][lane] if "final_obs" in infos else None
        obs, info = self._seen(stacked, infos)
        if self._needs_resets and ended.any() and not ended[lane]:
            self._seen(*envs.reset(options={"reset_mask": ended}))
        obs = last if ended[lane] and last is not None else obs
        return obs, float(rewards[lane]), bool(terminated[lane]), bool(truncated[lane]), info

    def close(self) -> None:
        self._envs.close()

    def _seen(self, stacked: Any, infos: Any) -> tuple[Any, dict[str, Any]]:
        observations = list(iterate(self._stacked, stacked))
        infos = [dict(row_of_infos(infos, row)) for row in range(len(observations))]
        for info, env in zip(infos, getattr(self._envs.unwrapped, "envs", ()), strict=False):
            info |= results_of_methods(env, USUAL_METHODS)
        self._latest = observations, infos
        return observations[self._lane], {
            k: v for k, v in infos[self._lane].items() if not k.startswith("final_")
        }
