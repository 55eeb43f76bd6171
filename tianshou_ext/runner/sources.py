"""Gives the collector its steps: from a pool, read in columns, or from any other Tianshou vector env."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from tianshou import env as stock
from tianshou.env.worker import DummyEnvWorker

from rl_bridges.pool.recipe import is_raw_pool
from tianshou_ext._columns import Columns, concatenate, from_rows, take
from tianshou_ext._sub_envs import known_observation_space, layers, replacing, workers_of
from tianshou_ext.pool.venv import EnvPoolVectorEnv
from tianshou_ext.spaces.normalize import VectorEnvNormObs, normalized
from tianshou_ext.spaces.venv import SpacesVectorEnv


class PoolSource:
    """Reads the pool below the adapter and our wrappers, and applies those itself."""

    layout_is_fixed = True
    can_hang = False
    """It tells whether an interrupt could end a wait. It cannot get into EnvPool's C++."""

    def __init__(
        self,
        env: Any,
        adapter: EnvPoolVectorEnv,
        normalizers: list[stock.VectorEnvNormObs],
        spaces: SpacesVectorEnv | None,
    ) -> None:
        self.env = env
        self.adapter = adapter
        self._pool = adapter.pool
        self._normalizers, self._spaces = normalizers, spaces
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
        if options and self._spaces is not None:
            self._spaces.seed_action_spaces(options.get("seed"), ids)
        return self._observed(obs, info, ids), info

    def recover(self, options: dict[str, Any]) -> tuple[Any, Any]:
        """Starts all envs again after a failure."""
        return self.reset(None, options)

    def send(self, actions: Any, ids: np.ndarray) -> Any:
        """Starts the step, or raises and leaves the envs as they were."""
        if self._spaces is not None:
            actions = self._spaces.env_actions(actions, ids)
        return self._pool.send(actions, ids)

    def receive(self, ticket: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self._pool.receive(ticket)
        return (
            self._observed(obs, info, ticket.ids, terminated | truncated, reward),
            reward,
            terminated,
            truncated,
            info,
        )

    def columns(self, obs: Any) -> Columns:
        return obs

    def _observed(self, obs: Any, info: Any, ids: Any, ended: Any = None, rewards: Any = None) -> Any:
        if self._spaces is not None:
            obs = self._spaces.observed_columns(obs, info, ids, ended, rewards)
        for wrapper in self._normalizers:
            obs = normalized(wrapper, obs)
        return obs

    def discard(self, ticket: Any) -> None:
        self._pool.receive(ticket)

    def render(self) -> None:
        self.adapter.render()


class VectorEnvSource:
    """Steps an env through its public methods. An async one is stepped in lockstep."""

    is_atari = False
    layout_is_fixed = False
    can_hang = True

    def __init__(self, env: Any) -> None:
        self.env = env
        self.lanes = [np.arange(len(env))]
        self._observation_space = known_observation_space(env)
        self._retyped: frozenset[tuple[str, ...]] = frozenset()
        self._next_pass: tuple[Any, Any] | None = None
        self._is_out_of_step = False

    def check_idle(self) -> None:
        """Tianshou's own envs check this as they step."""

    def reset(self, ids: np.ndarray | None, options: dict[str, Any]) -> tuple[Any, Any]:
        self._next_pass = None
        obs, info = self._call(self.env.reset, **({} if ids is None else {"env_id": ids}), **options)
        return copy.copy(obs), info

    def recover(self, options: dict[str, Any]) -> tuple[Any, Any]:
        """Starts all envs again after a failure, unless they have done so themselves."""
        if (first := self._next_pass) is None:
            return self.reset(None, options)
        # Through the wrappers, which have not seen it yet.
        with replacing(layers(self.env)[-1], "reset", lambda *args, **kwargs: first):
            return self.reset(None, options)

    def send(self, actions: Any, ids: np.ndarray) -> Any:
        return actions, ids

    def receive(self, ticket: Any) -> tuple[Any, ...]:
        obs, *rest = self._call(self._step_all if self.env.is_async else self.env.step, *ticket)
        # A wrapper may write its next observations into the same array.
        return copy.copy(obs), *rest

    def columns(self, obs: Any) -> Columns:
        return self._typed(from_rows(obs), self._observation_space, ())

    def discard(self, ticket: Any) -> None:
        """The step happens in `receive`, so nothing is in flight."""

    def render(self) -> None:
        self.env.render()

    def _typed(self, obs: Columns, space: Any, path: tuple[str, ...]) -> Columns:
        """An env may write a float Box's zero as `[0]`. That part then has the space's dtype for good."""
        if type(obs) is dict and isinstance(space, spaces.Dict):
            return {key: self._typed(part, space.get(key), (*path, key)) for key, part in obs.items()}
        if type(obs) is not np.ndarray or not isinstance(space, spaces.Box) or obs.dtype == space.dtype:
            return obs
        if obs.dtype.kind in "biu" and space.low.dtype.kind == "f" and obs.shape[1:] == space.shape:
            self._retyped |= {path}
        return obs.astype(space.dtype) if path in self._retyped else obs

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An env over a data set ends a pass by resetting itself and raising StopIteration.

        The result of that reset is kept, since a second one would skip a sample in each env.
        """
        if self._is_out_of_step:
            raise RuntimeError(
                "A second Ctrl-C left answers of these envs' processes unread, which later steps would take "
                "for their own. Make new envs."
            )
        base, first_observations = layers(self.env)[-1], []
        reset = base.reset

        def noting(*args: Any, **kwargs: Any) -> Any:
            result = reset(*args, **kwargs)
            if (args[0] if args else kwargs.get("env_id")) is None:
                first_observations.append(result)
            return result

        try:
            if type(base).reset is stock.BaseVectorEnv.reset and type(base).step is stock.BaseVectorEnv.step:
                return method(*args, **kwargs)
            with replacing(base, "reset", noting):
                return method(*args, **kwargs)
        except StopIteration:
            self._next_pass = first_observations[-1] if first_observations else None
            raise
        except KeyboardInterrupt:
            self._is_out_of_step = not all(isinstance(one, DummyEnvWorker) for one in workers_of(self.env))
            raise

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
    spaces = None
    if type(inner) is SpacesVectorEnv and not _is_patched(inner):
        spaces, inner = inner, inner.venv
    if is_raw_pool(inner):
        return PoolSource(env, EnvPoolVectorEnv(inner), normalizers, spaces)
    if type(inner) is EnvPoolVectorEnv and not _is_patched(inner):
        return PoolSource(env, inner, normalizers, spaces)
    if is_raw_pool(layers(inner)[-1]):
        raise TypeError(
            f"{type(env).__name__} wraps a raw pool, whose resets and infos are not those of a Tianshou env. "
            "Wrap EnvPoolVectorEnv(pool) instead."
        )
    return VectorEnvSource(env)


def _is_patched(env: object) -> bool:
    return not vars(env).keys().isdisjoint(("step", "reset"))
