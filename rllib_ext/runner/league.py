"""Gives a runner's games their seeds and snapshots, and logs the results against opponents."""

import copy
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.notes import note_on
from rl_bridges.bridge.spec import spec_of
from rl_bridges.players.table import OUTCOMES
from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext.connectors.normalize import normalizer_among
from rllib_ext.module.served import ModulePolicy
from rllib_ext.players.agents import GameOfAgents
from rllib_ext.players.seats import RunnerSeats
from rllib_ext.pool.env import seeds_of

VERSUS = "versus"


def open_games(env: RunnerSeats, runner: Any) -> None:
    if "table" not in vars(env):
        env.open(seeds_of(runner, env.num_envs), runner.config.in_evaluation)
        for pool in env.table.seating.pools.values():
            pool.freeze = partial(_snapshots, runner, [env.group])


def attach_games(*, env_runner: Any, **_: Any) -> None:
    """Completes the games of a multi-agent runner, as an `on_environment_created` callback."""
    pools: dict[Any, Any] = {}
    for index, encoded in (
        enumerate(env_runner.env.unwrapped.envs) if env_runner.config.is_multi_agent else ()
    ):
        game: GameOfAgents = encoded.unwrapped.env
        if env_runner.config.in_evaluation:
            game.prepare_for_evaluation()
        game.follow({seat: note_on(space) for seat, space in encoded.unwrapped.observation_spaces.items()})
        for settings, pool in game.table.seating.pools.items():
            pool.freeze = partial(_snapshots, env_runner, list(game.table.learning))
            game.table.seating.pools[settings] = pools.setdefault(settings, pool)
        game.report = partial(_log_if_admitted, env_runner, index)


def log_outcomes(outcomes: Iterable[tuple[str, str] | None], runner: Any) -> None:
    counts = Counter(filter(None, outcomes))
    for name in {name for name, _ in counts}:
        for outcome in OUTCOMES.values():
            runner.metrics.log_value((VERSUS, name, outcome), counts[name, outcome], reduce="sum")


def _log_if_admitted(runner: Any, env: int, outcome: tuple[str, str] | None) -> None:
    if runner.quota is None or runner.quota.counts[env]:
        log_outcomes([outcome], runner)


def _snapshots(runner: Any, groups: list[str]) -> dict[str, ModulePolicy] | None:
    if getattr(runner, "module", None) is None:  # the envs are made and checked first
        return None
    config, policies = runner.config, {}
    normalizing = normalizer_among(RunnerInternals(runner).env_to_module)
    for group in groups:
        module = runner.module[group] if config.is_multi_agent else runner.module
        spec: Any = spec_of(module.observation_space)
        scaling = {"scale_actions": config.normalize_actions, "clip_actions": config.clip_actions}
        bridge = Bridge(replace(spec.acting_in(module.action_space), normalize=bool(normalizing), **scaling))
        if normalizing and bridge.normalizer and (statistics := normalizing.statistics_of(group, None)):
            bridge.normalizer.set_state(statistics)
        policies[group] = ModulePolicy(
            copy.deepcopy(module).cpu(), bridge, runner.num_env_steps_sampled_lifetime, explore=True
        )
    return policies
