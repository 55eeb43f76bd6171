"""Reaches what Tianshou's vector envs hide: their sub-envs' own spaces and observations."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gymnasium import Space
from tianshou.env import BaseVectorEnv, VectorEnvWrapper
from tianshou.env.worker import DummyEnvWorker

_BOX = "observation"


class ForwardsAsyncState:
    """Passes these on for a wrapper. Tianshou's own do not, so its AsyncCollector fails on them."""

    venv: Any

    def __getattr__(self, name: str) -> Any:
        if name in ("waiting_id", "ready_id", "env_num", "wait_num", "timeout", "is_closed"):
            return getattr(self.venv, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def is_vector_env(candidate: object) -> bool:
    return all(hasattr(candidate, name) for name in ("__len__", "is_async", "reset", "step"))


def layers(venv: Any) -> list[Any]:
    """Gives `venv` and all that it wraps, outermost first."""
    return [venv, *layers(venv.venv)] if isinstance(venv, VectorEnvWrapper) else [venv]


def workers_of(venv: Any) -> list[Any]:
    return getattr(layers(venv)[-1], "workers", [])


def sub_env_spaces(venv: Any, name: str) -> list[Space]:
    """DummyVectorEnv reports the spaces of the unwrapped envs. These are the ones that its steps follow."""
    stock = (BaseVectorEnv.get_env_attr, VectorEnvWrapper.get_env_attr)
    workers = workers_of(venv)
    is_stock = all(getattr(type(layer), "get_env_attr", None) in stock for layer in layers(venv))
    if is_stock and workers and all(isinstance(worker, DummyEnvWorker) for worker in workers):
        return [getattr(worker.env, name) for worker in workers]
    spaces = getattr(venv, name)
    return [spaces] * len(venv) if isinstance(spaces, Space) else list(spaces)


def known_observation_space(venv: Any) -> Space | None:
    """Gives the space, or None: a user's own vector env need not have one."""
    try:
        return sub_env_spaces(venv, "observation_space")[0]
    except (AttributeError, NotImplementedError, TypeError):
        return None


@contextmanager
def replacing(instance: Any, name: str, method: Any) -> Iterator[None]:
    earlier = vars(instance).get(name)
    setattr(instance, name, method)
    try:
        yield
    finally:
        if earlier is None:
            delattr(instance, name)
        else:
            setattr(instance, name, earlier)


@contextmanager
def boxed_observations(workers: list[Any]) -> Iterator[None]:
    """Inside, each observation comes in a dict of its own, for `unboxed`.

    Tianshou passes dicts through. It refuses tuples, and stacks lists and strings into one array if it can.
    """

    def boxing(receive: Any) -> Any:
        def boxed() -> tuple[Any, ...]:
            observation, *rest = receive()
            return {_BOX: observation}, *rest

        return boxed

    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(replacing(worker, "recv", boxing(worker.recv)))
        yield


def unboxed(rows: Any) -> list[Any]:
    return [row[_BOX] for row in rows]
