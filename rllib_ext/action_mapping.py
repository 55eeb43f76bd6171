"""From a module's actions to the env's, as RLlib's NormalizeAndClipActions does it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tree
from gymnasium import Space
from gymnasium.spaces import Box
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action


def action_mapping(space: Space, normalize: bool, clip: bool) -> Callable[[Any], Any] | None:
    """A function of one action or of a batch; None if the config asks for neither."""
    if not (normalize or clip):
        return None
    parts = get_base_struct_from_space(space)
    if not any(isinstance(leaf, Box) for leaf in tree.flatten(parts)):
        return lambda actions: actions
    if (
        normalize
        and isinstance(space, Box)
        and space.is_bounded()
        and space.dtype in (np.float32, np.float64)
    ):
        # The usual case, without RLlib's look at the space at every step. The result has the same bits.
        low, high, span = space.low, space.high, space.high - space.low
        return lambda actions: np.minimum(np.maximum(low + (actions + 1.0) * span / 2.0, low), high)
    fit = unsquash_action if normalize else clip_action
    return lambda actions: fit(actions, parts)
