"""Owns one synchronous raw pool. Every call into EnvPool's C++ is here."""

import ctypes
import os
from typing import Any

import numpy as np

from rl_bridges.pool.layout import State


class Order:
    """Stands for work sent to a shard. `state` is None until the shard has answered."""

    __slots__ = ("state",)

    def __init__(self) -> None:
        self.state: State | None = None


class Shard:
    """Holds at most one order in flight, because a second one would overwrite the rows of the first."""

    def __init__(self, raw: Any, envs: np.ndarray) -> None:
        self._raw = raw
        self._order: Order | None = None
        self._process = os.getpid()
        self.envs = envs.astype(np.int32)
        """It holds the pool's id for each of the raw pool's envs."""
        if not all(hasattr(raw, name) for name in ("_send", "_recv", "_reset")):
            raise RuntimeError(
                'This EnvPool is not supported. Install one that is: pip install "envpool==1.2.5"'
            )

    def drain(self) -> None:
        """Drops what an earlier owner left in flight. With nothing in flight it returns at once."""
        self._raw._recv()

    def send(self, slots: np.ndarray, actions: np.ndarray | None, each: int = 1) -> Order:
        """Steps the raw pool's envs `slots` with `each` actions apiece, or without any restarts them."""
        if self._order is not None:
            self.finish()
        # Noted first: after a Ctrl-C, waiting for nothing is harmless, and a forgotten order is not.
        order = self._order = Order()
        if actions is None:
            self._raw._reset(slots)
        else:
            self._raw._send([slots, slots if each == 1 else slots.repeat(each), actions])
        return order

    def wait(self, order: Order) -> State:
        if order is self._order:
            self.finish()
        if order.state is None or not len(order.state[0]):
            raise RuntimeError("An interrupt lost the result of this step. Reset these envs.")
        return order.state

    def finish(self) -> None:
        if self._order is not None:
            self._order.state = self._raw._recv()
            self._order = None

    def render(self, slots: np.ndarray, **options: Any) -> np.ndarray | None:
        self.finish()
        return self._raw.render(slots, **options)

    def close(self) -> None:
        """A raw pool keeps its threads until its last reference goes."""
        if self._raw is None:
            return
        if self._process == os.getpid():
            self.finish()
            self._raw.close()
        else:
            # Its destructor would wait for threads that a forked child does not have, so it must never run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._raw))
        self._raw = None

    def __del__(self) -> None:
        if self._order is not None:
            self.close()
