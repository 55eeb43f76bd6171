"""Checks each step, before a module, a normaliser or an env gets it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.utils.spaces.space_utils import flatten_space, unbatch

from rl_bridges.bridge.bridge import require_finite_inputs
from rl_bridges.bridge.observing.finite import is_finite, require_finite
from rl_bridges.bridge.spec import spec_of
from rl_bridges.nests import batch_of_one
from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.errors import error_listing
from rl_bridges.spaces.tree import compile_space


def check_observations(batch: Any, space: Space) -> None:
    if (spec := spec_of(space)) is None:
        require_finite(batch, "obs")
    else:
        require_finite_inputs(batch, spec)


def check_agents(by_env: Any, space_of: Callable[[Any], Space]) -> None:
    """Checks the observations of a multi-agent vector env."""
    for agent, observation in (entry for by_agent in by_env for entry in by_agent.items()):
        if not is_finite(observation):
            try:
                space = space_of(agent)
                check_observations(batch_of_one(observation) if spec_of(space) else [observation], space)
            except ValueError as error:
                error.add_note(f"(in the observation of agent {agent!r})")
                raise


def has_a_start(space: Space) -> bool:
    """Tells whether a choice does not count from 0, as those of RLlib's distributions do."""
    choices = (one for one in flatten_space(space) if isinstance(one, spaces.Discrete | spaces.MultiDiscrete))
    return any(np.any(one.start) for one in choices)


def check_choices(actions: Any, space: Space) -> None:
    root = compile_space(space)
    root.bind(Bounds(None), "")
    for action in actions if isinstance(actions, list) else unbatch(actions):
        if faults := list(root.faults(action, "", "pad")):
            advice = ". RLlib counts choices from 0. Call rllib_ext.use_spaces(config), which adds the start."
            raise error_listing(faults, "action", advice)
