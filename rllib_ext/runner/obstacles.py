"""Finds what keeps a runner on the stock loop."""

import itertools
from typing import Any

from gymnasium import spaces

from rllib_ext._upstream.connectors import ENV_TO_MODULE_DEFAULTS, MODULE_TO_ENV_DEFAULTS
from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext.runner.policy import batch_transform

# These see an episode while it is being built, and the batched loop builds it afterwards.
_PER_STEP_EVENTS = ("on_episode_step", "on_episode_start", "on_episode_created")


def find_obstacle(runner: Any, internals: RunnerInternals) -> str | None:
    if runner.module is None:
        return "the runner has no RLModule"
    for event in _PER_STEP_EVENTS:
        if internals.has_callback(event):
            return f"there is an {event} callback"
    for name, space in (
        ("observation", runner.env.single_observation_space),
        ("action", runner.env.single_action_space),
    ):
        if not _is_arrays(space):
            return f"the {name} space has a part that is no fixed-shape array (see use_spaces)"
    return _foreign_connector(internals)


def _foreign_connector(internals: RunnerInternals) -> str | None:
    unbatched = list(itertools.dropwhile(batch_transform, internals.env_to_module))
    for name, pieces, defaults in (
        ("env-to-module", unbatched, ENV_TO_MODULE_DEFAULTS),
        ("module-to-env", internals.module_to_env, MODULE_TO_ENV_DEFAULTS),
    ):
        for piece in pieces:
            if type(piece) not in defaults:
                return f"the {name} connector {type(piece).__name__} needs single episodes"
        if [type(piece) for piece in pieces] != defaults:
            return f"the {name} pipeline does not have RLlib's default pieces"
    return None


def _is_arrays(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(_is_arrays, space.spaces.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_is_arrays, space.spaces))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
