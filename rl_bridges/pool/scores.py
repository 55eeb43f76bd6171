"""Follows Atari games across lives. With `episodic_life` and `reward_clip`, a return is no score."""

from typing import Any

import numpy as np


class GameScores:
    def __init__(self, env_count: int) -> None:
        self._scores, self._lengths = np.zeros(env_count), np.zeros(env_count, int)
        self._between_lives = np.zeros(env_count, bool)

    @staticmethod
    def applies_to(infos: dict[str, Any]) -> bool:
        return {"lives", "reward", "terminated"} <= infos.keys()

    def reset(self, envs: Any) -> None:
        """Abandons these envs' games, except right after a lost life, when the next life begins."""
        goes_on = self._between_lives[envs]
        self._scores[envs] *= goes_on
        self._lengths[envs] *= goes_on
        self._between_lives[envs] = False

    def add(
        self, envs: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, infos: dict[str, Any]
    ) -> list[tuple[int, float, int]]:
        """Counts a step of these envs, and returns the env, score and length of each game that it ends."""
        self._scores[envs] += infos["reward"]
        self._lengths[envs] += 1
        is_over = truncated | (terminated & (infos["terminated"] != 0))
        self._between_lives[envs] = terminated & ~is_over
        over = envs[is_over]
        games = list(
            zip(over.tolist(), self._scores[over].tolist(), self._lengths[over].tolist(), strict=True)
        )
        self._scores[over] = self._lengths[over] = 0
        return games
