"""On a Ray newer than any we have tested, both loops sample a toy env, and must agree."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from gymnasium.utils.env_checker import data_equivalence
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.utils.metrics import EPISODE_LEN_MEAN, EPISODE_RETURN_MAX, NUM_ENV_STEPS_SAMPLED, NUM_EPISODES

from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext._upstream.sampling import CheckedSingleAgentRunner
from rllib_ext._versions import untested_ray
from rllib_ext.runner.loop import BatchedLoop
from rllib_ext.runner.obstacles import find_obstacle

_SAMPLES: list[dict[str, Any]] = [
    {"num_timesteps": 7},
    {"num_timesteps": 20},
    {"num_timesteps": 5},
    {"num_timesteps": 5, "force_reset": True, "explore": False},
    {"num_episodes": 4},
]
_METRICS = (EPISODE_LEN_MEAN, EPISODE_RETURN_MAX, NUM_ENV_STEPS_SAMPLED, NUM_EPISODES)


def failure_on_this_ray() -> str | None:
    return _trial_failure(ray.__version__) if untested_ray() else None


@functools.cache
def _trial_failure(version: str) -> str | None:
    try:
        if data_equivalence(
            _transcript(CheckedSingleAgentRunner), _transcript(_BatchedTrialRunner), exact=True
        ):
            return None
    except Exception as error:
        return f"the batched loop failed a trial run on Ray {version} ({error!r})"
    return f"the two loops disagreed in a trial run on Ray {version}"


class _Walk(gym.Env):
    """Has episodes of several lengths, which end in both ways and depend on every action."""

    observation_space = gym.spaces.Dict(
        place=gym.spaces.Box(-np.inf, np.inf, (2,)), parity=gym.spaces.Discrete(2)
    )
    action_space = gym.spaces.Box(0.0, 3.0, (2,))

    def __init__(self, config: Any = None) -> None:
        self._place, self._steps = np.zeros(2, np.float32), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._place, self._steps = self._place % 1, 0
        return {"place": self._place, "parity": 0}, {"start": True}

    def step(self, action: Any) -> Any:
        self._place, self._steps = self._place + action, self._steps + 1
        observation = {"place": self._place, "parity": self._steps % 2}
        return observation, float(action[0]), self._place[0] > 6, self._steps == 5, {"steps": self._steps}


class _BatchedTrialRunner(CheckedSingleAgentRunner):
    @functools.cached_property
    def _loop(self) -> BatchedLoop:
        if obstacle := find_obstacle(self, RunnerInternals(self)):
            raise RuntimeError(obstacle)
        return BatchedLoop(self)

    def take_steps(self, **request: Any) -> Any:
        return self._loop.sample(**request)

    def get_metrics(self) -> Any:
        RunnerInternals(self).forget_episodes_outside_metrics_window()
        return super().get_metrics()


def _transcript(runner_class: type) -> list[Any]:
    config = (
        PPOConfig()
        .environment(_Walk)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=3,
            episode_lookback_horizon=2,
            env_to_module_connector=lambda *_: [FlattenObservations(), MeanStdFilter()],
        )
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .reporting(metrics_num_episodes_for_smoothing=2)
    )
    transcript: list[Any] = []
    # The caller's random stream must go on as if this had not happened.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        runner = runner_class(config=config)
        for arguments in _SAMPLES:
            transcript.append([_content(episode) for episode in runner.sample(**arguments)])
            metrics = runner.get_metrics()
            transcript.append([str(metrics[key].peek()) for key in _METRICS if key in metrics])
        runner.stop()
    return transcript


def _content(episode: Any) -> list[Any]:
    buffers = [episode.observations, episode.infos, episode.actions, episode.rewards]
    buffers += [episode.extra_model_outputs[key] for key in sorted(episode.extra_model_outputs)]
    return [
        [(buffer.data, buffer.lookback, repr(buffer.space)) for buffer in buffers],
        (episode.t_started, episode.t, bool(episode.is_terminated), bool(episode.is_truncated)),
        sorted(episode.extra_model_outputs),
        episode.custom_data,
    ]
