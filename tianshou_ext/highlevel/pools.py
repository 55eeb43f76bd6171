"""Brings EnvPool into Tianshou's high-level experiment API."""

from collections.abc import Mapping
from typing import Any

from tianshou import data as stock_data
from tianshou.env import BaseVectorEnv
from tianshou.highlevel import env as stock
from tianshou.highlevel.params.collector import CollectorFactory

from rl_bridges.pool.recipe import Recipe
from tianshou_ext._upstream.factories import MakesOnlyVectorEnvs, envpool_arguments
from tianshou_ext.highlevel.envs import SpacesEnvFactory
from tianshou_ext.learner.buffers import VectorReplayBuffer
from tianshou_ext.pool.venv import EnvPoolVectorEnv
from tianshou_ext.runner.collector import BatchedCollector


class _BatchedCollectors(CollectorFactory):
    def create_collector(
        self, algorithm: Any, vector_env: BaseVectorEnv, buffer: Any = None, exploration_noise: bool = False
    ) -> BatchedCollector:
        if type(buffer) is stock_data.VectorReplayBuffer and not len(buffer):
            # The experiment makes this buffer, and reaches it only through the collector.
            buffer = VectorReplayBuffer(buffer.maxsize, buffer.buffer_num, **buffer.options)
        return BatchedCollector(algorithm, vector_env, buffer, exploration_noise=exploration_noise)


class EnvPoolEnvFactory(MakesOnlyVectorEnvs, _BatchedCollectors):
    """Is an env factory for any single-player task, which Gymnasium need not know.

    Its envs are in `use_spaces`. To give that keywords, wrap this factory in a SpacesEnvFactory. Pass it to
    `with_collector_factory` too, to collect with BatchedCollector.

    Args:
        task: A name from `envpool.list_all_envs()`.
        training_kwargs: Options for the training envs alone, such as `episodic_life` or `batch_size`.
        test_kwargs: Options for the test and watch envs alone.
        envpool_kwargs: Options for all envs.
    """

    def __init__(
        self,
        task: str,
        *,
        training_kwargs: Mapping[str, Any] | None = None,
        test_kwargs: Mapping[str, Any] | None = None,
        **envpool_kwargs: Any,
    ) -> None:
        super().__init__(stock.VectorEnvType.DUMMY)
        self.task = task
        self.training_kwargs = envpool_kwargs | dict(training_kwargs or {})
        self.test_kwargs = envpool_kwargs | dict(test_kwargs or {})
        if "batch_size" in self.test_kwargs:
            raise ValueError("batch_size is for the training envs alone. Put it into training_kwargs.")
        for options in (self.training_kwargs, self.test_kwargs):
            if given := sorted(options.keys() & {"seed", "env_seed", "num_envs"}):
                raise ValueError(f"Leave out {given}: the experiment's configs have the seed and the counts.")
            Recipe.for_task(task, options.get("batch_size") or 1, 0, options)  # a typo should fail here

    def create_venv(self, num_envs: int, mode: stock.EnvMode, seed: int | None = None) -> EnvPoolVectorEnv:
        options = self.training_kwargs if mode is stock.EnvMode.TRAINING else self.test_kwargs
        shown = {"render_mode": "human"} if mode is stock.EnvMode.WATCH else {}
        return EnvPoolVectorEnv.make(self.task, num_envs, seed, **options | shown)

    def create_envs(self, *args: Any, **kwargs: Any) -> stock.Environments:
        return SpacesEnvFactory(self).create_envs(*args, **kwargs)


class EnvPoolFactory(stock.EnvPoolFactory, _BatchedCollectors):
    """Is Tianshou's factory of this name, which makes EnvPoolVectorEnvs and keeps the render mode.

    Pass it to `EnvFactoryRegistered(envpool_factory=...)`, and to `with_collector_factory` as well to collect
    with BatchedCollector. `envpool_kwargs` go to EnvPool alone, and `batch_size` only to the training envs.
    """

    # For subclasses that do not call this constructor, as Tianshou's factory has none.
    _envpool_kwargs: dict[str, Any] | None = None

    def __init__(self, **envpool_kwargs: Any) -> None:
        self._envpool_kwargs = envpool_kwargs

    def create_venv(
        self, task: str, num_envs: int, mode: stock.EnvMode, seed: int, kwargs: dict
    ) -> BaseVectorEnv:
        task, options = envpool_arguments(self, task, kwargs, mode)
        options = {**options, **(self._envpool_kwargs or {})}
        options.setdefault("render_mode", kwargs.get("render_mode"))
        if mode is not stock.EnvMode.TRAINING:
            options.pop("batch_size", None)
        return EnvPoolVectorEnv.make(task, num_envs, seed, **options)
