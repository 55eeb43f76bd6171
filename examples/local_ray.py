"""Runs a module whose Ray contacts no other machine: `python -m examples.local_ray MODULE [ARG ...]`."""

import atexit
import os
import runpy
import shutil
import site
import sys
import tempfile
from pathlib import Path

_MARK = "RL_BRIDGES_RAY_HOME"


def keep_ray_local() -> None:
    """Call it before importing Ray. Child processes inherit its effect."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # A cluster that `ray.init` did not start posts one report even with statistics off.
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
    # On any system, this binds Ray to loopback. Otherwise it looks up its route to a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if _MARK in os.environ:
        return
    # Ray asks cloud metadata addresses where it runs unless the home folder has this file. RLlib's
    # ~/ray_results goes there too.
    home = tempfile.mkdtemp(prefix="ray-home-")
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    atexit.register(_remove, home, os.getpid())
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.update({"HOME": home, "USERPROFILE": home, _MARK: home})


def _remove(home: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits exit handlers
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    keep_ray_local()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
