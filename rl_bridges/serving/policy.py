"""Defines how every served policy is called, live or exported."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from rl_bridges.bridge.masking.outside import OutsideMasks
from rl_bridges.bridge.observing.previous import Previous, previous_when_serving
from rl_bridges.keywords import check_flags
from rl_bridges.pool.seeds import check_seed
from rl_bridges.serving.scores import Scores
from rl_bridges.spaces.codec import as_column


class Request(NamedTuple):
    observations: Any
    infos: Any
    previous: list[Previous]
    state: Any
    """It is the recurrent state, and None at the start of the episodes."""


class ServedPolicy(ABC):
    """Maps raw observations to the env's actions. If it `has_memory`, call `reset` between episodes."""

    def __init__(
        self, outside: OutsideMasks | None, is_recurrent: bool, has_previous: bool, explore: bool, seed: Any
    ) -> None:
        check_flags(explore=explore)
        if seed is not None and not explore:
            raise ValueError("A seed is for sampled actions. Pass explore=True too, or leave it out.")
        self.has_memory, self._has_previous = is_recurrent or has_previous, has_previous
        self.mask_methods = [one.name for one in outside.sources if one.kind == "env"] if outside else []
        """The results of these methods of the env belong into the info."""
        self.explores, self._rng = (
            bool(explore),
            None if seed is None else np.random.default_rng(check_seed(seed)),
        )
        self.reset()

    def reset(self) -> None:
        """Forgets the recurrent state and the previous actions, if it has those."""
        self._state: Any = None
        self._rows = 0
        self._latest: list[Any] = []

    def __call__(self, obs: Any, info: Any = None, reward: float | None = None) -> Any:
        """Gives the action for one observation.

        `info` is the env's, for a mask. `reward` is the last step's, for a policy with `previous=True`.
        """
        return self.batch([obs], [info], [reward])[0]

    def batch(self, observations: Any, infos: Any = None, rewards: Any = None) -> list[Any]:
        """Gives an action for each observation. With a memory, each row goes on with its own episode."""
        if (request := self._request(observations, infos, rewards)) is None:
            return []
        actions, self._state = self._act(request)
        self._rows, self._latest = len(actions), copy.deepcopy(actions) if self._has_previous else []
        return actions

    def scores(self, obs: Any, info: Any = None, reward: float | None = None) -> Scores:
        """Gives the probabilities and the value for one observation. A memory stays as it is."""
        return self._scores(self._request([obs], [info], [reward]))  # type: ignore[arg-type]

    def fresh_copy(self, seed: int | None = None) -> Self:
        """Gives a copy that shares the weights, at the start of an episode. With a seed, it samples."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        if seed is not None:
            twin.explores, twin._rng = True, np.random.default_rng(seed)
        twin.reset()
        return twin

    @abstractmethod
    def _act(self, request: Request) -> tuple[list[Any], Any]:
        """Gives the env's actions, and the next state or None."""

    @abstractmethod
    def _scores(self, request: Request) -> Scores: ...

    def _request(self, observations: Any, infos: Any, rewards: Any) -> Request | None:
        count = len(observations := as_column(observations))
        if infos is not None and not isinstance(infos, Mapping) and len(infos) != count:
            raise ValueError(f"infos: expected one for each of {count} observations, found {len(infos)}")
        if not count:
            return None
        previous = previous_when_serving(self._latest, rewards, count)
        if self._state is not None and count != self._rows:
            raise ValueError(
                f"The policy holds the state of {self._rows} episodes, but got {count} observations. "
                "Keep the size of the batch, or call reset()."
            )
        return Request(observations, infos, previous, self._state)
