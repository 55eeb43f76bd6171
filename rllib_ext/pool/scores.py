"""The scores of whole Atari games, as metrics."""

import math
from typing import Any

import numpy as np

GAME_SCORE_MEAN = "game_score_mean"
GAME_SCORE_MAX = "game_score_max"
NUM_GAMES = "num_games"


class GameScores:
    """Logs whole games, unclipped. With `episodic_life` and `reward_clip`, episode returns are neither."""

    def __init__(self, num_envs: int, runner: Any) -> None:
        self._runner, self._metrics = runner, runner.metrics
        config = runner.config
        self._window = max(
            1, math.ceil(config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1))
        )
        self._scores = np.zeros(num_envs)
        self._between_lives = np.zeros(num_envs, bool)

    @staticmethod
    def applies_to(infos: dict[str, Any]) -> bool:
        return {"lives", "reward", "terminated"} <= infos.keys()

    def reset(self, mask: np.ndarray | None) -> None:
        """A reset abandons a game, except right after a lost life, when the next life begins."""
        reset = np.ones(len(self._scores), bool) if mask is None else mask
        self._scores[reset & ~self._between_lives] = 0
        self._between_lives[reset] = False

    def add(self, terminated: np.ndarray, truncated: np.ndarray, infos: dict[str, Any]) -> None:
        self._scores += infos["reward"]
        over = truncated | (terminated & (infos["terminated"] != 0))
        self._between_lives = terminated & ~over
        quota = getattr(self._runner, "quota", None)
        for score in self._scores[over & quota.counts if quota else over].tolist():
            self._metrics.log_value(GAME_SCORE_MEAN, score, window=self._window)
            self._metrics.log_value(GAME_SCORE_MAX, score, reduce="max", window=self._window)
            self._metrics.log_value(NUM_GAMES, 1, reduce="sum")
        self._scores[over] = 0
