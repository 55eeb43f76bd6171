"""Tells what kind of env a name or a function stands for, and builds it."""

import copy
import string
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from rl_bridges._petting_zoo import is_raw_petting_zoo
from rl_bridges.bridge.builder import Agent
from rl_bridges.bridge.masking.sources import Probe, method_of, needs_no_argument
from rl_bridges.players.setup import Setup
from rl_bridges.pool.pool import Pool
from rl_bridges.pool.recipe import has_many_players
from rl_bridges.pool.vector import rows_of
from rl_bridges.spaces.errors import brief
from rl_bridges.spaces.nodes.converted import UnknownNode
from rl_bridges.spaces.tree import compile_space
from rl_bridges.tasks.named import env_named, from_anywhere
from rl_bridges.tasks.one_lane import OneLane, is_vector

_LONGEST_STRING = 1024


@dataclass(frozen=True)
class Task:
    env: Any
    """It is an EnvPool task, or a function that builds one env, as `Setup` takes it."""
    is_game: bool
    is_vector: bool = False
    has_strings: bool = False

    @property
    def is_pool(self) -> bool:
        return isinstance(self.env, str)

    @property
    def seat_count(self) -> int:
        with closing(Setup(self.env).games(1)) as games:
            return len(games.rules.seats)

    def specs(self, build: Any) -> Any:
        """Gives `build(agents)`, while an env is there to be asked for its masks."""
        if self.is_game:
            with closing((setup := Setup(self.env)).probe()) as table:
                return build(setup.agents(table))
        with closing(Pool.make(self.env, 1, 0) if self.is_pool else self.env()) as env:
            if self.is_pool:
                obs, info = (rows_of(columns, 0) for columns in env.reset())
            else:
                obs, info = env.reset(seed=0)

            def method(name: str) -> Any:
                return found if needs_no_argument(found := method_of(env, name)) else None

            probe = Probe(lambda: info, (lambda name: None) if self.is_pool else method, lambda: obs)
            return build({None: Agent(env.observation_space, env.action_space, probe)})


def task_of(env: Any) -> Task:
    """Takes a TARGET of the command line, or a function that builds an env."""
    if isinstance(env, str) and isinstance(found := env_named(env := from_anywhere(env)), str):
        return Task(found, has_many_players(found))
    if not isinstance(env, str) and (not callable(env) or is_raw_petting_zoo(env)):
        raise TypeError(f"env: expected a name, or a function that builds an env, found {brief(env)}")
    with closing(built := make_env(env)):
        inner = built.env if (has_strings := isinstance(built, _WithText)) else built
        return Task(
            partial(make_env, env), is_raw_petting_zoo(built), isinstance(inner, OneLane), has_strings
        )


def make_env(source: Any, context: Any = None) -> Any:
    """Builds one env. RLlib passes a `context`. A name is looked up here, so any process can do that."""
    env = (env_named(source) if isinstance(source, str) else source)()
    if is_raw_petting_zoo(env):
        return env
    if not (isinstance(env := OneLane(env) if is_vector(env) else env, gym.Env)):
        raise TypeError(f"expected a Gymnasium or a PettingZoo env from {brief(source)}, found {brief(env)}")
    space = _with_text(env.observation_space)
    return env if space is env.observation_space else _WithText(env, space)


class _WithText(gym.Wrapper):
    """Changes no value. It declares a space of strings that the codec does not know as a Text."""

    def __init__(self, env: gym.Env, space: gym.Space) -> None:
        super().__init__(env)
        self.observation_space = space


def _with_text(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        parts = {key: _with_text(part) for key, part in space.items()}
        if any(part is not space[key] for key, part in parts.items()):
            (space := copy.copy(space)).spaces = parts
    elif getattr(space.dtype, "kind", None) == "U" and isinstance(compile_space(space), UnknownNode):
        return spaces.Text(_LONGEST_STRING, min_length=0, charset=string.printable)
    return space
