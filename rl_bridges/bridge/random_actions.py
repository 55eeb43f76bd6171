"""Draws random actions among the legal ones, for raw observations."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.masking.referee import Referee, stacked_samples
from rl_bridges.bridge.masking.sources import USUAL_KEYS, Probe
from rl_bridges.bridge.settings import Settings
from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import Keys
from rl_bridges.spaces.errors import SpaceError


class RandomActions:
    """Follows the masks and the roles of a spec, which must have some."""

    def __init__(self, spec: Spec) -> None:
        self.plan = spec.any_plan
        self.bridge, self._space = Bridge(replace(spec, state=())), copy.deepcopy(spec.actions.space)

    def referee_for(self, observations: Any, infos: Any, advice: str = "") -> Referee:
        referee = self.bridge.referee(len(observations), advice)
        referee.note(self.bridge.encode_raw(observations, infos=infos))
        return referee

    def draw(self, observations: Any, infos: Any, rng: np.random.Generator) -> list[Any]:
        samples: Any = np.zeros(len(observations), np.int64)
        if not self.plan.lone_choice:
            samples = stacked_samples(self._space, len(observations), rng)
        legal = self.referee_for(observations, infos).made_legal(samples, rng)
        return self.bridge.actions.each(legal, len(observations))


class MaskedActions(RandomActions):
    """Knows only an action space and its masks, which it reads as training does."""

    def __init__(self, action_space: Space, first_mask: Any) -> None:
        probe = Probe(lambda: {"mask": first_mask}, lambda name: None)
        settings = Settings(action_mask="info.mask", is_strict=False)
        super().__init__(spec_for(settings, Agent(spaces.Discrete(1), action_space, probe)))

    @staticmethod
    def inputs(masks: Sequence[Any] | np.ndarray) -> tuple[Any, Any]:
        """Gives observations and infos that hold nothing but these masks."""
        infos = {"mask": masks} if isinstance(masks, np.ndarray) else [{"mask": mask} for mask in masks]
        return np.zeros(len(masks), np.int64), infos


def without_stand_ins(error: SpaceError) -> str:
    """Words an error of MaskedActions without the places that it made up."""
    text = str(error).replace(" at info.mask", "").replace(" at 'action_mask'", "")
    return text.replace("'action_mask.", "'").removeprefix("The mask: ").replace("The mask", "the mask")


def keys_of_usual_mask(space: Space) -> Keys | None:
    """Finds a mask by its name alone, which needs no bounds."""
    level: list[tuple[Keys, Any]] = [((), space)]
    while level := [(keys, one) for keys, one in level if isinstance(one, spaces.Dict)]:
        for keys, one in level:
            names = (*USUAL_KEYS, "mask") if not keys and "obs" in one.spaces else USUAL_KEYS
            if name := next((name for name in names if name in one.spaces), None):
                return *keys, name
        level = [((*keys, key), part) for keys, one in level for key, part in one.items()]
    return None
