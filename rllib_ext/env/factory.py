"""Wraps each env as it is made, because RLlib mangles ragged values before any connector sees them."""

import copy
from typing import Any, ClassVar

import gymnasium as gym
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_bridges import SpaceError
from rl_bridges._petting_zoo import is_raw_petting_zoo
from rl_bridges.spaces.registry import carrying
from rllib_ext._upstream import registered_env_creator
from rllib_ext.env.multi_agent import EncodedMultiAgentEnv
from rllib_ext.env.single import EncodedEnv
from rllib_ext.search import is_grid
from rllib_ext.settings import SEARCHED, Settings


class EnvFactory:
    """Stands in `config.env`, which must be a name or a class. Calling a subclass gives an encoded env."""

    source: ClassVar[Any]
    settings: ClassVar[Settings]

    def __new__(cls, context: Any = None) -> Any:
        context = {} if context is None else context
        settings = cls.settings.of_trial(context)
        shared = vars(context) if isinstance(context, EnvContext) else {}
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
    """Gives Tune's creator of that name, or else the name as a Gymnasium id.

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
