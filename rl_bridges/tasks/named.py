"""Finds what the command line's TARGET and `--spaces` name."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from rl_bridges.bridge.settings import settings_of
from rl_bridges.pool.recipe import has_many_players

# Gymnasium 1.x knows a package's ids only after that package is imported.
_PACKAGE_BY_ID_PREFIX = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}
_PACKAGES = [Path(__file__).parents[2] / name for name in ("rl_bridges", "rllib_ext", "tianshou_ext")]


class UsageError(ValueError):
    """The command line asks for something that cannot be run."""


@contextmanager
def as_usage_errors() -> Iterator[None]:
    """Before any work begins, our own errors are about the command. Those of an env keep their traceback."""
    try:
        yield
    except (ValueError, TypeError, ImportError) as error:
        origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if not any(origin.is_relative_to(package) for package in _PACKAGES):
            raise
        raise UsageError("\n".join([str(error), *getattr(error, "__notes__", ())])) from error


def env_named(text: str, may_be_space: bool = False) -> Any:
    """Gives an EnvPool task, or a function that builds the env. A bare name is first Gymnasium's."""
    source, _, name = text.rpartition(":")
    if source == "envpool":
        return _pool_task(name)
    if not source:
        if name.endswith(".py"):
            raise UsageError(f"Name the factory too, as in {name}:make_env")
        try:
            return _registered_factory(name)
        except UsageError:
            with suppress(ImportError, UsageError):
                return _pool_task(name)
            raise
    module = _imported(source)
    try:
        factory: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        if name.isidentifier() and name not in gym.registry:
            raise UsageError(f"{source} has no attribute {name!r}") from None
        return _registered_factory(name)  # Gymnasium's own form, module:Id-v0
    if not callable(factory) and not (may_be_space and isinstance(factory, gym.Space)):
        raise UsageError(f"{text} is a {type(factory).__name__}, not a function that builds an env")
    return factory


def keywords_named(text: str) -> dict[str, Any]:
    """Gives the dict of `use_spaces`'s keywords that `module:NAME` or `file.py:NAME` names."""
    source, _, name = text.rpartition(":")
    if not source or not hasattr(module := _imported(source), name):
        raise UsageError(f"--spaces: expected FILE.py:NAME or module:NAME of a dict, found {text}")
    try:
        settings_of(keywords := getattr(module, name))
    except (TypeError, ValueError) as error:
        raise UsageError(f"--spaces {text}: {error}") from None
    return dict(keywords)


def from_anywhere(text: str) -> str:
    """Gives a name that means the same in another folder, if it names a file."""
    source, _, name = text.rpartition(":")
    return f"{Path(source).resolve()}:{name}" if source.endswith(".py") else text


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


def _pool_task(task: str) -> str:
    try:
        has_many_players(task)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return task


def _import_module(name: str) -> ModuleType:
    _look_first_in(os.getcwd())  # as `python -m` does; an installed command does not
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {name}: {error}") from None


def _import_file(file: Path) -> ModuleType:
    if getattr(known := sys.modules.get(file.stem), "__file__", None) == str(file.resolve()):
        return known  # type: ignore[return-value]
    spec = importlib.util.spec_from_file_location(file.stem, file.resolve())
    if not file.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"There is no file {file}")
    _look_first_in(str(file.resolve().parent), os.getcwd())
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        if known is None:
            del sys.modules[file.stem]
        raise
    return module


def _look_first_in(*folders: str) -> None:
    sys.path[:] = [*folders, *(one for one in sys.path if one not in folders)]
