"""Holds back Ctrl-C while a step is between the envs and the buffer."""

import signal
import threading
import time
from types import FrameType
from typing import Any

from rl_bridges.training.interrupts import ECHO_SECONDS

_CLOSED, _AJAR, _OPEN = range(3)


class InterruptGate:
    """Inside `with`, a SIGINT waits until the gate opens. While it is ajar, a second one ends a hang.

    The gate closes as it lets one through, so that nothing disturbs the cleaning up.
    """

    def __init__(self) -> None:
        self._state = _CLOSED
        self._held: tuple[int, FrameType | None] | None = None
        self._held_since = 0.0
        self._handler: Any = None

    def __enter__(self) -> "InterruptGate":
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        if self._handler is not None:
            replaced = signal.signal(signal.SIGINT, self._handler)
            if replaced != self._on_signal:
                # A policy, hook or env installed its own handler meanwhile.
                signal.signal(signal.SIGINT, replaced)
        if kind is not KeyboardInterrupt:
            self.open()

    def open(self) -> None:
        self._state = _OPEN
        if self._held is not None:
            self._let_through(*self._held)

    def leave_ajar(self) -> None:
        self._state = _AJAR

    def close(self) -> None:
        self._state = _CLOSED

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._state == _OPEN:
            self._let_through(number, frame)
        elif self._held is None:
            self._held_since, self._held = time.monotonic(), (number, frame)
        elif self._state == _AJAR and time.monotonic() - self._held_since > ECHO_SECONDS:
            self._let_through(number, frame)

    def _let_through(self, number: int, frame: FrameType | None) -> None:
        state, self._state, self._held = self._state, _CLOSED, None
        self._handler(number, frame)
        self._state = state
