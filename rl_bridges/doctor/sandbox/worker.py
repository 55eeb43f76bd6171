"""Serves jobs in the child. It imports Gymnasium once and, where it can, forks afresh for each job."""

import faulthandler
import os
import pickle
import select
import signal
import sys
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle

from rl_bridges.doctor.sandbox.descendants import adopt_orphans, end_descendants
from rl_bridges.spaces.errors import shortened

CAN_FORK = sys.platform == "linux"
START_UP_SECONDS = 30.0
"""Imports get at least this long, however short the user's limit."""
_LONGEST_ERROR = 600
_DOCTOR = Path(__file__).parents[1]


class Channel:
    """Writes to files that the parent reads, unbuffered so that they survive a crash."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self._timeout = timeout
        self._messages = (folder / "messages").open("ab", buffering=0)
        self._status = (folder / "status").open("r+b", buffering=0)
        self._calls = 0

    def send(self, kind: str, payload: Any) -> None:
        self._messages.write(pickle.dumps((kind, payload)))

    def begin(self, activity: str, starts_up: bool = False) -> None:
        """Says what is about to run, and restarts the time limit."""
        self._calls += 1
        limit = max(self._timeout, START_UP_SECONDS) if starts_up else self._timeout
        self._status.seek(0)
        self._status.write(f"{self._calls}|{limit}|{activity}".encode().ljust(200))


def serve(job_module: str) -> None:
    """Runs the job in each folder named on standard input."""
    import_module(job_module)  # once here, so that no fork has to
    adopt_orphans()
    if CAN_FORK:  # the request for a stack goes to the whole group, and this process must outlive it
        signal.signal(signal.SIGUSR1, lambda *_: None)
    for line in sys.stdin:
        folder = Path(line.rstrip("\n"))
        if not CAN_FORK:
            _run(folder)
        with warnings.catch_warnings():  # NumPy's BLAS threads are prepared for a fork
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            _run(folder)
        (folder / "exiting").write_text(str(_wait_for(pid)))
        (folder / "exiting").rename(folder / "exit")
    end_descendants(os.getpid())


def _wait_for(pid: int) -> int:
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        # The parent sends nothing during a job, so input means that it was killed. A hung env must go too.
        if select.select([sys.stdin], [], [], 0.01)[0]:
            end_descendants(os.getpid())
            os.killpg(os.getpid(), signal.SIGKILL)
    return os.waitstatus_to_exitcode(ended[1])


def _run(folder: Path) -> None:
    try:
        log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        stacks = (folder / "stacks").open("a")
        faulthandler.enable(stacks, all_threads=False)
        if hasattr(signal, "SIGUSR1"):
            faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
        _run_job(folder)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)  # an env's exit handlers and threads must not hold the process up


def _run_job(folder: Path) -> None:
    timeout, job, pickled_factory, arguments = pickle.loads((folder / "job").read_bytes())
    channel = Channel(folder, timeout)
    try:
        channel.begin("loading the factory", starts_up=True)
        factory = cloudpickle.loads(pickled_factory)
        if load := getattr(factory, "load_in_worker", None):
            factory = load()
        channel.send("loaded", True)
        job(channel, factory, *arguments)
    except BaseException as error:
        channel.send("error", (_text_of(error), _place_of(error, sys.modules[job.__module__].__file__)))
    else:
        channel.send("finished", True)


def _text_of(error: BaseException) -> str:
    """An env's own error may quote whole spaces and arrays."""
    text = f"{type(error).__name__}: {error}"
    return text if len(text) <= _LONGEST_ERROR else shortened(text, _LONGEST_ERROR)


def _place_of(error: BaseException, job_file: str | None) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        frame
        for frame in frames
        if frame.filename != job_file and not Path(frame.filename).is_relative_to(_DOCTOR)
    ]
    return f"{theirs[-1].filename}, line {theirs[-1].lineno}, in {theirs[-1].name}" if theirs else ""
