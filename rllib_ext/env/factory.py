"""Encodes inside each env, because RLlib's runner mangles ragged values before any connector sees them."""

import copy
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_bridges import SpaceError
from rl_bridges._petting_zoo import is_raw_petting_zoo
from rl_bridges.bridge.masking.referee import Referee
from rl_bridges.nests import batch_of_one
from rl_bridges.spaces.registry import carrying
from rllib_ext._upstream import registered_env_creator
from rllib_ext.env.masks import (
    ADVICE,
    FirstReset,
    WithMasks,
    agent_info,
    agent_method,
    probe_of,
    probes_of_agents,
)
from rllib_ext.env.stages import stages_for
from rllib_ext.search import is_grid
from rllib_ext.settings import SEARCHED, Settings

_FIRST_MASKS = "_first_masks"


class EncodedEnv(gym.Wrapper):
    def __init__(self, env: gym.Env, settings: Settings, shared: dict[str, Any]) -> None:
        """The first sub-env leaves its masks in `shared`, so that the others need no early reset."""
        own_spaces, first_reset = {None: (env.observation_space, env.action_space)}, FirstReset(env)
        probe = probe_of(env, dict if _FIRST_MASKS in shared else first_reset.info)
        if outside := shared.get(_FIRST_MASKS):
            probe = outside.as_probe()
        encoding, actions = stages_for(settings, own_spaces, {None: probe})[None]
        shared[_FIRST_MASKS] = encoding.outside
        super().__init__(WithMasks(env, first_reset, encoding.outside))
        self.encoding, self.actions = encoding, actions
        self.observation_space, self.action_space = self.encoding.space(), self.actions.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.encoding(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(self.actions(action))
        return self.encoding(observation), *rest


def _of_the_inner_env(name: str) -> Any:
    """For what MultiAgentEnv defines itself, and so `__getattr__` never sees."""
    return property(lambda self: getattr(self.env.unwrapped, name))


class EncodedMultiAgentEnv(MultiAgentEnv):
    """No gymnasium.Wrapper, since RLlib reads a multi-agent env's spaces from `.unwrapped`.

    Callbacks reach for the user's env through `.unwrapped` too, so all other attributes are that env's.
    """

    agents = _of_the_inner_env("agents")
    metadata = _of_the_inner_env("metadata")
    render_mode = _of_the_inner_env("render_mode")
    np_random = _of_the_inner_env("np_random")
    np_random_seed = _of_the_inner_env("np_random_seed")

    def __init__(self, env: Any, settings: Settings) -> None:
        inner = env.unwrapped
        agents = list(
            inner.observation_spaces or inner.possible_agents or inner.agents or inner.observation_space
        )
        own_spaces = {a: (inner.get_observation_space(a), inner.get_action_space(a)) for a in agents}
        first_reset = FirstReset(env)
        stages = stages_for(settings, own_spaces, probes_of_agents(env, agents, first_reset.info))
        encodings = {agent: own.encoding for agent, own in stages.items()}
        actions = {agent: own.actions for agent, own in stages.items()}
        referees = {agent: Referee(own.plan, 1, ADVICE) for agent, own in encodings.items() if own.plan}
        observation_spaces = {agent: encoding.space() for agent, encoding in encodings.items()}
        action_spaces = {agent: one.space for agent, one in actions.items()}
        self.__dict__.update(
            env=env,
            spec=None,
            _reset=first_reset,
            _encodings=encodings,
            _action_maps=actions,
            _referees=referees,
            _agent_ids=set(inner.possible_agents or agents),
            observation_spaces=observation_spaces,
            action_spaces=action_spaces,
            observation_space=gym.spaces.Dict(observation_spaces),
            action_space=gym.spaces.Dict(action_spaces),
        )

    @property
    def possible_agents(self) -> list[Any]:
        return self.env.unwrapped.possible_agents or list(self._encodings)

    def get_action_space(self, agent_id: Any) -> gym.Space:
        """RLlib's check of the env, and its random actions, sample from this."""
        space, referee = self.action_spaces[agent_id], self._referees.get(agent_id)
        return referee.sampling_legally(space, 0) if referee else space

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env.unwrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            self.__dict__[name] = value
        else:
            setattr(self.env.unwrapped, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.env.unwrapped, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = self._reset(seed, options)
        return self._encoded(observations, infos, ()), infos

    def step(self, action_dict: dict[Any, Any]) -> Any:
        for agent in self._referees.keys() & action_dict.keys():
            with _naming(agent, "action"):
                self._referees[agent].check(batch_of_one(action_dict[agent]))
        maps = self._action_maps
        actions = {agent: maps[agent](act) if agent in maps else act for agent, act in action_dict.items()}
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        ended = [agent for flags in (terminated, truncated) for agent, flag in flags.items() if flag]
        return self._encoded(observations, infos, ended), rewards, terminated, truncated, infos

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _encoded(self, observations: dict[Any, Any], infos: Any, ended: Container[Any]) -> dict[Any, Any]:
        encoded = {}
        for agent, observation in observations.items():
            with _naming(agent, "observation"):
                encoding, has_ended = self._encodings[agent], agent in ended or "__all__" in ended
                if encoding.outside:
                    info, call = agent_info(self.env, infos, agent), partial(self._call, agent)
                    observation = encoding.outside.with_masks(observation, info, call, has_ended)
                encoded[agent] = encoding(observation)
                if encoding.plan:
                    self._referees[agent].note(batch_of_one(encoded[agent]), ended=has_ended)
        return encoded

    def _call(self, agent: Any, name: str) -> Any:
        return agent_method(self.env, agent, name)()  # type: ignore[misc]


@contextmanager
def _naming(agent: Any, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"(in the {subject} of agent {agent!r})")
        raise


class EnvFactory:
    """Stands in `config.env`, which must be a name or a class. Calling a subclass gives an encoded env."""

    source: ClassVar[Any]
    settings: ClassVar[Settings]

    def __new__(cls, context: Any = None) -> Any:
        context = {} if context is None else context
        settings, shared = (
            cls.settings.of_trial(context),
            vars(context) if isinstance(context, EnvContext) else {},
        )
        source = _looked_up(cls.source, context) if isinstance(cls.source, str) else cls.source
        if cls.settings.searched:
            context = copy.copy(context)
            del context[SEARCHED]
        with carrying(settings.registrations):
            env = _make_by_id(source, context) if isinstance(source, str) else source(context)
        if is_raw_petting_zoo(env):
            raise SpaceError(
                "RLlib cannot step a PettingZoo env itself. Wrap it in PettingZooEnv, or a parallel one in "
                "ParallelPettingZooEnv, from ray.rllib.env.wrappers.pettingzoo_env."
            )
        if isinstance(env, gym.vector.VectorEnv):
            return env  # encoded as a whole, once the runner holds it
        if isinstance(getattr(env, "unwrapped", None), MultiAgentEnv):
            return EncodedMultiAgentEnv(env, settings)
        return EncodedEnv(env, settings, shared)


def encoded_env_class(env: Any, settings: Settings) -> Any:
    if is_grid(env):
        return {"grid_search": [encoded_env_class(one, settings) for one in env["grid_search"]]}
    if not (isinstance(env, str) or callable(env)):
        raise TypeError(f"use_spaces takes an env class, a name or a tune.grid_search of them, found {env!r}")
    source = env.source if isinstance(env, type) and issubclass(env, EnvFactory) else env
    # Tune and RLlib put the class's name into the names of trials and folders.
    name = source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
    stored = source if isinstance(source, str | type) else staticmethod(source)
    return type(name, (EnvFactory,), {"source": stored, "settings": settings})


def _looked_up(name: str, context: Any) -> Any:
    """Tune's creator of that name, or else the name as a Gymnasium id.

    The process of an async sub-env cannot ask Ray, and if spawned has neither registry. The runner makes one
    env before it starts those, so what it finds then goes to them with the context.
    """
    found = vars(context).setdefault("_looked_up", {}) if isinstance(context, EnvContext) else {}
    if name not in found:
        found[name] = registered_env_creator(name), gym.registry.get(name)
    creator, spec = found[name]
    if spec is not None:
        gym.registry.setdefault(name, spec)
    return creator or name


def _make_by_id(env_id: str, context: Any) -> Any:
    # RLlib asks for a whole vector env with a plain dict that holds its size.
    if "num_envs" in context and not isinstance(context, EnvContext):
        return gym.make_vec(env_id, vectorization_mode="vector_entry_point", **context)
    return gym.make(env_id, **context)
