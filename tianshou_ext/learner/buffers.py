"""Tianshou's vector buffers with a cheap `hasnull()`, which trainers call after every collect."""

from typing import Any

import numpy as np
from tianshou import data as stock

from tianshou_ext import _upstream
from tianshou_ext.learner.null_watch import NullWatch


class WatchedBuffer(stock.ReplayBufferManager):
    # A slot keeps the watch out of __dict__, which is what gets saved, so the files are Tianshou's own.
    __slots__ = ("_watch",)
    _watch: NullWatch

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        buffer = super().__new__(cls)
        object.__setattr__(buffer, "_watch", NullWatch())
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(dict(state))
        if _upstream.buffers_are_known():
            _upstream.link_sub_buffers(self)

    def __getattr__(self, key: str) -> Any:
        column = super().__getattr__(key)
        # `buffer.rew[3] = x` writes without telling us.
        self._watch.note_handed_out(key)
        return column

    def __getitem__(self, index: Any) -> Any:
        with self._watch.only_reading():
            return super().__getitem__(index)

    def add(
        self, batch: Any, buffer_ids: Any = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        try:
            result = super().add(batch, buffer_ids)
        except BaseException:
            self._watch.distrust()
            raise
        self._watch.note_rows(result[0].copy(), self.maxsize)
        return result

    def reset(self, keep_statistics: bool = False) -> None:
        self._watch.distrust()
        super().reset(keep_statistics)

    def set_batch(self, batch: Any) -> None:
        self._watch.distrust()
        super().set_batch(batch)

    def set_array_at_key(
        self, seq: np.ndarray, key: str, index: Any = None, default_value: Any = None
    ) -> None:
        self._watch.note_column(key)
        super().set_array_at_key(seq, key, index, default_value)

    def hasnull(self) -> bool:
        """Whether a stored value is NaN or None. It reads only what may have changed since the last call."""
        if not _upstream.buffers_are_known():
            return super().hasnull()
        columns, lengths = _upstream.stored_columns(self), _upstream.stored_lengths(self)
        return self._watch.has_null(columns, self.subbuffer_edges[:-1], lengths)

    def unfinished_index(self) -> np.ndarray:
        """As Tianshou's, which every update calls, without its loop over the sub-buffers."""
        if not _upstream.buffers_are_known():
            return super().unfinished_index()
        last = self.last_index[_upstream.stored_lengths(self) > 0]
        return last[~self.done[last]]


class VectorReplayBuffer(WatchedBuffer, stock.VectorReplayBuffer):
    """Tianshou's buffer of this name, whose `hasnull()` costs only what was written since the last call."""


class PrioritizedVectorReplayBuffer(WatchedBuffer, stock.PrioritizedVectorReplayBuffer):
    """Tianshou's buffer of this name, whose `hasnull()` costs only what was written since the last call."""

    def hasnull(self) -> bool:
        # A NaN priority reaches the root of the sum tree.
        return super().hasnull() or bool(np.isnan(self.weight.reduce()))
