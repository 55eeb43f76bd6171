"""Says what the kinds of game have in common. Slot `game * len(seats) + seat` is one seat of one game."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

Moves = Sequence[tuple[np.ndarray, Any]]
"""Each entry has some slots, and an action for each."""


class Rules(NamedTuple):
    seats: list[Any]
    observation_spaces: list[Space]
    action_spaces: list[Space]
    state_spaces: tuple[Space, ...]
    """These describe the parts of a critic's state. The first is the seat's number."""
    render_mode: str | None
    metadata: dict[str, Any]


class Position(NamedTuple):
    """Tells by slot what the last step has led to."""

    must_move: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_over: np.ndarray
    """It has an entry for each game. The next step starts those games again."""


class Games(ABC):
    """Holds `count` games that step together. Only a seat that must move or has just ended can be read."""

    rules: Rules
    count: int

    @abstractmethod
    def reset(self, seeds: Sequence[int] | None) -> Position: ...

    @abstractmethod
    def step(self, moves: Moves) -> Position: ...

    @abstractmethod
    def observations(self, slots: np.ndarray) -> Any:
        """Gives an array or a list."""

    @abstractmethod
    def infos(self, slots: np.ndarray) -> Any:
        """Gives a dict of arrays, or a list of dicts."""

    @abstractmethod
    def states(self, slots: np.ndarray) -> list[Any]:
        """Gives a column for each of `rules.state_spaces`, with None for a seat that is not in the game."""

    @abstractmethod
    def render(self) -> Any:
        """Gives the first game's frame."""

    @abstractmethod
    def close(self) -> None: ...
