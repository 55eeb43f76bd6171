"""Turns the command line's TARGET into an env factory. The importing happens in a child process."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import gymnasium as gym

from rl_bridges.bridge.settings import Settings, settings_of
from rl_bridges.doctor.sandbox.process import Failure
from rl_bridges.players.as_env import GameAsEnv
from rl_bridges.players.pool_games import PoolGames
from rl_bridges.pool.recipe import has_many_players

# Gymnasium 1.x knows a package's ids only after that package is imported.
_PACKAGE_BY_ID_PREFIX = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}
_POOL_SIZE = 2


class UsageError(Exception):
    """The command line asks for something that cannot be run."""

    @classmethod
    def from_failure(cls, failure: Failure) -> Self:
        own = f"raised {cls.__name__}: "
        return cls(failure.cause.removeprefix(own) if failure.cause.startswith(own) else str(failure))


@dataclass(frozen=True)
class NamedEnv:
    """Builds the env that a Gymnasium id, `module:factory`, `file.py:factory` or `envpool:Task` names."""

    text: str
    may_be_space: bool = False

    def __call__(self) -> Any:
        return self.load_in_worker()()

    def load_in_worker(self) -> Callable[[], Any]:
        source, _, name = self.text.rpartition(":")
        if source == "envpool":
            return _pool_factory(name)
        if not source:
            if name.endswith(".py"):
                raise UsageError(f"Name the factory too, as in {name}:make_env")
            return _registered_factory(name)
        module = _imported(source)
        try:
            factory: Any = reduce(getattr, name.split("."), module)
        except AttributeError:
            if name.isidentifier() and name not in gym.registry:
                raise UsageError(f"{source} has no attribute {name!r}") from None
            return _registered_factory(name)  # Gymnasium's own form, module:Id-v0
        if not callable(factory) and not (self.may_be_space and isinstance(factory, gym.Space)):
            raise UsageError(f"{self.text} is a {type(factory).__name__}, not a function that builds an env")
        return factory


@dataclass(frozen=True)
class NamedKeywords:
    """Stands for the dict of `use_spaces`'s keywords that `module:NAME` or `file.py:NAME` names."""

    text: str

    def load_in_worker(self) -> Settings:
        source, _, name = self.text.rpartition(":")
        if not source or not hasattr(module := _imported(source), name):
            raise UsageError(f"--spaces: expected FILE.py:NAME or module:NAME of a dict, found {self.text}")
        try:
            return settings_of(getattr(module, name))
        except (TypeError, ValueError) as error:
            raise UsageError(f"--spaces {self.text}: {error}") from None


def _imported(source: str) -> ModuleType:
    return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)


def _registered_factory(env_id: str) -> Callable[[], Any]:
    for prefix, package in _PACKAGE_BY_ID_PREFIX.items():
        if env_id.startswith(prefix):
            _import_module(package)
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    try:
        spec = max(versions, key=lambda spec: spec.version or 0) if versions else gym.spec(env_id)
    except gym.error.Error as error:
        raise UsageError(f"{error} If a package registers it, write package:{env_id}") from None
    if isinstance(spec.entry_point, str):  # a missing simulator is no fault of the env
        gym.envs.registration.load_env_creator(spec.entry_point)
    # Gymnasium's passive checker would raise at the first fault, and hide the rest.
    return partial(gym.make, spec, disable_env_checker=True)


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


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # as `python -m` does; an installed command does not
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {name}: {error}") from None


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(file.stem, file.resolve())
    if not file.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"There is no file {file}")
    sys.path[:0] = [str(file.resolve().parent), os.getcwd()]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    spec.loader.exec_module(module)
    return module
