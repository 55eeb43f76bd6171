"""An exported policy beside `load_policy`: one action, a batch, and a new process's first action."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import rllib_ext
from benchmarks import rllib_training as rllib
from benchmarks.choosing_tasks import TASKS
from benchmarks.harness import Table, rates
from benchmarks.rllib_pool import local_ray
from benchmarks.tianshou_contestants import HIDDEN
from rl_bridges import ExportedPolicy
from rl_bridges.pool import make_vec
from rl_bridges.pool.vector import rows_of

BATCH = 64
FIRST_ACTION = """
import pickle, sys
from {} as load
load(sys.argv[1])(pickle.load(open(sys.argv[2], "rb")))
"""
LOADERS = {
    "load_policy": "rllib_ext import load_policy",
    "ExportedPolicy": "rl_bridges import ExportedPolicy",
}


def one_by_one(policy: Any, observations: list[Any]) -> int:
    return len(list(map(policy, observations)))


def at_once(policy: Any, observations: list[Any]) -> int:
    policy.batch(observations)
    return 1


def first_action(name: str, folder: Path, observation: Path) -> int:
    subprocess.run(
        [sys.executable, "-c", FIRST_ACTION.format(LOADERS[name]), folder, observation], check=True
    )
    return 1


def latency(quick: bool) -> Table:
    header = ["Task", "Served by", "One action (µs)", f"Batch of {BATCH} (µs)", "Start-up (s)"]
    table = Table("Serving an RLlib policy", header)
    for task, keywords in {"CartPole-v1": {}, "TSP-v1": TASKS["TSP"].keywords}.items():
        columns = make_vec(task, BATCH, seed=0).reset()[0]
        observations = [rows_of(columns, env) for env in range(BATCH)]
        with tempfile.TemporaryDirectory() as name:
            folders = {loader: Path(name, loader) for loader in LOADERS}
            with local_ray():
                config = rllib.ours(rllib.ppo((256, 128, 1), HIDDEN), task, 8)
                training = rllib.Training(rllib_ext.use_spaces(config, **keywords))
                training()
                training.algorithm.save_to_path(str(folders["load_policy"]))
                training.close()
            rllib_ext.export_policy(*folders.values())
            (first := Path(name, "observation.pkl")).write_bytes(pickle.dumps(observations[0]))
            loaders = zip(folders.items(), (rllib_ext.load_policy, ExportedPolicy), strict=True)
            policies = {loader: load(folder) for (loader, folder), load in loaders}
            one, batch = (
                rates(
                    {k: partial(work, one, observations) for k, one in policies.items()}, 1 if quick else 19
                )
                for work in (one_by_one, at_once)
            )
            start = rates(
                {k: partial(first_action, k, folders[k], first) for k in LOADERS}, 1 if quick else 5
            )
        for k in LOADERS:
            table.rows.append(
                [task, f"`{k}`", f"{1e6 / one[k]:.0f}", f"{1e6 / batch[k]:.0f}", f"{1 / start[k]:.2f}"]
            )
    return table


CASES: dict[str, Callable[[bool], Table]] = {"latency": latency}
