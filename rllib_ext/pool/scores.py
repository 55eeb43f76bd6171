"""Logs the scores of whole Atari games as metrics."""

import math
from typing import Any

GAME_SCORE_MEAN = "game_score_mean"
GAME_SCORE_MAX = "game_score_max"
NUM_GAMES = "num_games"


def log_games(games: list[tuple[int, float, int]], runner: Any) -> None:
    config, quota = runner.config, getattr(runner, "quota", None)
    for score in (score for env, score, _ in games if not quota or quota.counts[env]):
        window = max(1, math.ceil(config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)))
        runner.metrics.log_value(GAME_SCORE_MEAN, score, window=window)
        runner.metrics.log_value(GAME_SCORE_MAX, score, reduce="max", window=window)
        runner.metrics.log_value(NUM_GAMES, 1, reduce="sum")
