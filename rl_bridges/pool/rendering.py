"""Checks before a render, because a failed one ends the whole process."""

import functools
import os
import subprocess
import sys

_PROBE = """
import envpool
pool = envpool.make_gymnasium("InvertedPendulum-v4", render_mode="rgb_array", render_width=8, render_height=8)
pool.reset()
pool.render()
print("rendered", flush=True)
"""
_PROBE_SECONDS = 120


def require_opengl(task: str) -> None:
    failure = _opengl_failure()
    if failure is not None:
        raise RuntimeError(
            f"{task} renders with OpenGL, which does not work here ({failure}). "
            "Install EGL and a driver; on Debian: apt install libegl1 libgl1-mesa-dri"
        )


def require_display() -> None:
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise RuntimeError('render_mode="human" needs a display, and there is none. Use "rgb_array".')


@functools.cache
def _opengl_failure() -> str | None:
    """Render one MuJoCo frame in a process that can be lost."""
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"no frame after {_PROBE_SECONDS} s"
    if "rendered" in probe.stdout:
        return None
    lines = (probe.stderr.strip() or probe.stdout.strip()).splitlines()
    return lines[-1].strip() if lines else f"exit status {probe.returncode}"
