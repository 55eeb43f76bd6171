"""Finds masks in RLlib's kinds of env, and keeps illegal actions from them."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from rl_bridges.bridge.masking.early_reset import EarlyReset
from rl_bridges.bridge.masking.referee import Referee
from rl_bridges.bridge.masking.sources import (
    Probe,
    method_for_agent,
    method_of,
    needs_no_argument,
    row_of_infos,
)


class EnvRequest(NamedTuple):
    seed: int | None = None
    """The runner will reset its envs with this seed."""
    encodes_all_at_once: bool = False
    """If so, each env leaves its observations as they are."""


env_request: ContextVar[EnvRequest | None] = ContextVar("env_request", default=None)
"""A runner sets it while it makes its envs, since RLlib passes them nothing but the user's `env_config`."""


class FirstReset:
    """Resets an env early if its first info is asked for, and then gives that result in place of a reset."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._early: EarlyReset | None = None

    def info(self) -> Any:
        return self._made().info

    def observation(self) -> Any:
        return self._made().observation

    def _made(self) -> EarlyReset:
        if self._early is None:
            seed = (env_request.get() or EnvRequest()).seed
            self._early = EarlyReset(functools.partial(self._env.reset, seed=seed), seed, self._env)
        return self._early

    def __call__(self, seed: Any, options: Any) -> Any:
        early = self._early and self._early.take(seed, options)
        return early or self._env.reset(seed=seed, options=options)


def probe_of(env: gym.Env, first_reset: FirstReset) -> Probe:
    def method(name: str) -> Callable[[], Any] | None:
        return found if needs_no_argument(found := method_of(env, name)) else None

    return Probe(first_reset.info, method, first_reset.observation)


def vector_method(env: VectorEnv, name: str) -> Callable[[], Any] | None:
    """It gives one result for each sub-env."""
    if method := method_of(env, name):
        return method
    sub_envs = getattr(env.unwrapped, "envs", None)
    if sub_envs and method_of(sub_envs[0], name):
        return lambda: [method_of(one, name)() for one in sub_envs]  # type: ignore[misc]
    return None


def probe_of_vector(env: VectorEnv, first_reset: FirstReset) -> Probe:
    @functools.cache
    def first() -> tuple[Any, Any]:
        if hasattr(env.unwrapped, "trial_reset"):
            observations, infos = env.unwrapped.trial_reset()
        else:
            observations, infos = first_reset.observation(), first_reset.info()
        return observations, row_of_infos(infos, 0)

    def method(name: str) -> Callable[[], Any] | None:
        owners = [env, *getattr(env.unwrapped, "envs", ())[:1]]
        found = any(needs_no_argument(method_of(one, name)) for one in owners) and vector_method(env, name)
        return (lambda: found()[0]) if found else None

    return Probe(lambda: first()[1], method, lambda: next(iter(iterate(env.observation_space, first()[0]))))


def agent_info(env: Any, infos: Any, agent: Any) -> Any:
    """RLlib's wrapper for PettingZoo's turn-based envs drops the infos of a reset."""
    if agent in infos:
        return infos[agent]
    return getattr(getattr(env.unwrapped, "env", None), "infos", {}).get(agent, {})


def agent_method(env: Any, agent: Any, name: str) -> Callable[[], Any] | None:
    method: Any = method_of(env, name) or method_of(getattr(env.unwrapped, "par_env", None), name)
    return method and method_for_agent(method, agent)


def probes_of_agents(env: Any, agents: list[Any], first_reset: FirstReset) -> dict[Any, Probe]:
    def first(agent: Any, read: Callable[[Any], Any]) -> list[Any]:
        """An agent that is not yet on turn gets what one that acts alike has."""
        inner = env.unwrapped
        alike = (one for one in agents if inner.get_action_space(one) == inner.get_action_space(agent))
        return list(map(read, (agent, *alike)))

    def first_info(agent: Any) -> Any:
        return next(filter(None, first(agent, functools.partial(agent_info, env, first_reset.info()))), {})

    def first_observation(agent: Any) -> Any:
        return next((one for one in first(agent, first_reset.observation().get) if one is not None), None)

    return {
        agent: Probe(
            functools.partial(first_info, agent),
            functools.partial(agent_method, env, agent),
            functools.partial(first_observation, agent),
        )
        for agent in agents
    }


class RefereedVectorEnv(VectorWrapper):
    """Rejects illegal actions before stepping."""

    def __init__(self, env: VectorEnv, referee: Referee) -> None:
        super().__init__(env)
        self._referee = referee

    @property  # type: ignore[misc]
    def action_space(self) -> gym.Space:  # type: ignore[override]
        return self._referee.sampling_legally(self.env.action_space)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = self.env.reset(seed=seed, options=options)
        self._referee.note(observations)
        return observations, infos

    def step(self, actions: Any) -> Any:
        self._referee.check(actions)
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._referee.note(observations, ended=np.logical_or(terminated, truncated))
        return observations, rewards, terminated, truncated, infos
