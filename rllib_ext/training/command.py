"""Offers RLlib's algorithms to the command line."""

import logging
import math
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
from ray.rllib.utils import metrics as names

from rl_bridges.nn.devices import prepared_device
from rl_bridges.serving.policy import ServedPolicy
from rl_bridges.training.plan import Plan
from rl_bridges.training.trainer import Iteration, Machines
from rllib_ext.serving.export import export_policy
from rllib_ext.serving.policy import load_policy
from rllib_ext.training.build import config_for
from rllib_ext.training.private_ray import private_ray


class RLlibTrainer:
    def __init__(
        self, plan: Plan, seed: int, machines: Machines, threads: int, checkpoint: Path | None
    ) -> None:
        gpus = int(prepared_device(machines.device, threads).type == "cuda")
        if machines.address and not machines.runners:
            raise ValueError("--address needs --runners, or nothing would run on the cluster.")
        for name in (
            "ray.rllib",
            "ray._common.deprecation",
            "ray.tune",
        ):  # they speak of code that the user never sees
            logging.getLogger(name).setLevel(logging.ERROR)
        config = config_for(plan, seed, machines.runners).learners(num_gpus_per_learner=gpus)
        with ExitStack() as stack:
            if machines.address:
                stack.enter_context(ray.init(machines.address, logging_level="ERROR"))
                _require_cpus(machines.runners)
            else:
                stack.enter_context(private_ray(machines.runners, gpus))
            self._algorithm = config.debugging(log_level="ERROR", log_sys_usage=False).build_algo()
            stack.callback(_stop, self._algorithm)
            if checkpoint:
                self._algorithm.restore_from_path(str(checkpoint))
            self._stack = stack.pop_all()

    def train(self, steps: int, learning_rate: float) -> Iteration:
        self._algorithm.learner_group.foreach_learner(partial(_set_rate, learning_rate))
        result = self._algorithm.train()
        sampled, losses = result[names.ENV_RUNNER_RESULTS], dict[str, float]()
        for module, own in result.get(names.LEARNER_RESULTS, {}).items():
            losses |= {f"{module}/{k}": float(v) for k, v in own.items() if "loss" in k or k == "entropy"}
        mean = float(sampled.get(names.EPISODE_RETURN_MEAN, math.nan))
        return Iteration(
            int(sampled[names.NUM_ENV_STEPS_SAMPLED_LIFETIME]) - steps,
            None if math.isnan(mean) else mean,
            {name: value for name, value in losses.items() if math.isfinite(value)},
        )

    def save(self, folder: Path) -> None:
        self._algorithm.save_to_path(str(folder))

    def policy(self, checkpoint: Path, group: Any) -> ServedPolicy:
        with torch.random.fork_rng(devices=[]):
            return load_policy(checkpoint, group)

    def export(self, checkpoint: Path, group: Any, folder: Path) -> None:
        export_policy(checkpoint, folder, group)

    def close(self) -> None:
        self._stack.close()


def _set_rate(rate: float, learner: Any) -> None:
    for module_id in learner.module.keys():  # noqa: SIM118
        for name, optimizer in learner.get_optimizers_for_module(module_id):
            for group in optimizer.param_groups if name != "alpha" else ():
                group["lr"] = rate


def _require_cpus(runners: int) -> None:
    """Ray would wait for them for ever."""
    if (cpus := ray.cluster_resources().get("CPU", 0)) < runners:
        raise ValueError(f"--runners {runners}: the cluster has only {cpus:g} CPUs.")


def _stop(algorithm: Any) -> None:
    algorithm.stop()
    with suppress(OSError):  # RLlib makes a folder in ~/ray_results, and writes nothing into it
        Path(algorithm.logdir).rmdir()
