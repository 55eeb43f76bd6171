import inspect
import logging
import os
import signal
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  On a busy machine, Ray's workers would starve.


def pytest_collection_finish():
    """RLlib's connectors call `inspect.stack`, which searches all modules for each frame that has none.

    The workers of xdist run below several such frames, and would spend half of some tests' time there.
    """
    for one in inspect.stack():
        for name in one.filename, inspect.getabsfile(one.frame, one.filename):
            inspect.modulesbyfile.setdefault(name, "__main__")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that `slow.txt` lists."""
    kept = set()
    for line in Path(__file__).with_name("slow.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            pattern = f"tests/{line.removeprefix('+ ')}*"
            found = [item for item in items if item not in kept and fnmatchcase(item.nodeid, pattern)]
            if line.startswith("+ "):
                kept.update(found[:1])
            else:
                for item in found:
                    item.add_marker("slow")


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """Some tests send it. A shell's background job ignores it, and Tune leaves its own handler behind."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """Once pytest listens to this logger, torch describes each tensor that it traces, which takes long."""
    logging.getLogger("torch.__trace").handlers.clear()
    return (yield)
