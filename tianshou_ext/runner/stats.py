"""Gathers a collect's statistics in lists, and turns them into arrays once."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tianshou.data import CollectStats, SequenceSummaryStats, to_numpy
from tianshou.data.collector import get_stddev_from_dist
from torch.distributions import Categorical, Distribution

# How many probabilities may wait before they are reduced to standard deviations.
_PENDING_PROBABILITIES = 1 << 15
_PENDING_EPISODE_ARRAYS = 1024


@dataclass(kw_only=True)
class GameCollectStats(CollectStats):
    """With `episodic_life` and `reward_clip`, `returns` is clipped and per life. These are per game."""

    game_returns: np.ndarray = field(default_factory=lambda: np.array([], dtype=float))
    """These are the unclipped scores of the games that ended during this collect."""
    game_returns_stat: SequenceSummaryStats | None = None
    game_lens: np.ndarray = field(default_factory=lambda: np.array([], dtype=int))
    game_lens_stat: SequenceSummaryStats | None = None


class Tally:
    """Holds what `CollectStats.update_at_step_batch` and `update_at_episode_done` would record."""

    def __init__(self) -> None:
        self._episodes: list[tuple[np.ndarray, np.ndarray]] = []
        self._deviations: list[np.ndarray] = []
        self._probabilities: list[torch.Tensor] = []
        self._pending = 0

    def note_episodes(self, returns: np.ndarray, lengths: np.ndarray) -> None:
        self._episodes.append((returns, lengths))
        if len(self._episodes) > _PENDING_EPISODE_ARRAYS:
            self._episodes = [self._joined_episodes()]

    def note_distribution(self, dist: Distribution) -> None:
        if type(dist) is Categorical and (probabilities := dist.probs).ndim == 2:
            if self._probabilities and self._probabilities[0].shape[1] != probabilities.shape[1]:
                self._reduce_probabilities()
            # Its deviation takes ten tensor operations, which cost the same for one step as for many.
            self._probabilities.append(
                probabilities.detach() if probabilities.requires_grad else probabilities
            )
            self._pending += probabilities.numel()
            if self._pending > _PENDING_PROBABILITIES:
                self._reduce_probabilities()
        else:
            self._reduce_probabilities()
            self._deviations.append(np.array(to_numpy(get_stddev_from_dist(dist)), ndmin=2))

    def fill(self, stats: CollectStats, step_count: int) -> None:
        stats.n_collected_steps = step_count
        self._reduce_probabilities()
        if self._deviations:
            stats.pred_dist_std_array = np.concatenate(self._deviations)
            self._deviations.clear()
        if self._episodes:
            stats.returns, stats.lens = self._joined_episodes()
            stats.n_collected_episodes = len(stats.lens)

    def _joined_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        returns, lengths = zip(*self._episodes, strict=True)
        return np.concatenate(returns, dtype=float), np.concatenate(lengths, dtype=int)

    def _reduce_probabilities(self) -> None:
        """Does `get_stddev_from_dist` for many Categoricals: the same arithmetic in half the operations."""
        if not self._probabilities:
            return
        pending = self._probabilities
        probabilities = torch.cat(pending) if len(pending) > 1 else pending[0]
        actions = _action_numbers(probabilities.shape[1], probabilities.device)
        centred = actions - (probabilities * actions).sum(1, keepdim=True)
        self._deviations.append(
            (probabilities * centred.square_()).sum(1, keepdim=True).sqrt_().numpy(force=True)
        )
        self._probabilities, self._pending = [], 0


@functools.lru_cache(maxsize=16)
def _action_numbers(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(count, device=device).float()


def summarize(stats: CollectStats) -> None:
    """Does `refresh_all_sequence_stats` without NumPy's wrappers, which cost more than a few short sums."""
    deviations = stats.pred_dist_std_array
    if type(stats) not in (CollectStats, GameCollectStats) or stats.returns.ndim != 1:
        stats.refresh_all_sequence_stats()
        return
    if len(stats.lens):
        stats.returns_stat, stats.lens_stat = _summary(stats.returns), _summary(stats.lens.astype(float))
    if deviations is not None and deviations.ndim == 2 and deviations.dtype == np.float32:
        stats.pred_dist_std_array_stat = dict(enumerate(map(_summary, deviations.T)))
    else:
        stats.refresh_std_array_stats()


def _summary(values: np.ndarray) -> SequenceSummaryStats:
    """Does the operations of np.mean and np.std, in their order and precision."""
    as_dtype, count = values.dtype.type, len(values)
    mean = as_dtype(float(np.add.reduce(values)) / count)
    centred = values - mean
    variance = as_dtype(float(np.add.reduce(np.square(centred, out=centred))) / count)
    return SequenceSummaryStats(
        mean=float(mean),
        std=float(np.sqrt(variance)),
        max=float(np.maximum.reduce(values)),
        min=float(np.minimum.reduce(values)),
    )


def note_games(stats: Any, games: list[tuple[int, float, int]]) -> None:
    stats.game_returns = np.array([score for _, score, _ in games], dtype=float)
    stats.game_lens = np.array([length for *_, length in games], dtype=int)
    stats.game_returns_stat = SequenceSummaryStats.from_sequence(stats.game_returns) if games else None
    stats.game_lens_stat = SequenceSummaryStats.from_sequence(stats.game_lens) if games else None
