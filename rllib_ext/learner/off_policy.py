"""Defines DQN's and SAC's training step on a columnar replay buffer."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from ray.rllib.algorithms.dqn.dqn import DQN, calculate_rr_weights
from ray.rllib.core import ALL_MODULES, COMPONENT_LEARNER, COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import metrics as names
from ray.rllib.utils.replay_buffers import (
    EpisodeReplayBuffer,
    MultiAgentEpisodeReplayBuffer,
    MultiAgentPrioritizedEpisodeReplayBuffer,
    PrioritizedEpisodeReplayBuffer,
)

from rllib_ext._upstream import replay as internals
from rllib_ext._upstream.learner import ReplayBatch
from rllib_ext._upstream.metrics import aggregate
from rllib_ext._versions import untested_ray
from rllib_ext.learner.group_buffers import GroupBuffers
from rllib_ext.learner.lean import LeanLearner
from rllib_ext.learner.replay import ColumnarReplayBuffer, PrioritizedColumnarReplayBuffer
from rllib_ext.learner.replay_guards import fill_buffer, guard_replay
from rllib_ext.players.seats import PLAYERS

logger = logging.getLogger("rllib_ext")

_UNIFORM = EpisodeReplayBuffer, MultiAgentEpisodeReplayBuffer
_PRIORITIZED = PrioritizedEpisodeReplayBuffer, MultiAgentPrioritizedEpisodeReplayBuffer


class LeanReplayLearner(LeanLearner):
    def batch_of(self, episodes: list[Any], connectors: list[Any]) -> None:
        """Episodes come only where a connector or a buffer needs them, which has been logged."""


def use_columnar_replay(*, algorithm: Any, **_: Any) -> None:
    """Swaps our buffer in, as an `on_algorithm_init` callback."""
    stock, config = getattr(algorithm, "local_replay_buffer", None), algorithm.config
    if not isinstance(algorithm, DQN) or stock is None or algorithm.env_runner_group is None:
        return
    guard_replay(algorithm)
    if obstacle := _obstacle(algorithm):
        logger.warning("The replay buffer stays %s, because %s.", type(stock).__name__, obstacle)
        return
    if config.is_multi_agent:
        algorithm.local_replay_buffer = GroupBuffers({name: _like(stock, config) for name in config.policies})
    else:
        algorithm.local_replay_buffer = _like(stock, config)
    # Asked at the first update, since the callbacks after this one may still add a connector.
    internals.set_training_step(
        algorithm, partial(_training_step, algorithm, cache(partial(_takes_columns, algorithm)))
    )


def _like(stock: Any, config: Any) -> ColumnarReplayBuffer:
    options = {"metrics_window": config.metrics_num_episodes_for_smoothing, "seed": config.seed}
    if type(stock) in _PRIORITIZED:
        return PrioritizedColumnarReplayBuffer(stock.capacity, internals.alpha_of(stock), **options)
    return ColumnarReplayBuffer(stock.capacity, **options)


def _obstacle(algorithm: Any) -> str | None:
    kind = type(algorithm.local_replay_buffer)
    if algorithm.config.is_multi_agent and PLAYERS not in algorithm.config.env_config:
        return "the config is multi-agent"
    if kind not in _UNIFORM + _PRIORITIZED:
        return "the config asks for it"
    if not internals.has_stock_training_step(algorithm):
        return f"{type(algorithm).__name__} has a training step of its own"
    if any(
        algorithm.env_runner_group.foreach_env_runner(
            lambda one: one.module is not None and one.module.is_stateful()
        )
    ):
        return "the module is stateful"
    if kind in _UNIFORM and not internals.has_default_learner_connectors(algorithm):
        return "a learner connector may read the infos that it keeps"
    return untested_ray()


def _takes_columns(algorithm: Any) -> bool:
    if not (takes_columns := internals.has_default_learner_connectors(algorithm)):
        logger.warning("The replay buffer gives single episodes, because a learner connector needs them.")
    return takes_columns


def _training_step(algorithm: Any, takes_columns: Callable[[], bool]) -> None:
    config, metrics, buffer = algorithm.config, algorithm.metrics, algorithm.local_replay_buffer
    if not isinstance(buffer, ColumnarReplayBuffer | GroupBuffers):  # someone has put in their own
        internals.stock_training_step(algorithm)
        return
    num_samples, num_updates = calculate_rr_weights(config)
    for _ in range(num_samples):
        fill_buffer(algorithm)

    steps = metrics.peek((names.ENV_RUNNER_RESULTS, names.NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0)
    agent_steps = metrics.peek((names.ENV_RUNNER_RESULTS, names.NUM_AGENT_STEPS_SAMPLED_LIFETIME), default={})
    counted = sum(agent_steps.values()) if config.count_steps_by == "agent_steps" else steps
    if counted < config.num_steps_sampled_before_learning_starts or not len(buffer):
        return
    timesteps = {
        names.NUM_ENV_STEPS_SAMPLED_LIFETIME: steps,
        names.NUM_AGENT_STEPS_SAMPLED_LIFETIME: agent_steps,
    }
    for _ in range(num_updates):
        updated = _update(algorithm, timesteps, takes_columns())
    aggregate(metrics, [buffer.get_metrics()], names.REPLAY_BUFFER_RESULTS)
    with metrics.log_time((names.TIMERS, names.SYNCH_WORKER_WEIGHTS_TIMER)):
        _send_weights(algorithm.learner_group, algorithm.env_runner_group, updated)


def _send_weights(learners: Any, runners: Any, modules: set[str]) -> None:
    if runners.num_remote_env_runners():
        runners.sync_weights(from_worker_or_learner_group=learners, policies=modules, inference_only=True)
        return
    # RLlib would copy them into Ray's object store first.
    components = [f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}/{name}" for name in modules]
    state = learners.get_state(components=components, inference_only=True)[COMPONENT_LEARNER]
    wanted = state.keys() & {COMPONENT_RL_MODULE, names.WEIGHTS_SEQ_NO}
    runners.local_env_runner.set_state({key: state[key] for key in wanted})


def _update(algorithm: Any, timesteps: dict[str, Any], takes_columns: bool) -> set[str]:
    """Returns the modules that it has updated."""
    config, metrics, buffer = algorithm.config, algorithm.metrics, algorithm.local_replay_buffer
    size, beta = config.total_train_batch_size, config.replay_buffer_config.get("beta") or 0.0
    buffers = buffer.by_module if isinstance(buffer, GroupBuffers) else {DEFAULT_MODULE_ID: buffer}
    with metrics.log_time((names.TIMERS, names.REPLAY_BUFFER_SAMPLE_TIMER)):
        if takes_columns:
            columns = {
                name: SampleBatch(one.train_batch(size, config.n_step, config.gamma, beta))
                for name, one in buffers.items()
                if len(one)
            }
            data = {"batch": ReplayBatch(columns, size)}
        else:
            data = {"episodes": buffer.sample(size, n_step=config.n_step, gamma=config.gamma, beta=beta)}
    with metrics.log_time((names.TIMERS, names.LEARNER_UPDATE_TIMER)):
        results = algorithm.learner_group.update(**data, timesteps=timesteps)
        errors = {
            name: [result.get(name, {}).pop(names.TD_ERROR_KEY, None) for result in results]
            for name in buffers
        }
        aggregate(metrics, results, names.LEARNER_RESULTS)
    with metrics.log_time((names.TIMERS, names.REPLAY_BUFFER_UPDATE_PRIOS_TIMER)):
        for name, one in buffers.items():
            if isinstance(one, PrioritizedColumnarReplayBuffer) and all(e is not None for e in errors[name]):
                one.update_priorities(np.concatenate([np.ravel(error.peek()) for error in errors[name]]))
    return results[0].keys() - {ALL_MODULES}


def keep_updates_per_step(*, algorithm: Any, **_: Any) -> None:
    """RLlib makes one update for a step of all envs. Unless the user has chosen, make one for each."""
    config = algorithm.config
    if (
        isinstance(algorithm, DQN)
        and not config.training_intensity
        and config.rollout_fragment_length == "auto"
    ):
        rows_per_step = config.total_train_batch_size / config.get_rollout_fragment_length()
        vars(config)["training_intensity"] = rows_per_step / (config.num_env_runners + 1)
