"""Writes one step of many envs into a buffer, column by column where the buffer allows it."""

from typing import Any

import numpy as np
from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer, ReplayBufferManager

from tianshou_ext._columns import Columns, can_hold, from_batch, shape_error, take, to_batch, widened
from tianshou_ext._upstream.batches import batch_fields, unchecked_batch
from tianshou_ext._upstream.buffers import (
    Cursors,
    adds_as_stock,
    as_stored,
    buffers_are_known,
    link_sub_buffers,
    stored_columns,
)
from tianshou_ext.learner.buffers import WatchedBuffer

Added = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class Writer:
    """Between a `write` and `flush`, the buffer's lengths and positions lag behind its columns."""

    def __init__(self, buffer: Any, env_layout_is_fixed: bool) -> None:
        self._buffer = buffer
        self._env_layout_is_fixed = env_layout_is_fixed
        self._by_columns = adds_as_stock(buffer, harmless=(WatchedBuffer,))
        self._is_prioritized = isinstance(buffer, PrioritizedReplayBuffer)
        self._is_watched = isinstance(buffer, WatchedBuffer)
        self._cursors: Cursors | None = None

    def write(
        self, step: dict[str, Columns], ids: np.ndarray, envs: slice | np.ndarray, ended: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Stores `step`; gives the returns and lengths of the episodes that its rows `ended` finish, if any.

        `envs` is `ids` as the cheapest index.
        """
        buffer, reward = self._buffer, step["rew"]
        stored = as_stored(buffer, step, _last_frame) if self._by_columns else None
        if stored is None or not self._fits(stored):
            # The buffer's own add also allocates the columns, at the first step and when a new key turns up.
            _, returns, lengths, _ = self.add(to_batch(step), ids)
            return (returns[ended], lengths[ended]) if len(ended) else None

        cursors = self._cursors
        if cursors is None:
            cursors = self._cursors = Cursors(buffer, reward)
        index = cursors.next_index(envs)
        if self._is_watched and buffer._watch.is_listening:
            buffer._watch.note_rows(cursors.next_rows(envs), buffer.maxsize)
        _store(stored_columns(buffer), stored, index)
        if self._is_prioritized:
            buffer.init_weight(cursors.next_rows(envs))
        cursors.advance(envs, reward)
        return cursors.end_episodes(ids[ended]) if len(ended) else None

    def add(self, batch: Any, ids: np.ndarray) -> Added:
        """Calls the buffer's own `add`, after a look for values that it would broadcast or cut down."""
        self.flush()
        if buffers_are_known():
            observations = {key: from_batch(batch[key]) for key in ("obs", "obs_next")}
            stored = stored_columns(self._buffer)
            for key, value in as_stored(self._buffer, observations, _last_frame).items():
                _check_shapes(key, stored.get(key), value)
            if _widen(stored, from_batch(batch)) and isinstance(self._buffer, ReplayBufferManager):
                link_sub_buffers(self._buffer)
        return self._buffer.add(batch, buffer_ids=ids)

    def flush(self) -> None:
        if self._cursors is not None:
            self._cursors.save()
            self._cursors = None

    def _fits(self, step: dict[str, Columns]) -> bool:
        columns = stored_columns(self._buffer)
        if self._env_layout_is_fixed and self._cursors is not None:
            # The last step fitted, and only the policy can have changed its layout since.
            return _matches(columns["act"], step["act"]) and _matches(columns["policy"], step["policy"])
        return step["rew"].ndim == 1 and _matches(unchecked_batch(columns), step)


def episode_rows(buffer: ReplayBuffer, first: int, last: int, length: int) -> np.ndarray:
    """Gives the rows that remain of an episode, which may wrap around its sub-buffer or be longer than it."""
    if last < 0:
        # A cached buffer without a main buffer keeps no episode.
        return np.empty(0, int)
    edges = buffer.subbuffer_edges
    index = int(np.searchsorted(edges, last, side="right")) - 1
    start, capacity = edges[index], edges[index + 1] - edges[index]
    filled = len(buffer.buffers[index] if isinstance(buffer, ReplayBufferManager) else buffer)
    count = capacity if length >= capacity == filled else (last - first) % capacity + 1
    return start + (last - start + np.arange(1 - count, 1)) % capacity


def _last_frame(frames: Columns) -> Columns:
    return take(frames, (slice(None), -1))


def _matches(column: Any, value: Columns) -> bool:
    """Tells whether keys, types and shapes agree, and the values fit the dtypes."""
    if type(value) is not dict:
        return type(column) is type(value) and column.shape[1:] == value.shape[1:] and can_hold(column, value)
    if type(column) is not Batch or (columns := batch_fields(column)).keys() != value.keys():
        return False
    return all(map(_matches, map(columns.get, value), value.values()))


def _store(columns: dict[str, Any], values: dict[str, Columns], index: Any) -> None:
    for key, value in values.items():
        if type(value) is not dict:
            columns[key][index] = value
        elif value:
            _store(batch_fields(columns[key]), value, index)


def _check_shapes(path: str, column: Any, value: Columns) -> None:
    if type(value) is dict and type(column) is Batch:
        for key, part in value.items():
            _check_shapes(f"{path}[{key!r}]", column.get(key), part)
    elif type(column) is type(value) is np.ndarray and column.shape[1:] != value.shape[1:]:
        raise shape_error(path, column, value)


def _widen(columns: dict[str, Any], values: dict[str, Columns]) -> bool:
    """Gives each column that cannot hold its values a wider dtype, and tells whether there was one."""
    changed = False
    for key, value in values.items():
        column = columns.get(key)
        if type(value) is dict and type(column) is Batch:
            changed |= _widen(batch_fields(column), value)
        elif type(column) is type(value) is np.ndarray and not can_hold(column, value):
            columns[key], changed = widened(column, value), True
    return changed
