"""Fits the user's env-to-module connectors to observations that the env has encoded already."""

import dataclasses
import inspect
import logging
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from gymnasium.spaces import Dict
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.utils import force_list

from rl_bridges import SpaceError
from rl_bridges.bridge.spec import spec_of
from rl_bridges.spaces.codec import plan_of
from rllib_ext._upstream.connectors import stock_flatten_options
from rllib_ext.connectors.normalize import NormalizeObservations
from rllib_ext.connectors.observations import (
    BatchedConnector,
    FlattenObservations,
    PadObservations,
    ValidateObservations,
)
from rllib_ext.settings import Settings

logger = logging.getLogger("rllib_ext")

UserFactory = Callable[..., Any] | None
BUILD_ERROR = "__space_error__"
"""It is the one entry in the spaces of a remote runner that a SpaceError kept from being built."""


class ConnectorFactory:
    """Stands in `config.env_runners(env_to_module_connector=...)`."""

    def __init__(self, user_factory: UserFactory, settings: Settings) -> None:
        self.user_factory, self.settings = user_factory, settings

    def __call__(self, env: Any = None, spaces: Any = None, device: Any = None) -> list[ConnectorV2]:
        if spaces and BUILD_ERROR in spaces:
            raise spaces[BUILD_ERROR]
        if env is not None:
            space, action_space = env.single_observation_space, env.single_action_space
        else:
            space, action_space = (spaces or {}).get(INPUT_ENV_SINGLE_SPACES, (None, None))
        multi_agent = isinstance(space, Dict) and not spec_of(space)
        specs = [spec_of(one) for one in (space.values() if multi_agent else [space])]
        pieces: list[ConnectorV2] = []
        all_flat = all(spec and spec.flat for spec in specs)
        for piece in _pieces(self.user_factory, env, spaces, device):
            if self.settings.flat_agents and _agents_flattened_by(piece) == self.settings.flat_agents:
                continue  # the env has done that
            if not (_is_plain_flatten(piece) and all(isinstance(p, BatchedConnector) for p in pieces)):
                pieces.append(piece)
            elif not all_flat:  # RLlib's own would break on padded discrete values, and lose the layout
                pieces.append(FlattenObservations(multi_agent=multi_agent))
        # Under Tune, only the env knows which settings this trial has.
        if self.settings.normalize or any(e and e.normalize for e in specs):
            # After our own leading pieces, which check and encode the env's values.
            place = len(list(takewhile(lambda piece: isinstance(piece, BatchedConnector), pieces)))
            pieces.insert(place, NormalizeObservations(multi_agent=multi_agent))
        needs_layout = not self.settings.has_own_module and any(e and e.plan for e in specs)
        if needs_layout or any(e and e.encoder and plan_of(e.codec).has_structure() for e in specs):
            _check_that_layout_is_kept(pieces, space, action_space, multi_agent, needs_layout)
        return pieces


def settings_with_hand_placed(settings: Settings, user_factory: UserFactory) -> Settings:
    """The env does the work of connectors placed by hand, so it takes over what they ask for."""
    try:
        pieces = _pieces(user_factory, None, None, None)
    except Exception:  # RLlib allows these Nones, but a factory may still count on an env
        return settings
    changes: dict[str, Any] = {}
    for piece in pieces:
        if isinstance(piece, ValidateObservations):
            changes["validate"] = True
        elif isinstance(piece, PadObservations | FlattenObservations):
            changes["layout"] = "flat" if piece.flat else "padded"
            if settings.max_len is None and piece.max_len is not None:
                changes["max_len"] = piece.max_len
            if piece.overflow != "error":
                changes["overflow"] = piece.overflow
        elif _is_plain_flatten(piece):
            changes["layout"] = "flat"
        elif agents := _agents_flattened_by(piece):
            changes["flat_agents"] = agents
        else:
            break  # what follows must see this connector's output
    if settings.layout != "auto":
        changes.pop("layout", None)
    return dataclasses.replace(settings, **changes)


def _pieces(factory: UserFactory, env: Any, spaces: Any, device: Any) -> list[ConnectorV2]:
    if factory is None:
        return []
    try:
        inspect.signature(factory).bind(env, spaces, device)
    except TypeError:
        return force_list(factory(env))  # the older signature, which RLlib still takes
    return force_list(factory(env, spaces, device))


def _is_plain_flatten(piece: Any) -> bool:
    options = stock_flatten_options(piece)
    return options is not None and not any(options)


def _agents_flattened_by(piece: Any) -> frozenset[Any] | None:
    agents, removed_keys = stock_flatten_options(piece) or (None, None)
    return frozenset(agents) if agents and not removed_keys else None


def _check_that_layout_is_kept(
    pieces: list[ConnectorV2], space: Any, action_space: Any, multi_agent: bool, is_needed: bool
) -> None:
    for piece in pieces:
        piece.input_action_space = action_space
        piece.input_observation_space = space
        space, action_space = piece.observation_space, piece.action_space
        if not any(map(spec_of, space.values() if multi_agent and isinstance(space, Dict) else [space])):
            if is_needed:
                raise SpaceError(
                    f"{type(piece).__name__} changes the observation space, in which the policy finds its "
                    "masks and items. To normalise, use use_spaces(config, normalize=True). Make other "
                    "changes in a wrapper of the env. To ignore a mask, pass action_mask=False."
                )
            logger.warning(
                "%s changes the observation space, so RLlib uses its own encoder and not the "
                "one for this space. To normalise, use use_spaces(config, normalize=True). "
                "Pass encoder=None if this is what you want.",
                type(piece).__name__,
            )
            return
