"""Checks that rendering can work, because a failed render ends the whole process."""

import functools
import logging
import os
import sys
import tempfile
from importlib.util import find_spec

from rl_bridges.pool.trial import failure_of

log = logging.getLogger(__name__)

_PROBE = """
import envpool
pool = envpool.make_gymnasium("InvertedPendulum-v4", render_mode="rgb_array", render_width=8, render_height=8)
pool.reset()
pool.render()
print("survived", flush=True)
"""


def require_opengl(task: str) -> None:
    failure = _opengl_failure()
    if failure is not None:
        raise RuntimeError(
            f"{task} renders with OpenGL, which does not work here ({failure}). "
            "Install EGL and a driver (Debian: apt install libegl1 libgl1-mesa-dri), and start Python with "
            "LD_PRELOAD=libEGL.so.1, because MuJoCo does not find the copy in EnvPool's Linux wheel."
        )


@functools.cache
def can_open_window() -> bool:
    """A missing window is only logged, since Tianshou's experiments ask for one after training by default."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        log.warning('render_mode="human" shows nothing, because there is no display.')
        return False
    if find_spec("cv2") is None:
        log.warning('render_mode="human" shows nothing without OpenCV: pip install opencv-python')
        return False
    return True


@functools.cache
def _opengl_failure() -> str | None:
    # MuJoCo leaves a log file in the working directory when it fails.
    with tempfile.TemporaryDirectory() as folder:
        return failure_of(_PROBE, folder=folder)
