"""Shows an env's first info before training begins, without costing the env an episode."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np


class EarlyReset:
    """Resets an env now, and keeps the result for the first reset that training asks for.

    `env` is the env itself, if it lives in this process, where a program may change it meanwhile.
    """

    def __init__(self, reset: Callable[[], Any], seed: int | None = None, env: Any = None) -> None:
        before = random.getstate(), np.random.get_state()
        generator = getattr(getattr(env, "np_random", None), "bit_generator", None)
        own_state = generator and generator.state
        self._result = reset()
        self.observation, self.info = self._result[:2]
        self._seed, self._env, self._attributes = seed, env, _attributes_of(env)
        # A program may yet seed the global generators, so an env that draws from them must draw again.
        if pickle.dumps(before) != pickle.dumps((random.getstate(), np.random.get_state())):
            random.setstate(before[0])
            np.random.set_state(before[1])
            if generator:
                generator.state = own_state
            self.discard()

    def take(self, seed: int | None = None, options: Any = None) -> Any:
        """Gives the result, once, if a reset with these arguments would have given it."""
        result, now = self._result, _attributes_of(self._env)
        is_untouched = list(map(id, now)) == list(map(id, self._attributes))
        self.discard()
        return result if is_untouched and seed == self._seed and not options else None

    def discard(self) -> None:
        self._result, self._env, self._attributes = None, None, []


def _attributes_of(env: Any) -> list[Any]:
    """Gives the attributes of an env and of those that it wraps. `gym.make` sets the spec afterwards."""
    own = getattr(env, "__dict__", {})
    values = [value for name, value in own.items() if not name.endswith("spec")]
    return [*values, *_attributes_of(own["env"])] if "env" in own else values
