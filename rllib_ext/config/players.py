"""Gives each env runner games of many players."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rl_bridges.spaces.bounds import checked_length
from rllib_ext.config.batching import select_batched_parts
from rllib_ext.config.keeping import with_callbacks
from rllib_ext.config.spaces import imply_spaces
from rllib_ext.learner.off_policy import keep_updates_per_step
from rllib_ext.players.agents import GameOfAgents, group_of_agent
from rllib_ext.players.seats import PLAYERS, RunnerSeats, setup_in
from rllib_ext.runner.league import attach_games

Config = TypeVar("Config", bound=AlgorithmConfig)


def use_players(
    config: Config,
    env: Any,
    *,
    num_envs: int,
    opponents: Any = None,
    critic_state: bool = False,
    openings: int = 0,
    groups: Mapping[str, Any] | None = None,
    eval_opponents: Any = None,
    processes: int = 0,
    **envpool_kwargs: Any,
) -> Config:
    """Makes `config` train on a game, in which each seat is an episode of its own. Changes and returns it.

    Seats with equal spaces share one policy. `use_spaces` is implied, and may be called for its keywords.

    Args:
        env: A multi-player task of EnvPool's, or a function that makes a PettingZoo env.
        num_envs: How many games each runner has.
        opponents: "random", "snapshots", a `Snapshots` or a `policy(obs, info)` for all seats but one. Of a
            list, in which "self" is the learner, each game draws one. A dict has those by seat or group.
        critic_state: Whether the critic also reads `env.state()`, or else all seats' observations.
        openings: Each game of training begins with up to so many random moves, which are not trained on.
        groups: A dict from a module's name to the seats that it plays.
        eval_opponents: Those of evaluation, if they differ.
        processes: So many subprocesses of each runner step its PettingZoo envs.
        envpool_kwargs: The task's options.
    """
    if not isinstance(config, AlgorithmConfig):
        raise TypeError(
            f"use_players takes an AlgorithmConfig, such as PPOConfig(), found {type(config).__name__}"
        )
    if not config.enable_env_runner_and_connector_v2:
        raise ValueError("use_players needs RLlib's new API stack. Leave config.api_stack() at its defaults.")
    if config.is_multi_agent and PLAYERS not in config.env_config:
        raise ValueError("use_players chooses the policies. Leave out config.multi_agent, and pass groups.")
    num_envs = checked_length(num_envs, "num_envs")
    keywords = {"env": env, "opponents": opponents, "critic_state": critic_state, "openings": openings}
    keywords |= {"groups": groups, "eval_opponents": eval_opponents, "processes": processes}
    env_config = {PLAYERS: keywords | {"options": envpool_kwargs}}
    # A typo should fail here, before the config changes, and not later in a remote runner.
    modules = _groups_by_seat(env_config, in_evaluation=False)
    evaluated = modules if eval_opponents is None else _groups_by_seat(env_config, in_evaluation=True)
    if set(evaluated.values()) != set(modules.values()):
        raise ValueError("eval_opponents must leave seats to the same groups as opponents do.")
    has_groups = len(set(modules.values())) > 1
    if has_groups and not evaluated.keys() <= modules.keys():
        raise ValueError("With several policies, eval_opponents must take every seat that opponents do.")
    if has_groups and processes:
        raise ValueError(
            "With several policies, RLlib steps each game alone. Use env runners, not processes."
        )
    config.environment(GameOfAgents if has_groups else RunnerSeats)
    config.env_config = env_config  # `environment` would merge it with that of the env before
    mode = "sync" if has_groups else "vector_entry_point"
    config.env_runners(num_envs_per_env_runner=num_envs, gym_env_vectorize_mode=mode)
    if has_groups:
        config.multi_agent(policies=set(modules.values()), policy_mapping_fn=partial(group_of_agent, modules))
        vars(config).update(with_callbacks(config, {"callbacks_on_environment_created": [attach_games]}))
    else:
        select_batched_parts(config, extend_own_learner=False)
    vars(config).update(with_callbacks(config, {"callbacks_on_algorithm_init": [keep_updates_per_step]}))
    imply_spaces(config)
    return config


def _groups_by_seat(env_config: Mapping[str, Any], in_evaluation: bool) -> dict[Any, str]:
    with closing(setup_in(env_config, in_evaluation).probe()) as table:
        return table.groups_by_seat()
