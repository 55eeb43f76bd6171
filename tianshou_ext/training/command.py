"""Offers Tianshou's trainer to the command line."""

from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tianshou.utils import LazyLogger

from rl_bridges.nn.devices import prepared_device
from rl_bridges.serving.policy import ServedPolicy
from rl_bridges.training.plan import Plan
from rl_bridges.training.trainer import Iteration, Machines
from tianshou_ext._upstream.learner import torch_optimizers
from tianshou_ext.serving.checkpoints import load_checkpoint, load_policy, save_checkpoint
from tianshou_ext.serving.export import export_policy
from tianshou_ext.training.build import algorithm_for, collector_for, envs_for, params_for, warm_up


class _KeepsReturns(LazyLogger):
    """A trainer tells only its logger of every collect."""

    def __init__(self) -> None:
        super().__init__()
        self.returns: deque[float] = deque(maxlen=100)

    def log_training_data(self, log_data: dict[str, Any], step: int) -> None:
        self.returns.extend(log_data["returns"])


class TianshouTrainer:
    def __init__(
        self, plan: Plan, seed: int, machines: Machines, threads: int, checkpoint: Path | None
    ) -> None:
        if machines.runners or machines.address:
            raise ValueError("--runners and --address are for Ray. Pass --framework rllib.")
        device, envs = prepared_device(machines.device, threads), envs_for(plan, seed)
        self._plan, self._algorithm = plan, algorithm_for(plan, envs, None).to(device)
        buffer = load_checkpoint(self._algorithm, checkpoint) if checkpoint else None
        self._collector = collector_for(plan, self._algorithm, envs, buffer)
        self._logger, self._counted = _KeepsReturns(), 0
        self._is_new = checkpoint is None
        self._trainer: Any = None

    def train(self, steps: int, learning_rate: float) -> Iteration:
        if self._trainer is None:
            self._start(steps)
        for algorithm in getattr(self._algorithm, "groups", {None: self._algorithm}).values():
            for group in (group for one in torch_optimizers(algorithm) for group in one.param_groups):
                group["lr"] = learning_rate
        stats, returns = self._trainer.execute_epoch(), self._logger.returns
        before, self._counted = self._counted, self._collector.collect_step
        mean_return = float(np.mean(returns)) if returns else None
        return Iteration(self._counted - before, mean_return, stats.training_stat.get_loss_stats_dict())

    def save(self, folder: Path) -> None:
        buffer = None if self._plan.algorithm == "ppo" else self._collector.buffer
        save_checkpoint(self._algorithm, folder, buffer=buffer)

    def policy(self, checkpoint: Path, group: Any) -> ServedPolicy:
        with torch.random.fork_rng(devices=[]):
            return load_policy(checkpoint, group)

    def export(self, checkpoint: Path, group: Any, folder: Path) -> None:
        export_policy(load_policy(checkpoint, group), folder)

    def close(self) -> None:
        self._collector.close()

    def _start(self, steps: int) -> None:
        plan, algorithm, collector = self._plan, self._algorithm, self._collector
        if self._is_new:
            warm_up(plan, algorithm, collector)
        warm_steps = collector.collect_step
        own = {"epoch_num_steps": plan.settings["batch_size"], "logger": self._logger, "show_progress": False}
        self._trainer = algorithm.create_trainer(params_for(plan, algorithm, collector, steps, **own))
        self._trainer.reset()
        self._counted = collector.collect_step - warm_steps
