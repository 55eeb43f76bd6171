"""Finds masks in Tianshou's kinds of vector env."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from gymnasium import Space, spaces
from gymnasium.utils import EzPickle
from tianshou.env.worker import DummyEnvWorker

from rl_bridges import SpaceError
from rl_bridges.bridge.mask_sources import MASKS, Probe, method_of, needs_no_argument
from tianshou_ext._sub_envs import boxed_observations, layers, workers_of
from tianshou_ext.pool.venv import EnvPoolVectorEnv


def probe_of(venv: Any, is_guessing: bool) -> Probe:
    def first_info() -> Any:
        if not isinstance(inner := layers(venv)[-1], EnvPoolVectorEnv):
            with boxed_observations(workers_of(venv)):
                return venv.reset([0])[1][0]
        # A copy, so that the episodes stay as their seeds make them.
        probe = copy.deepcopy(inner)
        info = probe.reset([0])[1][0]
        probe.close()
        return info

    def method(name: str) -> Callable[[], Any] | None:
        is_there = needs_no_argument(sub_env_method(venv, 0, name, not is_guessing))
        return (lambda: sub_env_method(venv, 0, name)()) if is_there else None

    return Probe(functools.cache(first_info), method)


def sub_env_method(venv: Any, env: int, name: str, looks_deeper: bool = True) -> Any:
    """None if there is none. Tianshou cannot call into another process, so there it is a copy's.

    Pickling a wrapped env can fail and end its process, so only a name that the user gave `looks_deeper`.
    """
    if not (workers := workers_of(venv)):
        return None
    if isinstance(worker := workers[env], DummyEnvWorker):
        return method_of(worker.env, name)
    try:
        found = worker.get_env_attr(name)
        if found is None and looks_deeper:
            found = method_of(worker.get_env_attr("env"), name)
    except EOFError as error:
        raise _out_of_reach(name, "pickling this one has ended its process") from error
    if callable(found) and not _pickles_whole(owner := getattr(found, "__self__", None)):
        raise _out_of_reach(name, f"that of {type(owner).__name__} may lack its state")
    return found if callable(found) else None


def _out_of_reach(name: str, reason: str) -> SpaceError:
    return SpaceError(
        f"{name}() cannot be called in another process: Tianshou only sends a pickle of the env, and "
        f"{reason}. Put the mask into the info, or use DummyVectorEnv."
    )


def _pickles_whole(env: Any) -> bool:
    while env is not None:
        if isinstance(env, EzPickle) or any(
            getattr(type(env), hook) is not getattr(object, hook)
            for hook in ("__getstate__", "__reduce__", "__reduce_ex__")
        ):
            return False
        env = vars(env).get("env")
    return True


def is_petting_zoo(venv: Any) -> bool:
    """Whether the sub-envs are in Tianshou's PettingZooEnv, whose observations are not of its space."""
    if not (workers := workers_of(venv)):
        return False
    if isinstance(workers[0], DummyEnvWorker):
        return isinstance(getattr(workers[0].env, "agent_idx", None), dict)
    return isinstance(workers[0].get_env_attr("agent_idx"), dict)


def has_petting_zoo_mask(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and MASKS in space.spaces


def petting_zoo_space(space: Any) -> Space:
    """The wrapper passes on nothing else beside a mask."""
    return (
        spaces.Dict({key: space[key] for key in (MASKS, "observation")})
        if has_petting_zoo_mask(space)
        else space
    )


def from_petting_zoo(row: dict[str, Any], space: Space) -> Any:
    return {MASKS: row["mask"], "observation": row["obs"]} if has_petting_zoo_mask(space) else row["obs"]
