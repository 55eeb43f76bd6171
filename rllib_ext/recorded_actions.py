"""Refuses recorded actions whose units nobody has stated."""

from typing import Any

import tree
from gymnasium.spaces import Box
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rl_bridges.spaces.errors import SpaceError, brief_space


def require_known_units(config: Any, action_space: Any) -> None:
    """RLlib learns recorded actions as they are, and scales the result from [-1, 1] when it acts."""
    if not config.is_offline or not config.normalize_actions or config.actions_in_input_normalized:
        return
    for box in tree.flatten(get_base_struct_from_space(action_space)):
        is_scaled = isinstance(box, Box) and box.low.dtype.kind == "f" and box.is_bounded()
        if is_scaled and ((box.low != -1) | (box.high != 1)).any():
            raise SpaceError(
                f"The recorded actions for {brief_space(box)} may be in the env's units or in [-1, 1]. If "
                "RLlib recorded them, say config.offline_data(actions_in_input_normalized=True). If they "
                "are the env's own, use rllib_ext.pretrain, or say "
                "config.environment(normalize_actions=False, clip_actions=True)."
            )
