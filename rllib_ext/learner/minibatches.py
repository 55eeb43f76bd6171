"""Takes RLlib's minibatches by row numbers, and not by slicing and joining whole batches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rl_bridges.nests import map_arrays
from rl_bridges.spaces.ragged import is_packed


def has_plain_rows(batch: MultiAgentBatch) -> bool:
    if len(batch.policy_batches) != 1:
        return False
    (columns,) = batch.policy_batches.values()
    return Columns.SEQ_LENS not in columns and all(
        (isinstance(column, torch.Tensor) or is_packed(column)) and column.shape[:1] == (len(columns),)
        for column in tree.flatten(dict(columns))
    )


def minibatches(batch: MultiAgentBatch, size: int, count: int, shuffle: bool) -> Iterator[MultiAgentBatch]:
    """The first epoch is in order, and a minibatch runs on into the next epoch."""
    ((module_id, columns),) = batch.policy_batches.items()
    order, start = np.arange(len(columns)), 0
    for _ in range(count):
        parts, missing = [], size
        while start + missing >= len(order):
            parts.append(order[start:])
            start, missing = 0, missing - len(parts[-1])
            if shuffle:
                order = order[np.random.permutation(len(order))]
        parts.append(order[start : start + missing])
        start += missing
        take = partial(take_rows, rows=torch.from_numpy(np.concatenate(parts)))
        chosen = SampleBatch({name: map_arrays(take, column) for name, column in columns.items()})
        yield MultiAgentBatch({module_id: chosen}, len(batch))


def take_rows(column: Any, rows: torch.Tensor) -> Any:
    if isinstance(column, np.ndarray):
        return column.take(rows.numpy(force=True), 0)
    return column.index_select(0, rows if column.is_cpu else rows.to(column.device))
