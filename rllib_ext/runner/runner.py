"""Chooses between the batched loop and the stock one."""

import logging
from typing import Any

from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList

from rl_bridges.spaces.errors import SpaceError
from rllib_ext._upstream.metrics import make_quick
from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext._versions import untested_ray
from rllib_ext.players.seats import RunnerSeats
from rllib_ext.pool.env import attach_pool
from rllib_ext.runner.base import SpacesEnvRunner
from rllib_ext.runner.infos import QuickInfoToList
from rllib_ext.runner.loop import BatchedLoop
from rllib_ext.runner.obstacles import find_obstacle
from rllib_ext.runner.players_loop import PlayersLoop
from rllib_ext.runner.stand_in import defers_to_stand_in
from rllib_ext.runner.trial import failure_on_this_ray

logger = logging.getLogger("rllib_ext")


@defers_to_stand_in
class BatchedEnvRunner(SpacesEnvRunner):
    """Returns the episodes of RLlib's own runner, without its Python work per sub-env and step.

    Select it with `config.env_runners(env_runner_cls=BatchedEnvRunner)`. A feature that needs the per-step
    path gets the stock loop; `stock_loop_reason` and one log line then say why.
    """

    stock_loop_reason: str | None = None
    _loop: BatchedLoop | PlayersLoop | None = None

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        if self._stand_in is not None or self._build_error:
            return
        if not untested_ray():
            make_quick(self.metrics)
        if moved := RunnerInternals(self).moved_api():
            self._use_stock_loop(f"this Ray has changed {moved}")
        elif doubt := failure_on_this_ray():
            self._use_stock_loop(doubt)
        elif self.env is not None:
            self._check_for_obstacles()

    @classmethod
    def _make_stand_in(cls, runner_class: type, reason: str, config: Any, kwargs: dict[str, Any]) -> Any:
        runner = super()._make_stand_in(runner_class, reason, config, kwargs)
        runner.stock_loop_reason = reason
        if runner.env is not None:
            attach_pool(env_runner=runner, env=runner.env.unwrapped)
        _log_stock_loop(runner)
        return runner

    def make_env(self) -> None:
        super().make_env()
        mode = AutoresetMode(self.env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if mode is not AutoresetMode.NEXT_STEP:
            raise ValueError(
                f"RLlib reads the step after an episode's end as a reset, but {self.env.unwrapped} has "
                f"{mode}. Make it with autoreset_mode=AutoresetMode.NEXT_STEP."
            )
        # use_envpool's callback has done this, unless a dict for Tune replaced it.
        attach_pool(env_runner=self, env=self.env.unwrapped)
        if type(self.env) is DictInfoToList:
            self.env: Any = QuickInfoToList(self.env)

    def get_metrics(self) -> Any:
        if self._loop is not None:
            RunnerInternals(self).forget_episodes_outside_metrics_window()
        return super().get_metrics()

    def take_steps(self, **request: Any) -> Any:
        # Connectors, callbacks and the module can all change between samples.
        self._check_for_obstacles()
        if self.stock_loop_reason is None:
            self._loop = self._loop or (PlayersLoop if self._plays_games else BatchedLoop)(self)
            return self._loop.sample(**request)
        if self._loop is not None:
            self._loop = None
            request["force_reset"] = True
        return super().take_steps(**request)

    def _check_for_obstacles(self) -> None:
        if self.stock_loop_reason is None and (obstacle := find_obstacle(self, RunnerInternals(self))):
            self._use_stock_loop(obstacle)

    @property
    def _plays_games(self) -> bool:
        return self.env is not None and isinstance(self.env.unwrapped, RunnerSeats)

    def _use_stock_loop(self, reason: str) -> None:
        if self._plays_games:
            raise SpaceError(f"use_players needs the batched loop, which cannot run, because {reason}.")
        self.stock_loop_reason = reason
        _log_stock_loop(self)


def _log_stock_loop(runner: Any) -> None:
    # The runners of a group share their config, so the first speaks for all.
    if runner.env is not None and (runner.worker_index or 0) <= 1:
        logger.warning("BatchedEnvRunner uses RLlib's stock loop, because %s.", runner.stock_loop_reason)
