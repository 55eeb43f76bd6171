"""Turns Ctrl-C into a request to stop, so that a run can save first."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ECHO_SECONDS = 0.05
"""A launcher that passes Ctrl-C on to its child makes two signals of one. No finger is this quick."""


class StopRequest:
    signal: int | None = None
    _since = 0.0

    def note(self, number: int, frame: Any) -> None:
        """A second Ctrl-C interrupts at once."""
        if self.signal is None:
            self.signal, self._since = number, time.monotonic()
        elif time.monotonic() - self._since > ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """A scheduler's SIGTERM counts as Ctrl-C."""
    request = StopRequest()
    earlier = {number: signal.signal(number, request.note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
