"""Starts a Ray for one run, which contacts no other machine."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from rllib_ext._upstream import bind_ray_to_loopback

_CLUSTER_FILE = "ray_bootstrap_config.yaml"
"""Even with statistics off, Ray asks cloud metadata addresses unless its home folder has this file."""


@contextmanager
def private_ray(runners: int, gpus: int) -> Iterator[None]:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    bind_ray_to_loopback()
    options: dict[str, Any] = {"num_cpus": runners + 1, "num_gpus": gpus, "include_dashboard": False}
    real = dict.fromkeys(("HOME", "USERPROFILE"), str(Path.home()))
    with ExitStack() as stack:
        if not (Path.home() / _CLUSTER_FILE).exists():
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-home-"))
            Path(home, _CLUSTER_FILE).write_text("{}\n")
            os.environ.setdefault(
                "RAY_AUTH_TOKEN", secrets.token_hex(32)
            )  # or it would lie in one of two homes
            os.environ.update(dict.fromkeys(real, home), PYTHONUSERBASE=site.getuserbase())
            # The envs get the real one back, where a simulator may keep its files.
            options |= {"runtime_env": {"env_vars": real}} if runners else {}
        try:
            stack.enter_context(ray.init("local", logging_level="ERROR", **options))
        finally:
            os.environ.update(real)
        yield
