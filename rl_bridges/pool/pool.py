"""Provides the guarded pool that both frameworks' adapters are built on."""

import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from rl_bridges.pool.guards import ActionGuard, IdGuard
from rl_bridges.pool.layout import Layout, State, Step
from rl_bridges.pool.recipe import Recipe
from rl_bridges.pool.rendering import can_open_window, require_opengl
from rl_bridges.pool.seeds import Seed, seeds_by_env
from rl_bridges.pool.shard import Order, Shard
from rl_bridges.spaces.errors import brief_list

_IMPORTING_PROCESS = os.getpid()
_CLOSED = "This pool is closed. Make a new one."
_FORKED = (
    "This pool was made before a fork, and its threads stayed in the parent process. "
    'Make the pool in the process that uses it, or start processes with the "spawn" method.'
)


Method = TypeVar("Method", bound=Callable[..., Any])


def _one_thread_at_a_time(method: Method) -> Method:
    """EnvPool's C++ lets go of the GIL, and crashes or hangs if a second thread comes in."""

    @functools.wraps(method)
    def locked(pool: "Pool", *args: Any, **kwargs: Any) -> Any:
        with pool.lock:
            return method(pool, *args, **kwargs)

    return cast(Method, locked)


class Ticket(NamedTuple):
    """Tracks a step in flight: for each shard, its rows of `ids` (None for all) and its order."""

    ids: np.ndarray
    parts: list[tuple[Shard, np.ndarray | None, Order]]

    def split(self) -> list["Ticket"]:
        return [
            Ticket(self.ids if rows is None else self.ids[rows], [(shard, None, order)])
            for shard, rows, order in self.parts
        ]


class Pool:
    """Steps, resets and reseeds envs in any subset and order, and checks every input.

    EnvPool's own async mode cannot be drained, so an async pool is run as several synchronous ones, one per
    *lane* of at most `batch_size` envs. Lanes simulate at the same time, and each env keeps its own seed, so
    its data does not depend on the split. A copy or an unpickled pool starts again from the same seeds.
    Calls from several threads take turns.
    """

    def __init__(self, recipe: Recipe, raw: Any = None) -> None:
        spec = self.spec = recipe.spec()
        if spec.config.max_num_players > 1:
            raise ValueError(
                f"{recipe.task} is a multi-player task, with one observation per player. Pass its name to "
                "rllib_ext.use_players or tianshou_ext.PlayersVectorEnv.make."
            )
        self.recipe = recipe
        self.config: dict[str, Any] = spec.config._asdict()
        self.num_envs = len(recipe.seeds)
        self.config.update(num_envs=self.num_envs, batch_size=recipe.batch_size)
        self.render_mode: str | None = recipe.options.get("render_mode")
        self._layout = Layout(spec)
        self.observation_space = self._layout.observation_space
        self.action_space = self._layout.action_space
        action = list(spec.action_array_spec.values())[-1]
        self._check_actions = ActionGuard(self.action_space, np.dtype(action.dtype), tuple(action.shape))
        self._check_ids = IdGuard(self.num_envs)

        self.all_ids = np.arange(self.num_envs)
        self.all_ids.flags.writeable = False
        lane_count = -(-self.num_envs // recipe.batch_size)
        self.lanes = np.array_split(self.all_ids, lane_count) if lane_count > 1 else [self.all_ids]
        self._shown_env = int(self._check_ids(recipe.options.get("render_env_id", 0))[0])
        self._checked_ids = {id(ids) for ids in (self.all_ids, *self.lanes)}

        self.lock = threading.RLock()
        # Some families ignore this option. Atari does not, and counts its steps in another way.
        self._step_limit = None if recipe.family == "atari" else recipe.options.get("max_episode_steps")
        self._overdue = np.zeros(self.num_envs, bool)
        """It marks the envs whose episode was ended here, and which the C++ takes for still running."""
        self._refusal: str | None = None
        self._done = np.zeros(self.num_envs, bool)
        self._never_reset = set(range(self.num_envs))
        self._shards: dict[int, Shard] = {}
        self._shard_of = np.full(self.num_envs, -1)
        self._slot_of = np.zeros(self.num_envs, np.int32)
        self._only_shard: Shard | None = None
        if raw is not None and lane_count == 1:
            shard = Shard(raw, self.all_ids)
            shard.drain()
            self._install([shard], recipe.seeds)
        else:
            self.reseed(dict(enumerate(recipe.seeds)))
        _live_pools.add(self)

    @classmethod
    def make(cls, task: str, num_envs: int, seed: Seed = None, **options: Any) -> "Pool":
        return cls(Recipe.for_task(task, num_envs, seed, options))

    @classmethod
    def adopt(cls, raw: Any) -> "Pool":
        """Takes over a pool that EnvPool made. An async one is rebuilt."""
        # After a fork there is no telling whether the raw pool's threads are in this process.
        return cls(Recipe.of_raw_pool(raw), raw if os.getpid() == _IMPORTING_PROCESS else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.recipe,)

    def check_usable(self) -> None:
        if self._refusal is not None:
            raise RuntimeError(self._refusal)

    def ids(self, ids: Any = None) -> np.ndarray:
        """Checks `ids` and returns them as an array. None means every env."""
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        if ids is None:
            return self.all_ids
        return ids if id(ids) in self._checked_ids else self._check_ids(ids)

    @_one_thread_at_a_time
    def step(self, actions: Any, ids: Any = None) -> Step:
        """Rows come in the order of `ids`. A done env discards its action and starts its next episode."""
        return self.receive(self.send(actions, ids))

    @_one_thread_at_a_time
    def send(self, actions: Any, ids: Any = None) -> Ticket:
        """Starts a step and returns at once. Pass the ticket to `receive` before using these envs again."""
        ids = self.ids(ids)
        actions = self._check_actions(actions, len(ids))
        self._check_started(ids, "step")
        return self._dispatch(ids, actions)

    @_one_thread_at_a_time
    def receive(self, ticket: Ticket) -> Step:
        step = self._layout.read(self._gather(ticket))
        if self.render_mode == "human" and self._shown_env in ticket.ids:
            # As in Gymnasium, this mode draws by itself.
            self.render()
        return step

    @_one_thread_at_a_time
    def reset(self, ids: Any = None, seed: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts new episodes. An int `seed` gives env i the seed `seed + i`; a list follows `ids`."""
        ids = self.ids(ids)
        if seed is not None:
            self.reseed(seeds_by_env(seed, ids.tolist()))
        # A forced reset would restart an Atari game after each lost life. One more step is EnvPool's own way
        # to leave a finished episode.
        done = self._done[ids]
        done_count = np.count_nonzero(done)
        if done_count == len(ids):
            state = self._gather(self._dispatch(ids, self._check_actions.placeholder(len(ids))))
        elif done_count == 0:
            state = self._gather(self._dispatch(ids, None))
        else:
            stepped = self._gather(
                self._dispatch(ids[done], self._check_actions.placeholder(int(done_count)))
            )
            forced = self._gather(self._dispatch(ids[~done], None))
            state = _merge([(done, stepped), (~done, forced)], len(ids))
        if self._never_reset:
            self._never_reset.difference_update(ids.tolist())
        return self._layout.read_obs(state), self._layout.read_info(state)

    @_one_thread_at_a_time
    def reseed(self, seeds: Mapping[int, int]) -> None:
        """Replaces these envs by new ones, which need a reset. The others go on undisturbed."""
        self.check_usable()
        shards = []
        for index, lane in enumerate(self.lanes):
            envs = [env for env in lane.tolist() if env in seeds]
            if envs:
                raw = self.recipe.build([seeds[env] for env in envs], **self._thread_options(index))
                shards.append(Shard(raw, np.array(envs)))
        self._install(shards, tuple(seeds.get(env, old) for env, old in enumerate(self.recipe.seeds)))

    @_one_thread_at_a_time
    def render(self, ids: Any = None, /, **options: Any) -> list[np.ndarray | None]:
        """Returns each env's frame, or None if it is not in `ids`. "human" mode shows one and gives none."""
        self.check_usable()
        if self.render_mode is None:
            raise RuntimeError('To render, make the pool with render_mode="rgb_array" or "human".')
        frames: list[np.ndarray | None] = [None] * self.num_envs
        ids = self.ids(ids)
        if self.render_mode == "human":
            if not can_open_window():
                return frames
            ids = self.ids(self._shown_env)
        self._check_started(ids, "render")
        if self.recipe.renders_with_opengl:
            require_opengl(self.recipe.task)
        for shard, rows in self._split(ids):
            envs = ids if rows is None else ids[rows]
            images = shard.render(self._slot_of[envs], **options)
            if images is not None:
                for env, image in zip(envs, images, strict=True):
                    frames[env] = image
        return frames

    @_one_thread_at_a_time
    def close(self, reason: str = _CLOSED) -> None:
        self._refusal = self._refusal or reason
        self._only_shard = None
        while self._shards:
            self._shards.popitem()[1].close()

    def _check_started(self, ids: np.ndarray, verb: str) -> None:
        if self._never_reset and (fresh := self._never_reset.intersection(ids.tolist())):
            raise RuntimeError(
                f"Cannot {verb} envs {brief_list(sorted(fresh))} before a reset: they are new or reseeded."
            )

    def _thread_options(self, lane_index: int) -> dict[str, int]:
        """The lanes share the threads that were asked for."""
        if not self.config["num_threads"]:
            return {}
        threads = -(-self.config["num_threads"] // len(self.lanes))
        options = {"num_threads": threads}
        if self.config["thread_affinity_offset"] >= 0:
            options["thread_affinity_offset"] = self.config["thread_affinity_offset"] + lane_index * threads
        return options

    def _install(self, shards: list[Shard], seeds: tuple[int, ...]) -> None:
        for shard in shards:
            key = max(self._shards, default=-1) + 1
            self._shards[key] = shard
            self._shard_of[shard.envs] = key
            self._slot_of[shard.envs] = np.arange(len(shard.envs))
            self._done[shard.envs] = self._overdue[shard.envs] = False
            self._never_reset.update(shard.envs.tolist())
        for key in set(self._shards) - set(self._shard_of.tolist()):
            self._shards.pop(key).close()
        self._only_shard = next(iter(self._shards.values())) if len(self._shards) == 1 else None
        self.recipe = dataclasses.replace(self.recipe, seeds=seeds)
        self.config.update(seed=seeds[0], env_seed=list(seeds))

    def _split(self, ids: np.ndarray) -> Iterator[tuple[Shard, np.ndarray | None]]:
        owners = self._shard_of[ids]
        keys = set(owners.tolist())
        for key in keys:
            yield self._shards[key], None if len(keys) == 1 else owners == key

    def _dispatch(self, ids: np.ndarray, actions: np.ndarray | None) -> Ticket:
        if self._step_limit is not None:
            overdue = self._overdue[ids]
            if actions is not None and overdue.any():
                return self._restart_and_step(ids, actions, overdue)
            self._overdue[ids] = False
        # Cleared first: should an interrupt lose the result, the next reset must be a forced one.
        self._done[ids] = False
        slots = self._slot_of[ids]
        if self._only_shard is not None:
            return Ticket(ids, [(self._only_shard, None, self._only_shard.send(slots, actions))])
        parts = []
        for shard, rows in self._split(ids):
            if rows is None:
                order = shard.send(slots, actions)
            else:
                order = shard.send(slots[rows], None if actions is None else actions[rows])
            parts.append((shard, rows, order))
        return Ticket(ids, parts)

    def _restart_and_step(self, ids: np.ndarray, actions: np.ndarray, restarted: np.ndarray) -> Ticket:
        if restarted.all():
            return self._dispatch(ids, None)
        parts: list[tuple[Shard, np.ndarray | None, Order]] = []
        for rows, own_actions in ((restarted, None), (~restarted, actions[~restarted])):
            places = np.flatnonzero(rows)
            for shard, within, order in self._dispatch(ids[rows], own_actions).parts:
                parts.append((shard, places if within is None else places[within], order))
        return Ticket(ids, parts)

    def _gather(self, ticket: Ticket) -> State:
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        ids, parts = ticket
        shard, rows, order = parts[0]
        if rows is None:
            state = shard.wait(order)
        else:
            state = _merge([(rows, shard.wait(order)) for shard, rows, order in parts], len(ids))
        if shard is not self._only_shard:
            state[self._layout.env_id] = ids.astype(np.int32)
        if self._step_limit is not None:
            self._overdue[ids] = self._layout.truncate_at(state, self._step_limit)
        self._done[ids] = state[self._layout.done]
        return state


def _merge(parts: list[tuple[Any, State]], count: int) -> State:
    merged = [np.empty((count, *column.shape[1:]), column.dtype) for column in parts[0][1]]
    for rows, state in parts:
        for target, column in zip(merged, state, strict=True):
            target[rows] = column
    return merged


_live_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def _close_in_forked_child() -> None:
    for pool in _live_pools:
        pool.lock = threading.RLock()  # a thread of the parent may hold the old one
        pool.close(_FORKED)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_forked_child)
