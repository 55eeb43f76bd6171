"""Tries things in a child process, since EnvPool's C++ checks few inputs and crashes on the others."""

import functools
import pickle
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from rl_bridges.spaces.errors import shortened

_SECONDS = 120
_PLAY_SECONDS = 60

# Several envs and resets, since a level generator may fail on some draws only.
_PLAY = f"""
import pickle, sys
sys.path[:], task, options = pickle.load(sys.stdin.buffer)
import faulthandler, time
import envpool, numpy as np
faulthandler.dump_traceback_later({_PLAY_SECONDS}, exit=True)
try:
    pool = envpool.make_gymnasium(task, num_envs=2, seed=0, **options)
    pool.action_space.seed(0)
    end = time.monotonic() + 0.2
    for step in range(400):
        if step % 8 == 0:
            pool.reset()
        pool.step(np.array([pool.action_space.sample() for _ in range(2)]))
        if time.monotonic() > end:
            break
    del pool
except Exception:
    pass  # the caller meets the same exception, and survives it
print("survived", flush=True)
"""


def require_survivable(task: str, options: Mapping[str, Any]) -> None:
    """Raises a ValueError if these options end or hang a process. Each set is tried once."""
    if options and (
        failure := _failure_in_play(pickle.dumps((sys.path, task, dict(sorted(options.items())))))
    ):
        raise ValueError(
            f"{task} cannot run with {shortened(str(dict(options)))}: a trial process died ({failure}). "
            f'envpool.make_spec("{task}").config shows the defaults.'
        )


def failure_of(script: str, stdin: bytes = b"", folder: str | None = None) -> str | None:
    """Runs a Python script and returns why it failed, or None if it prints "survived"."""
    try:
        run = subprocess.run(
            [sys.executable, "-W", "ignore", "-c", script],
            cwd=folder,
            input=stdin,
            capture_output=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer after {_SECONDS} s"
    if b"survived" in run.stdout:
        return None
    if b"Timeout (" in run.stderr:
        return f"stuck for {_PLAY_SECONDS} s"
    lines = (run.stderr.strip() or run.stdout.strip()).decode(errors="replace").splitlines()
    lines = [line.strip() for line in lines if not line.lstrip().startswith(("@", "***"))]  # no stack traces
    return lines[-1] if lines else f"exit status {run.returncode}"


@functools.cache
def _failure_in_play(request: bytes) -> str | None:
    # In this working directory, as an option may be a relative path.
    return failure_of(_PLAY, request)
