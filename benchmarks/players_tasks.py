"""The games of the players' benchmark: their settings, scripted opponents, and exact checks."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Game(NamedTuple):
    env: Any
    steps: int
    num_envs: int
    batch: int
    epochs: int
    lr: float
    gamma: float
    gae_lambda: float
    entropy: float
    network: dict[str, Any]
    players: dict[str, Any]
    minibatch: int = 512


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


class Weather(ParallelEnv):
    """Each of two agents earns 1 for naming its cue of four. Weather that neither sees adds -20 to 20."""

    state_space = Box(-1, 1, (1,))

    def __init__(self):
        self.possible_agents, self.metadata, self.rng = ["north", "south"], {}, np.random.default_rng()

    def observation_space(self, agent):
        return Discrete(4)

    action_space = observation_space

    def state(self):
        return self.weather

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.weather = list(self.possible_agents), self.rng.uniform(-1, 1, 1).astype(np.float32)
        self.cues = {agent: int(self.rng.integers(4)) for agent in self.agents}
        return self.cues, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents, infos = [], {agent: {} for agent in actions}
        rewards = {one: (actions[one] == self.cues[one]) + 20 * float(self.weather[0]) for one in actions}
        return self.cues, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), infos


WIDE, NARROW = {"hidden_sizes": [128, 128]}, {"hidden_sizes": [64, 64]}
BOARD = WIDE | {"conv_filters": [[48, 4, 1, "valid"]], "image_features": 128}
GAMES = {
    "TicTacToe": Game("TicTacToe-v1", 999_424, 256, 4096, 2, 2e-3, 1.0, 0.8, 0.1, WIDE, {"openings": 4}),
    "ConnectFour": Game(
        "ConnectFour-v1", 1_998_848, 256, 8192, 1, 3e-3, 0.95, 0.7, 0.2, BOARD, {"openings": 6}
    ),
    "simple_spread": Game(spread, 750_000, 40, 3000, 4, 2e-3, 0.95, 0.8, 0.01, NARROW, {}),
    "Weather": Game(Weather, 10_240, 64, 256, 4, 1e-2, 1.0, 1.0, 0.0, NARROW, {}, minibatch=64),
}

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def losing_lines(policy) -> int:
    """Counts the games of tic-tac-toe that the policy loses, over all replies and from both seats."""

    def has_won(squares):
        return any(squares.issuperset(line) for line in LINES)

    @cache
    def losses(own, other, is_own_turn):
        free = [square for square in range(9) if square not in own | other]
        if has_won(other) or has_won(own) or not free:
            return int(has_won(other))
        if not is_own_turn:
            return sum(losses(own, other | {square}, True) for square in free)
        board = np.int8([(square in own, square in other) for square in range(9)]).reshape(3, 3, 2)
        move = int(policy(board, {"legal_action_mask": board.sum(2).ravel() == 0}))
        return losses(own | {move}, other, False)

    return losses(frozenset(), frozenset(), True) + losses(frozenset(), frozenset(), False)


class Search:
    """Looks `depth` moves of Connect Four ahead. It sees only wins and losses, and draws among ties."""

    BITS = 2 ** (7 * np.arange(7) + np.arange(5, -1, -1)[:, None])

    def __init__(self, depth: int, seed: int = 0):
        self.depth, self.rng = depth, np.random.default_rng(seed)

    def __call__(self, obs, info):
        own, other = (int((obs[..., plane] * self.BITS).sum()) for plane in (0, 1))
        values = {column: self.value(own | bit, other, self.depth) for column, bit in self.moves(own | other)}
        return self.rng.choice([column for column, value in values.items() if value == max(values.values())])

    def value(self, mover: int, waiting: int, depth: int) -> int:
        """Gives the value of a board to the player who has just moved. A quicker win is worth more."""
        if self.has_four(mover):
            return depth
        replies = self.moves(mover | waiting) if depth > 1 else []
        return -max((self.value(waiting | bit, mover, depth - 1) for _, bit in replies), default=0)

    @staticmethod
    def moves(taken: int) -> list[tuple[int, int]]:
        heights = ((column, (taken >> 7 * column & 63).bit_length()) for column in range(7))
        return [(column, 1 << 7 * column + height) for column, height in heights if height < 6]

    @staticmethod
    def has_four(stones: int) -> bool:
        return any((pairs := stones & stones >> shift) & pairs >> 2 * shift for shift in (1, 6, 7, 8))


class WinOrBlock(Search):
    """Wins if it can, else blocks if it must, and else moves at random."""

    def __init__(self, seed: int = 0):
        super().__init__(1, seed)

    def __call__(self, obs, info):
        own, other = (int((obs[..., plane] * self.BITS).sum()) for plane in (0, 1))
        moves = self.moves(own | other)
        urgent = ([column for column, bit in moves if self.has_four(stones | bit)] for stones in (own, other))
        return self.rng.choice(next(filter(None, urgent), [column for column, _ in moves]))
