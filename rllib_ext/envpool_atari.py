"""What Atari, and other tasks with a lone array of pixels, need in RLlib."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

GAME_SCORE_MEAN = "game_score_mean"
GAME_SCORE_MAX = "game_score_max"
NUM_GAMES = "num_games"


class ModuleInput:
    """RLlib's default encoders take floats only, and images with their channels last."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._converts = self._is_image = self._channels_first = False
        if not isinstance(space, spaces.Box) or np.issubdtype(space.dtype, np.floating):
            return
        self._converts = True
        self._is_image = len(space.shape) == 3 and space.dtype == np.uint8 and bool(np.all(space.high == 255))
        self._channels_first = self._is_image and space.shape[0] < min(space.shape[1:])
        low, high = self(np.stack([space.low, space.high]))
        self.space = spaces.Box(low, high, dtype=np.float32)

    def __call__(self, batch: Any) -> Any:
        if not self._converts:
            return batch
        if self._channels_first:
            # Several times quicker than copying a transposed view, whose inner loop is a few bytes long.
            batch = np.stack(list(batch.swapaxes(0, 1)), axis=-1)
        return np.divide(batch, 255, dtype=np.float32) if self._is_image else batch.astype(np.float32)


class GameScores:
    """Logs whole games, unclipped. With `episodic_life` and `reward_clip`, episode returns are neither."""

    def __init__(self, num_envs: int, runner: Any) -> None:
        self._metrics = runner.metrics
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
        for score in self._scores[over].tolist():
            self._metrics.log_value(GAME_SCORE_MEAN, score, window=self._window)
            self._metrics.log_value(GAME_SCORE_MAX, score, reduce="max", window=self._window)
            self._metrics.log_value(NUM_GAMES, 1, reduce="sum")
        self._scores[over] = 0
