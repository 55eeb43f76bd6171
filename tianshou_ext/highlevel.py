"""EnvPool in Tianshou's high-level experiment API."""

from typing import Any

from tianshou import data as stock_data
from tianshou.env import BaseVectorEnv
from tianshou.highlevel import env as stock
from tianshou.highlevel.params.collector import CollectorFactory

from tianshou_ext import _upstream
from tianshou_ext.learner.buffers import VectorReplayBuffer
from tianshou_ext.pool.venv import EnvPoolVectorEnv
from tianshou_ext.runner.collector import BatchedCollector


class EnvPoolFactory(stock.EnvPoolFactory, CollectorFactory):
    """Tianshou's factory of this name, which makes EnvPoolVectorEnvs and keeps the render mode.

    Pass it to `EnvFactoryRegistered(envpool_factory=...)`, and to `with_collector_factory` as well to collect
    with BatchedCollector. The keywords go to EnvPool alone; `batch_size` applies only to the training envs.
    """

    # For subclasses that do not call this constructor, as Tianshou's factory has none.
    _envpool_kwargs: dict[str, Any] | None = None

    def __init__(self, **envpool_kwargs: Any) -> None:
        self._envpool_kwargs = envpool_kwargs

    def create_venv(
        self, task: str, num_envs: int, mode: stock.EnvMode, seed: int, kwargs: dict
    ) -> BaseVectorEnv:
        task, options = _upstream.envpool_arguments(self, task, kwargs, mode)
        options = {**options, **(self._envpool_kwargs or {})}
        options.setdefault("render_mode", kwargs.get("render_mode"))
        if mode is not stock.EnvMode.TRAINING:
            options.pop("batch_size", None)
        return EnvPoolVectorEnv.make(task, num_envs, seed, **options)

    def create_collector(
        self, algorithm: Any, vector_env: BaseVectorEnv, buffer: Any = None, exploration_noise: bool = False
    ) -> BatchedCollector:
        if type(buffer) is stock_data.VectorReplayBuffer and not len(buffer):
            # The experiment makes this buffer, and reaches it only through the collector.
            buffer = VectorReplayBuffer(buffer.maxsize, buffer.buffer_num, **buffer.options)
        return BatchedCollector(algorithm, vector_env, buffer, exploration_noise=exploration_noise)
