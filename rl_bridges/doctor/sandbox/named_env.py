"""Stands for what the command line names, until a child process imports it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rl_bridges.bridge.settings import Settings, settings_of
from rl_bridges.doctor.sandbox.process import Failure
from rl_bridges.players.as_env import GameAsEnv
from rl_bridges.players.pool_games import PoolGames
from rl_bridges.pool.recipe import has_many_players
from rl_bridges.tasks.named import UsageError, env_named, keywords_named

_POOL_SIZE = 2


def usage_error(failure: Failure) -> UsageError:
    own = f"raised {UsageError.__name__}: "
    return UsageError(failure.cause.removeprefix(own) if failure.cause.startswith(own) else str(failure))


@dataclass(frozen=True)
class NamedEnv:
    """Builds the env that a Gymnasium id, `module:factory`, `file.py:factory` or `envpool:Task` names."""

    text: str
    may_be_space: bool = False

    def __call__(self) -> Any:
        return self.load_in_worker()()

    def load_in_worker(self) -> Callable[[], Any]:
        found = env_named(self.text, self.may_be_space)
        return _pool_factory(found) if isinstance(found, str) else found


@dataclass(frozen=True)
class NamedKeywords:
    """Stands for the dict of `use_spaces`'s keywords that `module:NAME` or `file.py:NAME` names."""

    text: str

    def load_in_worker(self) -> Settings:
        return settings_of(keywords_named(self.text))


def _pool_factory(task: str) -> Callable[[], Any]:
    from rl_bridges.pool import make_vec

    try:
        if has_many_players(task):
            return partial(_pool_game, task)
        make_vec(task, 1).close()
    except ValueError as error:
        raise UsageError(str(error)) from None
    return partial(make_vec, task, _POOL_SIZE)


def _pool_game(task: str) -> GameAsEnv:
    return GameAsEnv(PoolGames(task, 1, False, {}))
