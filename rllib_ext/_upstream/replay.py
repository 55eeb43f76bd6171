"""Knows the metrics, settings and saved state of RLlib's episode replay buffers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.connectors import learner as pieces
from ray.rllib.connectors.common import AgentToModuleMapping
from ray.rllib.core import DEFAULT_AGENT_ID, DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer

from rllib_ext._upstream.learner import inherits
from rllib_ext._upstream.metrics import QuickMetricsLogger

_DEFAULT_CONNECTORS = [
    pieces.AddObservationsFromEpisodesToBatch,
    pieces.AddNextObservationsFromEpisodesToTrainBatch,
    pieces.AddColumnsFromEpisodesToTrainBatch,
    pieces.AddTimeDimToBatchAndZeroPad,
    pieces.AddStatesFromEpisodesToBatch,
    pieces.BatchIndividualItems,
    pieces.NumpyToTensor,
]


class ReplayMetrics(EpisodeReplayBuffer):
    """Is a buffer that stores nothing, and logs under RLlib's names what another one reports."""

    def __init__(self, window: int) -> None:
        super().__init__(metrics_num_episodes_for_smoothing=window)
        self.metrics = QuickMetricsLogger(root=False)
        self._stored = 0, 0

    def get_num_episodes(self, module_id: Any = None) -> int:
        return self._stored[0]

    def get_num_timesteps(self, module_id: Any = None) -> int:
        return self._stored[1]

    def reduce(self) -> dict[str, Any]:
        return self.metrics.reduce()

    def log_add(self, stored: tuple[int, int], added: tuple[int, int], evicted: tuple[int, int]) -> None:
        """Each pair counts episodes and steps."""
        self._stored = stored
        self._update_add_metrics(
            **_for_all(num_episodes_added=added[0], num_env_steps_added=added[1]),
            **_for_all(num_episodes_evicted=evicted[0], num_env_steps_evicted=evicted[1]),
        )

    def log_sample(self, size: int, episodes: int, steps: int, n_step: float) -> None:
        self._update_sample_metrics(
            **_for_all(num_env_steps_sampled=size, sampled_n_step=n_step, num_resamples=0),
            **_for_all(num_episodes_per_sample=episodes, num_env_steps_per_sample=steps),
        )


def _for_all(**counts: float) -> dict[str, Any]:
    """RLlib wants each count again for the one agent and for the one module."""
    arguments: dict[str, Any] = dict(counts)
    for name, count in counts.items():
        name = name.replace("_env_", "_")
        arguments |= {
            f"agent_to_{name}": {DEFAULT_AGENT_ID: count},
            f"module_to_{name}": {DEFAULT_MODULE_ID: count},
        }
    return arguments


class StockReplayState:
    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        self.episodes = [one for one in map(SingleAgentEpisode.from_state, state["episodes"]) if len(one)]
        self.counts = state["_num_timesteps_added"], state["sampled_timesteps"]

    def priorities(self) -> tuple[np.ndarray, float] | None:
        """Gives the steps' priorities in order, raised to alpha; and the largest so far, not raised."""
        if "_sum_segment" not in self._state:
            return None
        sums = self._state["_sum_segment"]
        leaves = [sums[len(sums) // 2 + node] for _, _, node in sorted(self._state["_indices"])]
        return np.array(leaves), self._state["_max_priority"]


def alpha_of(prioritized_buffer: Any) -> float:
    return prioritized_buffer._alpha


def has_stock_training_step(algorithm: Any) -> bool:
    names = ("training_step", "_training_step_new_api_stack")
    return all(inherits(type(algorithm), name, DQN) for name in names)


def has_default_learner_connectors(algorithm: Any) -> bool:
    """Asks the learners, since one may add a connector in its `build`, where the config does not show it."""
    results = algorithm.learner_group.foreach_learner(
        lambda learner: [type(piece) for piece in getattr(learner._learner_connector, "connectors", ())]
    )
    # SAC adds one of them twice.
    kinds = [
        [one for one in dict.fromkeys(result.get()) if one is not AgentToModuleMapping] for result in results
    ]
    return all(own == _DEFAULT_CONNECTORS for own in kinds)


def set_training_step(algorithm: Any, step: Callable[[], None]) -> None:
    """Patches the instance, because Tune and `from_checkpoint` choose the class, and checkpoints name it."""
    algorithm._training_step_new_api_stack = step


def stock_training_step(algorithm: Any) -> None:
    DQN._training_step_new_api_stack(algorithm)


def sample_with_metrics(algorithm: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    return synchronous_parallel_sample(
        worker_set=algorithm.env_runner_group,
        sample_timeout_s=algorithm.config.sample_timeout_s,
        _uses_new_env_runners=True,
        _return_metrics=True,
    )
