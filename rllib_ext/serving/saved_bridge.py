"""Puts together, from a checkpoint, the stages that training had in its envs and connectors."""

import dataclasses
from typing import Any

from gymnasium import Space, spaces
from ray.rllib.core.rl_module.rl_module import RLModule

from rl_bridges import Codec
from rl_bridges.bridge.acting.action_map import ActionMap, action_map_of
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.growth import grown
from rl_bridges.bridge.notes import CONVERTED_BY, note_on
from rl_bridges.bridge.observing.normalize import Normalizer
from rl_bridges.bridge.spec import Encoding, encoding_of
from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.compare import diff_but_key_order
from rllib_ext._upstream.checkpoint import SavedAlgorithm
from rllib_ext.connectors.normalize import NormalizeObservations
from rllib_ext.connectors.observations import FlattenObservations, PadObservations, ValidateObservations
from rllib_ext.pool.env import pool_bridge, saved_pool_spaces
from rllib_ext.step_checks import check_choices, has_a_start

_SERVED_CONNECTORS = (FlattenObservations, PadObservations, ValidateObservations, NormalizeObservations)


def saved_bridge(saved: SavedAlgorithm, module: RLModule, agent: Any, max_len: MaxLen = None) -> Bridge:
    if foreign := saved.foreign_connectors(_SERVED_CONNECTORS):
        raise ValueError(
            f"This policy was trained behind other connectors ({foreign}). Encode observations with "
            "get_codec(checkpoint), and use RLlib's EnvToModulePipeline.from_checkpoint and "
            "ModuleToEnvPipeline.from_checkpoint around the module."
        )
    pieces = {type(piece): piece for piece in saved.env_to_module_pieces()}
    encoding = encoding_of(module.observation_space) or Encoding(Codec(module.observation_space), flat=False)
    codec, action_space = _of_agent(saved, encoding.codec, module.action_space, agent)
    validate = encoding.validate or ValidateObservations in pieces
    encoding = dataclasses.replace(encoding, codec=codec, validate=validate)

    frames, actions = note_on(encoding.raw_codec.space, CONVERTED_BY), action_map_of(action_space)
    may_be_frames = frames is None and len(codec.space.shape or ()) == 3
    may_be_integers = actions is None and isinstance(action_space, spaces.MultiDiscrete)
    # Format 1 did not note what a pool converts.
    if (may_be_frames or may_be_integers) and (pool := saved_pool_spaces(saved.config())):
        converted = pool_bridge(*pool)
        frames, actions = converted.frames, converted.actions
    actions = actions or _unrecorded_action_map(action_space)
    if max_len is not None:
        encoding, actions = grown(encoding, actions, max_len)
    normalizer = _normalizer(pieces.get(NormalizeObservations), encoding, agent)
    scale, clip = saved.action_scaling()
    return Bridge(encoding, actions, frames=frames, normalizer=normalizer, scale=scale, clip=clip)


def _of_agent(saved: SavedAlgorithm, codec: Codec, action_space: Space, agent: Any) -> tuple[Codec, Space]:
    """Agents' raw spaces may differ while their encoded ones are equal. A module then has any one's notes."""
    alike = {}
    for name, (observations, actions) in saved.spaces_by_agent().items():
        own = encoding.codec if (encoding := encoding_of(observations)) else codec
        if actions == action_space and not diff_but_key_order(own.padded_space, codec.padded_space):
            alike[name] = own, actions
    if agent in alike or not alike:
        return alike.get(agent, (codec, action_space))
    first, *others = (
        spaces.Tuple([own.space, getattr(action_map_of(actions), "env_space", actions)])
        for own, actions in alike.values()
    )
    if any(diff_but_key_order(first, other) for other in others):
        raise ValueError(
            f"This module fits agents with different spaces: pass agent_id, one of {list(alike)}"
        )
    return next(iter(alike.values()))


def _unrecorded_action_map(space: Space) -> ActionMap:
    return WithoutStart(space) if has_a_start(space) else ActionMap(space)


class WithoutStart(ActionMap):
    """For a run whose env got choices that counted from 0. Adding the start would change their meaning."""

    def leaf(self, space: Any) -> tuple[Space, Any]:
        return (space, None) if has_a_start(space) else super().leaf(space)

    def __call__(self, action: Any) -> Any:
        check_choices([action := super().__call__(action)], self.env_space)
        return action


def _normalizer(piece: NormalizeObservations | None, encoding: Encoding, agent: Any) -> Normalizer | None:
    if piece is None:
        return None
    agent = agent if piece.multi_agent else None
    if agent not in piece.normalizers:
        raise ValueError(f"Each agent is normalised alone: pass agent_id, one of {list(piece.normalizers)}")
    normalizer = Normalizer(encoding.codec, encoding.flat)
    normalizer.set_state(piece.normalizers[agent].get_state())
    return normalizer
