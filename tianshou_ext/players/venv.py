"""Presents games as a vector env that has one env for each learning seat."""

from collections.abc import Mapping
from typing import Any, NoReturn

import cloudpickle
import numpy as np
from tianshou.env import BaseVectorEnv

from rl_bridges.bridge.builder import Agent
from rl_bridges.players.setup import Setup
from rl_bridges.players.table import Turn
from rl_bridges.pool.seeds import Seed, spread_seed
from rl_bridges.spaces.bounds import checked_length


class PlayersVectorEnv(BaseVectorEnv):
    """Holds games, in which each seat is an episode of its own. `make` builds it.

    Its length is the number of learning seats in all games, and a buffer needs as many sub-buffers. The seats
    do not step together, so it goes into `use_spaces` and a BatchedCollector. A copy starts again from the
    same seeds.
    """

    is_async, timeout, is_closed = False, None, False

    def __init__(self, setup: Setup, seeds: list[int]) -> None:
        if not isinstance(setup, Setup):
            raise TypeError("To build a PlayersVectorEnv, call PlayersVectorEnv.make(env, num_envs, ...).")
        self._setup, self.seeds = setup, seeds
        self._is_fresh = True
        self.table = setup.table(len(seeds))
        self.group_names = list(self.table.learning)

    @classmethod
    def make(
        cls,
        env: Any,
        num_envs: int,
        seed: Seed = None,
        *,
        opponents: Any = None,
        critic_state: bool = False,
        openings: int = 0,
        groups: Mapping[str, Any] | None = None,
        processes: int = 0,
        **envpool_kwargs: Any,
    ) -> "PlayersVectorEnv":
        """Makes `num_envs` games. Seats with equal spaces share one policy.

        Args:
            env: A multi-player task of EnvPool's, or a function that makes a PettingZoo env.
            num_envs: How many games there are.
            seed: Game i gets `seed + i`. A list gives one each, and None draws fresh entropy.
            opponents: "random", "snapshots", a `Snapshots` or a `policy(obs, info)` for all seats but one. Of
                a list, in which "self" is the learner, each game draws one. A dict has those by seat.
            critic_state: Whether the critic also reads `env.state()`, or else all seats' observations.
            openings: Each game begins with up to so many random moves, which are not trained on.
            groups: A dict from a policy's name to the seats that it plays.
            processes: So many subprocesses step the PettingZoo envs.
            envpool_kwargs: The task's options.
        """
        setup = Setup(env, opponents, critic_state, openings, groups, processes, envpool_kwargs)
        return cls(setup, spread_seed(seed, checked_length(num_envs, "num_envs")))

    @property
    def env_num(self) -> int:  # type: ignore[override]
        return sum(map(self.table.lane_count, self.group_names))

    def agents(self) -> dict[str, Agent]:
        return self._setup.agents(self.table)

    def begin(self, seed: Seed = None) -> dict[str, Turn]:
        """Starts all games again."""
        if seed is not None:
            self.seed(seed)
        seeds, self._is_fresh = self.seeds if self._is_fresh else None, False
        return self.table.reset(seeds)

    def seed(self, seed: Seed = None) -> list[list[int] | None]:
        self.seeds, self._is_fresh = spread_seed(seed, len(self.seeds)), True
        return [[one] for one in self.seeds]

    def reset(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "The seats of a game do not step together. Collect from use_spaces(envs) with "
            "tianshou_ext.BatchedCollector. To play or record games, use rl_bridges.play_match."
        )

    step = reset

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        """Gives a seat's two spaces, and the game's `metadata` and `render_mode`."""
        rules, count = self.table.games.rules, self.table.lane_count
        if key in ("observation_space", "action_space"):
            by_seat = getattr(rules, f"{key}s")
            values = [
                by_seat[seats[0]] for name, seats in self.table.learning.items() for _ in range(count(name))
            ]
        elif key in ("metadata", "render_mode"):
            values = [getattr(rules, key)] * len(self)
        else:
            raise AttributeError(f"A game has no attribute {key!r} here.")
        return values if id is None else [values[env] for env in np.ravel(id)]

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        raise AttributeError(f"Cannot set {key!r}: pass the game's options where it is made.")

    def render(self, **kwargs: Any) -> list[Any]:
        return [self.table.games.render()]

    def close(self) -> None:
        self.table.close()
        self.is_closed = True

    def __getstate__(self) -> dict[str, Any]:
        return {"keywords": cloudpickle.dumps(vars(self._setup)), "seeds": self.seeds}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PlayersVectorEnv.__init__(self, Setup(**cloudpickle.loads(state["keywords"])), state["seeds"])
