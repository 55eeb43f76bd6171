"""Finds masks in Tianshou's kinds of vector env."""

import functools
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from gymnasium.envs.registration import load_env_creator
from gymnasium.utils import EzPickle
from tianshou.env.worker import DummyEnvWorker

from rl_bridges import SpaceError
from rl_bridges.bridge.masking.sources import (
    ActionMask,
    Probe,
    in_info,
    method_of,
    needs_no_argument,
    row_of_infos,
    sources_in,
    usual_source_in,
)
from rl_bridges.pool.pool import Pool
from tianshou_ext._sub_envs import boxed_observations, layers, workers_of
from tianshou_ext.pool.venv import EnvPoolVectorEnv
from tianshou_ext.spaces.kept_reset import first_reset_of


def probe_of(venv: Any, action_mask: ActionMask) -> Probe:
    is_guessing = action_mask is None or action_mask is True

    @functools.cache
    def first() -> tuple[Any, Any]:
        if isinstance(inner := layers(venv)[-1], EnvPoolVectorEnv):
            recipe = inner.pool.recipe
            with closing(Pool(replace(recipe, seeds=recipe.seeds[:1], batch_size=1))) as pool:
                observation, info = (row_of_infos(stacked, 0) for stacked in pool.reset())
        else:
            observation, info = first_reset_of(workers[0]) if (workers := workers_of(venv)) else (None, {})
        sources = sources_in(action_mask).values()
        if is_guessing and (action_mask is None or usual_source_in(info)):
            return observation, info
        if sources and all(in_info(info, one) is not None for one in sources if one.kind == "info"):
            return observation, info
        # The user says that there is a mask, so the vector env or a wrapper must add it.
        with boxed_observations(workers_of(venv)):
            return observation, venv.reset([0])[1][0]

    def method(name: str) -> Callable[[], Any] | None:
        is_there = needs_no_argument(sub_env_method(venv, 0, name, not is_guessing or _class_has(venv, name)))
        return (lambda: sub_env_method(venv, 0, name)()) if is_there else None

    return Probe(lambda: first()[1], method, lambda: first()[0])


def _class_has(venv: Any, name: str) -> bool:
    """For an env in another process, behind the wrappers of `gym.make`."""
    workers = workers_of(venv)
    if not workers or isinstance(workers[0], DummyEnvWorker):
        return False
    maker = getattr(workers[0].get_env_attr("spec"), "entry_point", None)
    method = getattr(load_env_creator(maker) if isinstance(maker, str) else maker, name, None)
    return callable(method) and needs_no_argument(functools.partial(method, None))


def sub_env_method(venv: Any, env: int, name: str, looks_deeper: bool = True) -> Any:
    """Gives the method, or None. Tianshou cannot call into another process, so there it is a copy's.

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
    """Tells whether the sub-envs are in Tianshou's PettingZooEnv."""
    if not (workers := workers_of(venv)):
        return False
    if isinstance(workers[0], DummyEnvWorker):
        return isinstance(getattr(workers[0].env, "agent_idx", None), dict)
    return isinstance(workers[0].get_env_attr("agent_idx"), dict)
