"""Where the collector's steps come from: a pool, read in columns, or any other Tianshou vector env."""

import copy
from typing import Any

import numpy as np
from tianshou import env as stock

from rl_bridges.pool.recipe import is_raw_pool
from tianshou_ext._columns import concatenate, take
from tianshou_ext.normalize import VectorEnvNormObs, normalized
from tianshou_ext.venv import EnvPoolVectorEnv


class PoolSource:
    """Reads the pool below the adapter and its normalising wrappers, and applies those itself."""

    layout_is_fixed = True

    def __init__(
        self, env: Any, adapter: EnvPoolVectorEnv, normalizers: list[stock.VectorEnvNormObs]
    ) -> None:
        self.env = env
        self.adapter = adapter
        self._pool = adapter.pool
        self._normalizers = normalizers
        self.is_atari = self._pool.recipe.family == "atari"

    @property
    def lanes(self) -> list[np.ndarray]:
        return self._pool.lanes

    def check_idle(self) -> None:
        self._pool.check_usable()
        if waiting := self.adapter.waiting_id:
            raise RuntimeError(f"Envs {waiting} were stepped outside this collector. Call reset_env().")

    def reset(self, ids: np.ndarray | None, options: dict[str, Any]) -> tuple[Any, Any]:
        obs, info = self.adapter.reset_columns(ids, **options)
        for wrapper in self._normalizers:
            obs = normalized(wrapper, obs)
        return obs, info

    def send(self, actions: Any, ids: np.ndarray) -> Any:
        """Either raises and leaves the envs as they were, or starts the step."""
        return self._pool.send(actions, ids)

    def receive(self, ticket: Any) -> tuple[Any, ...]:
        step = self._pool.receive(ticket)
        for wrapper in self._normalizers:
            step = step._replace(obs=normalized(wrapper, step.obs))
        return step

    def discard(self, ticket: Any) -> None:
        self._pool.receive(ticket)

    def render(self) -> None:
        self.adapter.render()


class VectorEnvSource:
    """Steps an env through its public methods. An async one is stepped in lockstep."""

    is_atari = False
    layout_is_fixed = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.lanes = [np.arange(len(env))]

    def check_idle(self) -> None:
        """Tianshou's own envs check this as they step."""

    def reset(self, ids: np.ndarray | None, options: dict[str, Any]) -> tuple[Any, Any]:
        obs, info = self.env.reset(**options) if ids is None else self.env.reset(env_id=ids, **options)
        return copy.copy(obs), info

    def send(self, actions: Any, ids: np.ndarray) -> Any:
        return actions, ids

    def receive(self, ticket: Any) -> tuple[Any, ...]:
        actions, ids = ticket
        obs, *rest = self._step_all(actions, ids) if self.env.is_async else self.env.step(actions, ids)
        # A wrapper may write its next observations into the same array.
        return copy.copy(obs), *rest

    def discard(self, ticket: Any) -> None:
        """The step happens in `receive`, so nothing is in flight."""

    def render(self) -> None:
        self.env.render()

    def _step_all(self, actions: Any, ids: np.ndarray) -> list[Any]:
        results = [self.env.step(actions, ids)]
        while sum(len(result[1]) for result in results) < len(ids):
            results.append(self.env.step(None))
        fields = [concatenate(list(parts)) for parts in zip(*results, strict=True)]
        # The collector's ids are always ascending.
        order = np.argsort([info["env_id"] for info in fields[-1]])
        return [take(field, order) for field in fields]


Source = PoolSource | VectorEnvSource


def source_for(env: Any) -> Source:
    """Subclasses and other wrappers may change what a step returns, so they are stepped as any other env."""
    inner = env
    normalizers: list[stock.VectorEnvNormObs] = []
    while type(inner) in (VectorEnvNormObs, stock.VectorEnvNormObs) and not _is_patched(inner):
        normalizers.insert(0, inner)
        inner = inner.venv
    if is_raw_pool(inner):
        return PoolSource(env, EnvPoolVectorEnv(inner), normalizers)
    if type(inner) is EnvPoolVectorEnv and not _is_patched(inner):
        return PoolSource(env, inner, normalizers)
    while isinstance(inner, stock.VectorEnvWrapper):
        inner = inner.venv
    if is_raw_pool(inner):
        raise TypeError(
            f"{type(env).__name__} wraps a raw pool, whose resets and infos are not those of a Tianshou env. "
            "Wrap EnvPoolVectorEnv(pool) instead."
        )
    return VectorEnvSource(env)


def _is_patched(env: object) -> bool:
    return not vars(env).keys().isdisjoint(("step", "reset"))
