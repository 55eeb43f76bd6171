"""Encodes inside each env, because RLlib's runner mangles ragged values before any connector sees them."""

import os
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_bridges.spaces.registry import carrying
from rllib_ext._upstream import registered_env_creator
from rllib_ext.spaces.encoding import noted
from rllib_ext.spaces.settings import Settings

# Async sub-envs are forked, and a forked process must not use its parent's connection to Ray.
_creators: dict[str, tuple[int, Callable[[Any], Any] | None]] = {}


class EncodedEnv(gym.Wrapper):
    def __init__(self, env: gym.Env, settings: Settings) -> None:
        super().__init__(env)
        self.encoding = settings.encodings({None: env.observation_space})[None]
        self.observation_space = self.encoding.space()
        self.decoder = settings.decoders({None: env.action_space}).get(None)
        if self.decoder:
            self.action_space = noted(self.decoder.space, self.decoder)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.encoding(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(self.decoder(action) if self.decoder else action)
        return self.encoding(observation), *rest


class EncodedMultiAgentEnv(MultiAgentEnv):
    """No gymnasium.Wrapper, since RLlib reads a multi-agent env's spaces from `.unwrapped`."""

    def __init__(self, env: Any, settings: Settings) -> None:
        self.env = env
        inner = env.unwrapped
        agents = list(
            inner.observation_spaces or inner.possible_agents or inner.agents or inner.observation_space
        )
        self.possible_agents = list(inner.possible_agents or agents)
        self._agent_ids = set(self.possible_agents)
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self.encodings = settings.encodings({agent: inner.get_observation_space(agent) for agent in agents})
        self.observation_spaces = {agent: encoding.space() for agent, encoding in self.encodings.items()}
        self.action_spaces = {agent: inner.get_action_space(agent) for agent in agents}
        self.decoders = settings.decoders(self.action_spaces)
        self.action_spaces |= {agent: noted(d.space, d) for agent, d in self.decoders.items()}
        self.observation_space = gym.spaces.Dict(self.observation_spaces)
        self.action_space = gym.spaces.Dict(self.action_spaces)

    @property
    def agents(self) -> list[Any]:
        return self.env.unwrapped.agents

    def __getattr__(self, name: str) -> Any:
        # Callbacks reach for the user's own attributes through `.unwrapped`.
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env.unwrapped, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._encoded(observations), infos

    def step(self, action_dict: dict[Any, Any]) -> Any:
        actions = {a: self.decoders[a](act) if a in self.decoders else act for a, act in action_dict.items()}
        observations, *rest = self.env.step(actions)
        return self._encoded(observations), *rest

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _encoded(self, observations: dict[Any, Any]) -> dict[Any, Any]:
        encoded = {}
        for agent, observation in observations.items():
            try:
                encoded[agent] = self.encodings[agent](observation)
            except Exception as error:
                error.add_note(f"(in the observation of agent {agent!r})")
                raise
        return encoded


class EnvFactory:
    """Stands in `config.env`, which must be a name or a class. Calling a subclass gives an encoded env."""

    source: ClassVar[Any]
    settings: ClassVar[Settings]

    def __new__(cls, context: Any = None) -> Any:
        with carrying(cls.settings.registrations):
            env = _create(cls.source, {} if context is None else context)
        if isinstance(env, gym.vector.VectorEnv):
            return env  # encoded as a whole, once the runner holds it
        if isinstance(getattr(env, "unwrapped", None), MultiAgentEnv):
            return EncodedMultiAgentEnv(env, cls.settings)
        return EncodedEnv(env, cls.settings)


def encoded_env_class(env: Any, settings: Settings) -> Any:
    if isinstance(env, dict) and env.keys() == {"grid_search"}:
        return {"grid_search": [encoded_env_class(one, settings) for one in env["grid_search"]]}
    if not (isinstance(env, str) or callable(env)):
        raise TypeError(f"use_spaces takes an env class, a name or a tune.grid_search of them, found {env!r}")
    source = env.source if isinstance(env, type) and issubclass(env, EnvFactory) else env
    # Tune and RLlib put the class's name into the names of trials and folders.
    name = source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
    stored = source if isinstance(source, str | type) else staticmethod(source)
    return type(name, (EnvFactory,), {"source": stored, "settings": settings})


def _create(source: Any, context: Any) -> Any:
    if not isinstance(source, str):
        return source(context)
    if _creators.get(source, (None,))[0] != os.getppid():
        _creators[source] = os.getpid(), registered_env_creator(source)
    if creator := _creators[source][1]:
        return creator(context)
    # RLlib asks for a whole vector env with a plain dict that holds its size.
    if "num_envs" in context and not isinstance(context, EnvContext):
        return gym.make_vec(source, vectorization_mode="vector_entry_point", **context)
    return gym.make(source, **context)
