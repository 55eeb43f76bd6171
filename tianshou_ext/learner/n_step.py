"""Computes n-step returns at a cost that does not depend on the buffer's size."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tianshou.algorithm import Algorithm
from tianshou.data import to_numpy, to_torch_as

from tianshou_ext.learner.buffers import WatchedBuffer


def compute_nstep_return(
    batch: Any, buffer: Any, indices: np.ndarray, target_q_fn: Callable, gamma: float = 0.99, n_step: int = 1
) -> Any:
    """Equals Tianshou's, which copies the whole `done` column, if `target_q_fn` reads only `obs_next`."""
    if not isinstance(buffer, WatchedBuffer) or not buffer.reads_as_stock() or len(indices) != len(batch):
        return Algorithm.compute_nstep_return(batch, buffer, indices, target_q_fn, gamma, n_step)
    with buffer.only_reading():
        last = indices
        returns = buffer.rew[indices].astype(float)
        discounts = np.full(len(indices), float(gamma))
        for _ in range(n_step - 1):
            following = buffer.next(last)
            # `next` stays where an episode ends.
            goes_on, last = following != last, following
            returns += np.where(goes_on, discounts * buffer.rew[last], 0)
            discounts[goes_on] *= gamma
    with torch.no_grad():
        targets = target_q_fn(_NextObservations(buffer), last)
    values = to_numpy(targets).reshape(len(indices), -1) * ~buffer.terminated[last, None]
    batch.returns = to_torch_as(values * discounts[:, None] + returns[:, None], targets)
    if "weight" in batch:
        batch.weight = to_torch_as(batch.weight, targets)
    return batch


class _NextObservations:
    def __init__(self, buffer: WatchedBuffer) -> None:
        self._buffer = buffer

    def __getitem__(self, indices: np.ndarray) -> Any:
        return SimpleNamespace(obs_next=self._buffer.next_observations(indices))
