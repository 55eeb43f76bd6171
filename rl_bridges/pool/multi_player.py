"""Steps all envs of a multi-player task together, and sorts their rows."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.pool.guards import ActionGuard
from rl_bridges.pool.layout import Layout
from rl_bridges.pool.recipe import Recipe, has_many_players
from rl_bridges.pool.shard import Shard
from rl_bridges.spaces.errors import SpaceError

# EnvPool's time to read the actions grows with the square of a raw pool's size.
_MOST_ENVS_IN_A_SHARD = 1024
_REFUSED = {
    "batch_size": "All games step together, since EnvPool hangs when only some do.",
    "max_episode_steps": "EnvPool would play on, and report a game's true end as a truncation.",
    "max_num_players": "The task fixes it, and another number aborts the process.",
    "env_seed": "Each game's seed follows from that of the run.",
    "seed": "Each game's seed follows from that of the run.",
}


class Round(NamedTuple):
    """Holds nothing of EnvPool's info but the turn and the mask, because the rest shows hidden cards."""

    obs: np.ndarray
    reward: np.ndarray
    """Like `obs`, it has a row for each player of each env. The others have one for each env."""
    terminated: np.ndarray
    truncated: np.ndarray
    mover: Any = None
    """It is None if all players move at once, as is `legal`."""
    legal: Any = None


class MultiPlayerPool:
    def __init__(self, task: str, num_envs: int, options: Mapping[str, Any]) -> None:
        if not has_many_players(task):
            raise ValueError(f"{task} has one player. Use use_envpool or EnvPoolVectorEnv.make.")
        for name in options.keys() & _REFUSED.keys():
            raise ValueError(f"A multi-player task cannot take {name}. {_REFUSED[name]}")
        self.recipe = Recipe.for_task(task, num_envs, 0, options)
        spec = self.recipe.spec()
        self.num_envs, self.players, self._layout = num_envs, spec.config.max_num_players, Layout(spec)
        self.observation_space, self.action_space = self._layout.observation_space, self._layout.action_space
        action = list(spec.action_array_spec.values())[-1]
        self._checked = ActionGuard(self.action_space, np.dtype(action.dtype), tuple(action.shape))
        self._keys = list(spec.state_array_spec)
        self._by_player = [array.shape[:1] == [-1] for array in spec.state_array_spec.values()]
        self.takes_turns = "info:current_player" in self._keys
        self._shards: list[Shard] = []
        self._lock, self._process = threading.RLock(), os.getpid()

    def reset(self, seeds: Sequence[int] | None) -> Round:
        """Without seeds, each env goes on with its own random stream."""
        with self._lock:
            if seeds is not None:
                self.close()
                self._process = os.getpid()
                for envs in np.array_split(np.arange(self.num_envs), -(-len(seeds) // _MOST_ENVS_IN_A_SHARD)):
                    self._shards.append(Shard(self.recipe.build([seeds[env] for env in envs]), envs))
            return self._play(None)

    def step(self, actions: np.ndarray) -> Round:
        """Takes one action for each env, or for each player if all move at once. Finished envs restart."""
        each = 1 if self.takes_turns else self.players
        actions = self._checked(actions, self.num_envs * each)
        with self._lock:
            if self.takes_turns:
                self._require_legal(actions)
            return self._play(actions, each)

    def render(self) -> Any:
        """Gives the first env's frame."""
        with self._lock:
            return self._shards[0].render(np.zeros(1, np.int32))[0]  # type: ignore[index]

    def close(self) -> None:
        with self._lock:
            while self._shards:
                self._shards.pop().close()

    def _require_legal(self, actions: np.ndarray) -> None:
        """EnvPool would silently end the game as a loss."""
        last = self._last
        is_legal = last.legal[np.arange(self.num_envs), actions] | last.terminated | last.truncated
        if not is_legal.all():
            env = int(is_legal.argmin())
            raise SpaceError(
                f"The action {actions[env]} is illegal in game {env} of {self.recipe.task}. A policy must "
                "follow info['legal_action_mask']."
            )

    def _play(self, actions: np.ndarray | None, each: int = 1) -> Round:
        if not self._shards or self._process != os.getpid():
            raise RuntimeError("These games are closed, or were made before a fork. Make new ones.")
        orders = []
        for shard in self._shards:
            rows = slice(shard.envs[0] * each, (shard.envs[-1] + 1) * each)
            slots = np.arange(len(shard.envs), dtype=np.int32)
            orders.append(shard.send(slots, None if actions is None else actions[rows], each))
        states = [self._sorted(shard.wait(order)) for shard, order in zip(self._shards, orders, strict=True)]
        state = states[0] if len(states) == 1 else list(map(np.concatenate, zip(*states, strict=True)))
        obs, reward, terminated, truncated, info = self._layout.read(state)
        turn = (info["current_player"], info["legal_action_mask"]) if self.takes_turns else ()
        self._last: Round = Round(obs, reward, terminated, truncated, *turn)
        return self._last

    def _sorted(self, state: list[np.ndarray]) -> list[np.ndarray]:
        """With several threads, the envs answer in any order."""
        ids = state[self._layout.env_id]
        if (ids[1:] > ids[:-1]).all():
            return state
        players = state[self._keys.index("info:players.env_id")].argsort(kind="stable")
        orders = {False: ids.argsort(), True: players}
        return [array[orders[by_player]] for array, by_player in zip(state, self._by_player, strict=True)]
