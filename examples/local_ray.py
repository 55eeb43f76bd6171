"""Keeps a Ray that this process starts on this machine. The demo, the tests and the benchmarks use it."""

import atexit
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path

_MARK = "RL_BRIDGES_RAY_HOME"


def keep_ray_local() -> None:
    """Call it before `ray.init`. Child processes inherit its effect."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # A cluster that `ray.init` did not start posts one report even with statistics off.
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
    # On any system, this binds Ray to loopback. Otherwise it looks up its route to a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if constants := sys.modules.get("ray._private.ray_constants"):
        constants.ENABLE_RAY_CLUSTER = False  # Ray read that variable when it was imported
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
