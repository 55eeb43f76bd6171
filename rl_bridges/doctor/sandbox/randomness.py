"""Gives an env under test its own global generators and its own supply of "fresh" entropy.

This runs only in the doctor's child processes. An env with broken seeding then still repeats itself, so
that one fault neither hides the others nor shows up as them.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class _GlobalGenerator(NamedTuple):
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    fingerprint: Callable[[Any], Any]


def _global_generators() -> dict[str, _GlobalGenerator]:
    generators = {
        "np.random": _GlobalGenerator(
            np.random.seed, np.random.get_state, np.random.set_state, lambda s: (s[1].tobytes(), *s[2:])
        ),
        "random": _GlobalGenerator(random.seed, random.getstate, random.setstate, lambda state: state),
    }
    if torch := sys.modules.get("torch"):
        default = torch.default_generator
        generators["torch"] = _GlobalGenerator(
            default.manual_seed, default.get_state, default.set_state, lambda state: state.numpy().tobytes()
        )
    return generators


class PrivateRandomness:
    """Equal `entropy` gives equal draws from every source that an env's seed does not govern."""

    def __init__(self, entropy: int) -> None:
        self._entropy = entropy
        self._fresh = random.Random(f"fresh {entropy}")
        self._states: dict[str, Any] = {}
        self.used: list[str] = []
        """It names the global generators that the last call drew from or seeded."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        generators = _global_generators()
        for name, generator in generators.items():
            if name in self._states:
                generator.set_state(self._states[name])
            else:
                generator.seed(self._entropy)
                self._states[name] = generator.get_state()
        # Where NumPy gets its entropy when it is given no seed.
        names = vars(np.random.bit_generator)
        system, names["randbits"] = names.get("randbits"), self._fresh.getrandbits
        try:
            yield
        finally:
            names["randbits"] = system
        self.used = []
        for name, generator in generators.items():
            state = generator.get_state()
            if generator.fingerprint(state) != generator.fingerprint(self._states[name]):
                self.used.append(name)
                self._states[name] = state
