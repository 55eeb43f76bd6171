"""Runs a job in a child process under a time limit. A crash or a hang comes back as data."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rl_bridges.doctor.sandbox.descendants import end_descendants
from rl_bridges.doctor.sandbox.worker import CAN_FORK, START_UP_SECONDS

# Not multiprocessing, which would run the user's script again and cannot vary the hash seed.
_CHILD = """
import sys
job_module, sys.path[:] = sys.argv[1], sys.argv[2:]
del sys.argv[1:]
from rl_bridges.doctor.sandbox.worker import serve
serve(job_module)
"""
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class Failure:
    hung: bool
    activity: str
    cause: str
    place: str = ""
    """It names the innermost line of Python that was running, if known."""

    def __str__(self) -> str:
        return f"{self.activity} {self.cause}" + (f"\nat {self.place}" if self.place else "")


@dataclass(frozen=True)
class Outcome:
    messages: defaultdict[str, list[Any]]
    """It holds what the job sent, by kind, up to any failure."""
    failure: Failure | None


class Sandbox:
    """Gives each job a process that has never run the factory, and leaves no process behind."""

    def __init__(self, pickled_factory: bytes, timeout: float) -> None:
        self._pickled_factory = pickled_factory
        self._timeout = timeout
        self._servers: dict[int, subprocess.Popen[str]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for hash_seed in list(self._servers):
            self._stop(hash_seed)

    def run(self, job: Callable[..., None], *arguments: Any, hash_seed: int = 0) -> Outcome:
        """Calls `job(channel, factory, *arguments)` in a child."""
        with tempfile.TemporaryDirectory(prefix="rl-bridges-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / "job").write_bytes(pickle.dumps((self._timeout, job, self._pickled_factory, arguments)))
            (folder / "status").write_text(f"0|{max(self._timeout, START_UP_SECONDS)}|starting Python")
            for file in ("messages", "log", "stacks"):
                (folder / file).touch()
            server = self._server(hash_seed, folder, job.__module__)
            assert server.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # its exit code tells why
                print(folder, file=server.stdin, flush=True)
            exit_code = _wait(server, folder)
            messages = _read_messages(folder / "messages")
            failure = None if messages["finished"] else _failure(folder, exit_code, messages["error"])
            if failure or hash_seed or not CAN_FORK:
                self._stop(hash_seed)
        return Outcome(messages, failure)

    def _server(self, hash_seed: int, folder: Path, job_module: str) -> subprocess.Popen[str]:
        if hash_seed not in self._servers:
            with (folder / "log").open("ab") as log:
                self._servers[hash_seed] = subprocess.Popen(
                    [sys.executable, "-c", _CHILD, job_module, *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    text=True,
                    env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
                    start_new_session=True,  # one process group, with whatever the env starts
                )
        return self._servers[hash_seed]

    def _stop(self, hash_seed: int) -> None:
        server = self._servers.pop(hash_seed)
        if server.poll() is None:  # otherwise its number may be another's by now
            end_descendants(server.pid)
        _signal_group(server, "SIGKILL")
        server.kill()
        server.wait()
        assert server.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            server.stdin.close()


def _signal_group(server: subprocess.Popen[str], name: str) -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, getattr(signal, name))


def _status(folder: Path) -> tuple[str, float, str]:
    """Returns the number of calls so far, and the current one's time limit and description."""
    while not (match := re.match(r"(\d+)\|([\d.e+-]+|inf)\|(.*)", (folder / "status").read_text())):
        time.sleep(_POLL_SECONDS)  # caught in the middle of a write
    return match[1], float(match[2]), match[3].strip()


def _wait(server: subprocess.Popen[str], folder: Path) -> int | None:
    """Returns the job's exit code, or None if one call outlasted its limit."""
    last_call, since = "", 0.0
    while not (folder / "exit").exists():
        if server.poll() is not None:
            return server.returncode
        call, limit, _ = _status(folder)
        if call != last_call:
            last_call, since = call, time.monotonic()
        elif time.monotonic() - since > limit:
            _signal_group(server, "SIGUSR1")  # asks for the stack
            time.sleep(0.3)
            return None
        time.sleep(_POLL_SECONDS)
    return int((folder / "exit").read_text())


def _read_messages(path: Path) -> defaultdict[str, list[Any]]:
    messages = defaultdict(list)
    with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            kind, payload = pickle.load(file)
            messages[kind].append(payload)
    return messages


def _failure(folder: Path, exit_code: int | None, errors: list[tuple[str, str]]) -> Failure:
    _, limit, activity = _status(folder)
    if errors:
        text, place = errors[0]
        return Failure(False, activity, f"raised {text}", place)
    frame = re.search(r'File "(.*)", line (\d+) in (.*)', (folder / "stacks").read_text(errors="replace"))
    place = "{}, line {}, in {}".format(*frame.groups()) if frame else ""
    if exit_code is None:
        return Failure(True, activity, f"did not return within {limit:g} s", place)
    names = {-number.value: number.name for number in signal.Signals}
    cause = f"ended the process with {names.get(exit_code, f'exit code {exit_code}')}"
    if output := (folder / "log").read_text(errors="replace").strip():
        cause += f"; its last output was: {output.splitlines()[-1][:300]}"
    return Failure(False, activity, cause, place)
