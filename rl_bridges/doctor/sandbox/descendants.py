"""Ends every process that an env has started, whichever group or session it has moved to. Linux only."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_MOST_SECONDS = 5.0


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent ends, so that it can be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_descendants(ancestor: int) -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    # Again and again, since one may fork meanwhile.
    while (found := _living_descendants(ancestor)) and time.monotonic() < deadline:
        for pid in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _living_descendants(ancestor: int) -> list[int]:
    children, zombies = defaultdict(list), set()
    for folder in Path("/proc").glob("[0-9]*") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            children[int(parent)].append(pid := int(folder.name))
            if state == b"Z":
                zombies.add(pid)
    found = list(children[ancestor])
    for pid in found:
        found += children[pid]
    return [pid for pid in found if pid not in zombies]
