"""Selects the batched runner, the lean learner and the columnar replay buffer."""

import logging
from typing import Any, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_ext._upstream import LEARNER_CLASS
from rllib_ext._versions import untested_ray
from rllib_ext.callbacks import CALLBACKS
from rllib_ext.config.keeping import KeepsCallbacks, keep, with_callbacks
from rllib_ext.learner.classes import LEAN, lean_class
from rllib_ext.learner.lean import LeanLearner
from rllib_ext.runner import BatchedEnvRunner
from rllib_ext.runner.base import SpacesEnvRunner, runner_class_for
from rllib_ext.search import for_each_choice

logger = logging.getLogger("rllib_ext")

Config = TypeVar("Config", bound=AlgorithmConfig)


def use_batching(config: Config) -> Config:
    """Keeps the data in columns from the envs to the loss. Changes `config` and returns it.

    It selects BatchedEnvRunner, a leaner learner for PPO, APPO, IMPALA, DQN and SAC, and a columnar replay
    buffer. A `learner_class` of your own keeps its methods and gets the rest.

    >>> from ray.rllib.algorithms.dqn import DQNConfig
    >>> use_batching(DQNConfig().environment("CartPole-v1")).env_runner_cls.__name__
    'BatchedEnvRunner'
    """
    if not isinstance(config, AlgorithmConfig):
        raise TypeError(
            f"use_batching takes an AlgorithmConfig, such as PPOConfig(), found {type(config).__name__}"
        )
    if not config.enable_env_runner_and_connector_v2:
        raise ValueError(
            "use_batching needs RLlib's new API stack. Leave config.api_stack() at its defaults."
        )
    select_batched_parts(config, extend_own_learner=True)
    return config


def select_batched_parts(config: AlgorithmConfig, extend_own_learner: bool) -> None:
    chosen = config.env_runner_cls
    if chosen in (None, SingleAgentEnvRunner, SpacesEnvRunner, runner_class_for(SingleAgentEnvRunner)):
        config.env_runners(env_runner_cls=BatchedEnvRunner)
    elif not (isinstance(chosen, type) and issubclass(chosen, BatchedEnvRunner)):
        logger.warning(
            "The env runner stays %s, because the config asks for it.", getattr(chosen, "__name__", chosen)
        )
    _select_learner(config, extend_own_learner)
    vars(config).update(with_callbacks(config, CALLBACKS))
    keep(config, KeepsLeanLearner if extend_own_learner else KeepsCallbacks)


class KeepsLeanLearner(KeepsCallbacks):
    """Goes before a config's class, so that a later `learner_class` is extended too."""

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if key == LEARNER_CLASS:
            _select_learner(self, extend_own=True)


def _select_learner(config: AlgorithmConfig, extend_own: bool) -> None:
    try:
        chosen = config.learner_class
    except NotImplementedError:  # a bare AlgorithmConfig, good only for sampling
        return
    if (lean := for_each_choice(lambda one: _lean_if_possible(one, extend_own), chosen)) != chosen:
        config.learners(learner_class=lean)


def _lean_if_possible(chosen: Any, extend_own: bool) -> Any:
    is_class = isinstance(chosen, type)
    if is_class and issubclass(chosen, LeanLearner):
        return chosen
    if not is_class or not issubclass(chosen, tuple(LEAN)):
        obstacle: str | None = "it is not derived from that of PPO, APPO, IMPALA, DQN or SAC"
    elif not extend_own and chosen not in LEAN:
        obstacle = "only use_batching extends another learner"
    else:
        obstacle = untested_ray()
    if obstacle:
        logger.warning("The learner stays %s, because %s.", getattr(chosen, "__name__", chosen), obstacle)
    return chosen if obstacle else lean_class(chosen)
