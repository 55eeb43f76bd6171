"""Gives each env runner one EnvPool pool."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rl_bridges.bridge.observing.frames import Frames
from rl_bridges.pool.recipe import has_many_players
from rllib_ext.config.batching import select_batched_parts
from rllib_ext.config.keeping import with_callbacks
from rllib_ext.config.players import use_players
from rllib_ext.config.spaces import imply_spaces
from rllib_ext.learner.off_policy import keep_updates_per_step
from rllib_ext.pool.env import RunnerPool, attach_pool, check_same_spaces, has_a_mask, task_spaces

Config = TypeVar("Config", bound=AlgorithmConfig)


def use_envpool(
    config: Config,
    task: str,
    *,
    num_envs: int,
    eval_kwargs: Mapping[str, Any] | None = None,
    **envpool_kwargs: Any,
) -> Config:
    """Gives each env runner a pool of `num_envs` envs and what `use_batching` selects, and returns `config`.

    Seeds follow from `config.debugging(seed=...)`, and threads from the CPUs that Ray gives the runner. A
    task that has an action mask also gets `use_spaces`, so that the policy follows it.

    Args:
        task: One of `envpool.list_all_envs()`. A multi-player task gets `use_players`, and so self-play.
        num_envs: How many envs each runner has.
        eval_kwargs: Options that differ for evaluation. They must leave the spaces as they are.
        envpool_kwargs: The task's options.
    """
    if isinstance(num_envs, bool) or not isinstance(num_envs, int | np.integer) or num_envs < 1:
        raise ValueError(f"num_envs: expected an int of 1 or more, found {num_envs!r}")
    if not isinstance(eval_kwargs, Mapping | None):
        raise TypeError(f"eval_kwargs: expected a dict of EnvPool options, found {eval_kwargs!r}")
    if not config.enable_env_runner_and_connector_v2:
        raise ValueError("use_envpool needs RLlib's new API stack. Leave config.api_stack() at its defaults.")
    if has_many_players(task):
        if eval_kwargs:
            raise ValueError("eval_kwargs is for single-player tasks. A game takes eval_opponents.")
        return use_players(config, task, num_envs=num_envs, **envpool_kwargs)
    if config.is_multi_agent:
        raise ValueError("use_envpool serves single-agent tasks, but the config is multi-agent.")
    # A typo should fail here, before the config changes, and not later in a remote runner.
    spaces = task_spaces(task, envpool_kwargs)
    if eval_kwargs:
        check_same_spaces(spaces, task_spaces(task, {**envpool_kwargs, **eval_kwargs}))

    config.environment(RunnerPool)
    # Assigned, because `environment` would merge it with the options of the env before.
    config.env_config = {"task_id": task, "eval_kwargs": dict(eval_kwargs or {}), **envpool_kwargs}
    config.env_runners(num_envs_per_env_runner=int(num_envs), gym_env_vectorize_mode="vector_entry_point")
    own: dict[str, list[Any]] = {
        "callbacks_on_environment_created": [attach_pool],
        "callbacks_on_algorithm_init": [keep_updates_per_step],
    }
    vars(config).update(with_callbacks(config, own))
    select_batched_parts(config, extend_own_learner=False)
    if has_a_mask(task, envpool_kwargs):
        imply_spaces(config)
    elif (frames := Frames.for_space(spaces[0])) and frames.is_image:
        imply_spaces(config, encoder=None)  # so that the frames can stay bytes
    return config
