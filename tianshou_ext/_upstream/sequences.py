"""Lets the updates of PPO and A2C run on whole sequences, by the way in which their batch splits."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from tianshou.algorithm import PPO
from tianshou.data import Batch, ReplayBuffer, to_numpy

from tianshou_ext._upstream.batches import batch_fields, unchecked_batch
from tianshou_ext._upstream.learner import with_advantages

SEEN, MEMORY, STARTS = "seen", "rl_bridges_memory", "starts"
"""In an update, an observation has these parts, since Tianshou gives a critic nothing else."""


class _Sequences(Batch):
    def split(self, size: int, shuffle: bool = True, merge_last: bool = False) -> Iterator[Any]:
        """Gives parts of about this size, each of whole sequences."""
        sequences = np.split(np.arange(len(self)), np.flatnonzero(self.obs[STARTS])[1:])
        order = np.random.permutation(len(sequences)) if shuffle else range(len(sequences))
        sequences = [sequences[number] for number in order]
        rows, ends = np.concatenate(sequences), np.cumsum(list(map(len, sequences)))
        count = 1 if size == -1 else max(len(rows) // size, 1)
        cuts = np.unique(ends[np.searchsorted(ends, np.arange(1, count) * len(rows) / count)])
        # A single row has no deviation to normalise its advantage by.
        yield from (self[part] for part in np.split(rows, cuts[cuts < len(rows) - 1]))


def learn_from_sequences(algorithm: Any, steps: int) -> None:
    algorithm._preprocess_batch = functools.partial(in_sequences, algorithm, steps)


def in_sequences(algorithm: Any, steps: int, batch: Any, buffer: ReplayBuffer, indices: np.ndarray) -> Any:
    """Cuts each episode's rows into sequences of up to so many steps."""
    if "memory" not in batch.get("policy", {}):
        raise ValueError(
            "A recurrent policy learns only from steps that it has played itself, and not at random."
        )
    before, numbers = buffer.prev(indices), np.arange(len(indices))
    is_first = (before == indices) | (before != np.roll(indices, 1))
    starts = (numbers - np.maximum.accumulate(numbers * is_first)) % steps == 0
    memories = {"obs": batch.policy.memory, "obs_next": to_numpy(batch.policy.hidden_state.hidden)}
    observed = {
        name: unchecked_batch({SEEN: batch[name], MEMORY: memory, STARTS: starts})
        for name, memory in memories.items()
    }
    batch = unchecked_batch(batch_fields(batch) | observed | {"info": Batch(), "policy": Batch()}, _Sequences)
    prepare = type(algorithm)._preprocess_batch if isinstance(algorithm, PPO) else with_advantages
    return prepare(algorithm, batch, buffer, indices)
