"""Reads and writes the private state of replay buffers, and checks that they behave as in Tianshou 2.1."""

import copy
import functools
import logging
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import tianshou
from tianshou.data import (
    Batch,
    CachedReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    ReplayBufferManager,
    VectorReplayBuffer,
)

from tianshou_ext._upstream import unsupported

log = logging.getLogger(__name__)

_CURSOR_FIELDS = ("_insertion_idx", "_size", "_ep_len", "_ep_start_idx", "_ep_return")


def stored_columns(buffer: ReplayBuffer) -> dict[str, Any]:
    return buffer._meta.__dict__


def stored_lengths(buffer: ReplayBufferManager) -> np.ndarray:
    return buffer._lengths


def random_state(buffer: ReplayBuffer) -> np.random.RandomState:
    return buffer._random_state


def as_stored(buffer: ReplayBuffer, step: dict[str, Any], last_frame: Callable[[Any], Any]) -> dict[str, Any]:
    """Gives `step` without what the buffer's options leave out."""
    if buffer._save_obs_next and not buffer._save_only_last_obs:
        return step
    step = dict(step)
    if not buffer._save_obs_next:
        del step["obs_next"]
    if buffer._save_only_last_obs:
        step.update({key: last_frame(step[key]) for key in ("obs", "obs_next") if key in step})
    return step


def link_sub_buffers(buffer: ReplayBufferManager) -> None:
    """Loading gives each sub-buffer a copy of its rows instead of a view, so it would miss later writes."""
    if stored_columns(buffer):
        buffer._set_batch_for_children()


def adds_as_stock(buffer: ReplayBuffer, harmless: tuple[type, ...]) -> bool:
    """Tells whether `buffer.add` does no more than `Cursors`, column writes and `init_weight` do."""
    if not isinstance(buffer, ReplayBufferManager) or "add" in vars(buffer):
        return False
    adders = {cls for cls in type(buffer).__mro__ if "add" in vars(cls)}
    return (
        adders <= {ReplayBuffer, ReplayBufferManager, PrioritizedReplayBuffer, *harmless}
        and set(map(type, buffer.buffers)) <= {ReplayBuffer, PrioritizedReplayBuffer}
        and buffers_are_known()
    )


class Cursors:
    """Holds every sub-buffer's write position and running episode as arrays. `save` hands them back."""

    def __init__(self, buffer: ReplayBufferManager, reward: np.ndarray) -> None:
        self._buffer = buffer
        self._states = [sub_buffer.__dict__ for sub_buffer in buffer.buffers]
        *counts, returns = zip(*map(itemgetter(*_CURSOR_FIELDS), self._states), strict=True)
        self._loaded, self._size, length, self._start = np.array(counts)
        edges = buffer.subbuffer_edges
        self._offset, self._capacity = edges[:-1], edges[1:] - edges[:-1]
        # Positions count on past the sub-buffer's end, so that a difference of two is a number of steps.
        self._position = self._loaded.copy()
        self._began = self._loaded - length
        # Tianshou adds each reward to a Python 0.0, so float32 rewards are summed in float32.
        self._return = np.array(returns, dtype=type(0.0 + reward[0]))
        # Then any range of envs that steps together writes evenly spaced rows.
        is_level = len(set(counts[0])) == len(set(self._capacity.tolist())) == 1
        self._stride = int(self._capacity[0]) if is_level else None

    def next_rows(self, envs: Any) -> np.ndarray:
        return self._offset[envs] + self._position[envs] % self._capacity[envs]

    def next_index(self, envs: slice | np.ndarray) -> slice | np.ndarray:
        """Gives `next_rows` as a slice if possible, which is twice as fast to write through."""
        stride = self._stride
        if stride is None or type(envs) is not slice:
            return self.next_rows(envs)
        return slice(
            envs.start * stride + self._position.item(envs.start) % stride, envs.stop * stride, stride
        )

    def advance(self, envs: Any, reward: np.ndarray) -> None:
        self._position[envs] += 1
        self._return[envs] += reward

    def end_episodes(self, envs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ends episodes, and gives their returns and lengths."""
        position = self._position[envs]
        ended = self._return[envs], position - self._began[envs]
        self._return[envs] = 0
        self._began[envs] = self._start[envs] = position
        return ended

    def save(self) -> None:
        written = self._position - self._loaded
        position, size = self._position % self._capacity, np.minimum(self._size + written, self._capacity)
        last = (self._position - 1) % self._capacity
        fields = (
            position,
            size,
            self._position - self._began,
            self._start % self._capacity,
            self._return,
            last,
        )
        rows = zip(self._states, written.tolist(), *(field.tolist() for field in fields), strict=True)
        for state, count, insertion, filled, length, start, episode_return, newest in rows:
            if count:
                state["_insertion_idx"], state["_size"], state["_ep_len"] = insertion, filled, length
                state["_ep_start_idx"], state["_ep_return"] = start, episode_return
                state["last_index"][0] = newest
        np.copyto(self._buffer.last_index, self._offset + last, where=written > 0)
        np.copyto(self._buffer._lengths, size, where=written > 0)


def cut_running_episodes(buffer: ReplayBuffer, env_count: int) -> None:
    """Ends the envs' unfinished episodes as truncated, so that the next transitions do not continue them."""
    if not buffers_are_known():
        if len(buffer) and len(buffer.unfinished_index()):
            raise unsupported("its buffers, so unfinished episodes cannot be cut at a reset")
        return
    if hasattr(buffer, "_restore_cache"):
        buffer._restore_cache()
    first = 1 if isinstance(buffer, CachedReplayBuffer) else 0
    sub_buffers: Any = buffer.buffers if isinstance(buffer, ReplayBufferManager) else [buffer]
    for index in range(first, first + env_count):
        sub_buffer = sub_buffers[index]
        if len(sub_buffer):
            row = buffer.subbuffer_edges[index] + (sub_buffer._insertion_idx - 1) % len(sub_buffer)
            if not buffer.done[row]:
                buffer.truncated[row] = buffer.done[row] = True
                if isinstance(buffer, CachedReplayBuffer):
                    _move_to_main_buffer(buffer, index)
        sub_buffer._ep_return, sub_buffer._ep_len = 0.0, 0
        sub_buffer._ep_start_idx = sub_buffer._insertion_idx


def _move_to_main_buffer(buffer: CachedReplayBuffer, index: int) -> None:
    moved = buffer.main_buffer.update(buffer.buffers[index])
    buffer.buffers[index].reset()
    buffer._lengths[[0, index]] = len(buffer.main_buffer), 0
    buffer.last_index[[0, index]] = moved[-1] if len(moved) else -1, buffer.subbuffer_edges[index]


@functools.cache
def buffers_are_known() -> bool:
    """Fills one small buffer by `add` and another by `Cursors`, and sees that they end up equal."""
    try:
        known = _cursors_match_add()
    except Exception:
        known = False
    if not known:
        log.warning(
            "Tianshou %s has changed its buffers: using their own, slower methods.", tianshou.__version__
        )
    return known


def _cursors_match_add() -> bool:
    stock, ours = VectorReplayBuffer(6, 2), VectorReplayBuffer(6, 2)
    for time in range(8):
        envs = np.array([1] if time == 2 else [0, 1])
        value, done = (envs + time).astype(np.float32) / 3, (envs + time) % 5 == 3
        step = {"obs": value, "act": envs, "rew": value, "obs_next": -value}
        step.update(terminated=done, truncated=np.zeros_like(done), done=done)
        batch: Any = Batch(step)
        _, returns, lengths, _ = stock.add(copy.copy(batch), envs)
        if time == 0:
            ours.add(batch, envs)
            continue
        cursors = Cursors(ours, value)
        for key, column in as_stored(ours, step, lambda frames: frames).items():
            stored_columns(ours)[key][cursors.next_rows(envs)] = column
        cursors.advance(envs, value)
        if not np.array_equal(cursors.end_episodes(envs[done]), (returns[done], lengths[done])):
            return False
        cursors.save()
    return _same_state(stock, ours)


def _same_state(first: Any, second: Any) -> bool:
    if isinstance(first, ReplayBuffer | Batch):
        first, second = vars(first), vars(second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same_state(first[key], second[key]) for key in first)
    if isinstance(first, np.ndarray) and first.dtype == object:
        return all(map(_same_state, first, second))
    return isinstance(first, np.random.RandomState | np.random.Generator) or np.array_equal(first, second)
