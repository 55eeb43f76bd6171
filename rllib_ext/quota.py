"""Decides which episodes count: the first n to begin, as the first n to end are the short ones."""

import math

import numpy as np


class Quota:
    """Admits episodes until it has `episodes` of them or they have taken `steps`, and waits for their ends.

    A sub-env whose episode was not admitted plays on, since a vector env steps as a whole.
    """

    def __init__(self, num_envs: int, episodes: float = math.inf, steps: float = math.inf) -> None:
        self._wanted_episodes, self._wanted_steps = episodes, steps
        self.counts = np.arange(num_envs) < episodes
        """It tells for each sub-env whether its present episode was admitted."""
        self.finished = 0
        self.steps = 0
        """It counts the steps of the admitted episodes. The loop adds to it."""
        self._ranks = list(range(num_envs))
        self._admitted = int(self.counts.sum())

    def finish(self, env: int) -> int:
        """Ends an admitted episode, and returns its rank among their beginnings."""
        rank, self._ranks[env] = self._ranks[env], self._admitted
        self.finished += 1
        self.counts[env] = self._admitted < self._wanted_episodes and self.steps < self._wanted_steps
        self._admitted += int(self.counts[env])
        return rank

    @property
    def is_met(self) -> bool:
        """Where no episode has ended within the steps, none may ever end, and there is no score to bias."""
        return self.is_spent or (self.steps >= self._wanted_steps and not self.finished)

    @property
    def is_spent(self) -> bool:
        """Tells whether every admitted episode has ended."""
        return not self.counts.any()
