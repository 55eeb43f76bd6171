import logging
import os
import signal

import pytest

os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  On a busy machine, Ray's workers would starve.


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """Some tests send it. A shell's background job ignores it, and Tune leaves its own handler behind."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """Once pytest listens to this logger, torch describes each tensor that it traces, which takes long."""
    logging.getLogger("torch.__trace").handlers.clear()
    return (yield)
