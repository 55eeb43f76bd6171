"""Holds back Ctrl-C while a step is between the envs and the buffer."""

import signal
import threading
from types import FrameType
from typing import Any


class InterruptGate:
    """Inside `with`, a SIGINT waits until the gate opens. A second one goes through, to end a hang."""

    def __init__(self) -> None:
        self._is_open = False
        self._held: tuple[int, FrameType | None] | None = None
        self._handler: Any = None

    def __enter__(self) -> "InterruptGate":
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            replaced = signal.signal(signal.SIGINT, self._handler)
            if replaced != self._on_signal:
                # A policy, hook or env installed its own handler meanwhile.
                signal.signal(signal.SIGINT, replaced)
        self.open()

    def open(self) -> None:
        self._is_open = True
        if self._held is not None:
            held, self._held = self._held, None
            self._handler(*held)

    def close(self) -> None:
        self._is_open = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_open or self._held is not None:
            self._held = None
            self._handler(number, frame)
        else:
            self._held = number, frame
