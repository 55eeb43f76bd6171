"""Makes a bridge from a checkpoint's spec, with the statistics and the scaling of its connectors."""

import dataclasses
from typing import Any

from gymnasium import Space, spaces
from ray.rllib.core.rl_module.rl_module import RLModule

from rl_bridges import Codec
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.growth import grown
from rl_bridges.bridge.notes import note_on
from rl_bridges.bridge.spec import WRAPPER, Spec, spec_of
from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.codec import open_paths
from rl_bridges.spaces.compare import diff_but_key_order
from rllib_ext._upstream.checkpoint import SavedAlgorithm
from rllib_ext.connectors.normalize import NormalizeObservations
from rllib_ext.connectors.observations import FlattenObservations, PadObservations, ValidateObservations
from rllib_ext.step_checks import check_choices, has_a_start

_SERVED_CONNECTORS = (FlattenObservations, PadObservations, ValidateObservations, NormalizeObservations)


def saved_bridge(
    saved: SavedAlgorithm, module: RLModule, module_id: str, agent: Any, max_len: MaxLen
) -> Bridge:
    agent = module_id if agent is None else agent
    if foreign := saved.foreign_connectors(_SERVED_CONNECTORS):
        raise ValueError(
            f"This policy was trained behind other connectors ({foreign}). Encode observations with "
            "get_codec(checkpoint), and use RLlib's EnvToModulePipeline.from_checkpoint and "
            "ModuleToEnvPipeline.from_checkpoint around the module."
        )
    pieces = {type(piece): piece for piece in saved.env_to_module_pieces()}
    space = module.observation_space
    spec = _spec_of_agent(saved, note_on(space) or Spec(Codec(space), flat=False), module.action_space, agent)
    if spec.made_by == WRAPPER:  # it lies within the env, so the policy gets its results
        spec = Spec(Codec(space), False, spec.actions)
    if has_a_start(module.action_space) and not note_on(module.action_space):
        spec = dataclasses.replace(spec, actions=WithoutStart(module.action_space))
    normalizing, (scale, clip) = pieces.get(NormalizeObservations), saved.action_scaling()
    spec = dataclasses.replace(
        spec if max_len is None else grown(spec, max_len),
        validate=spec.validate or ValidateObservations in pieces,
        normalize=normalizing is not None,
        scale_actions=scale,
        clip_actions=clip,
    )
    bridge = Bridge(spec)
    if normalizing and bridge.normalizer and (statistics := normalizing.statistics_of(module_id, agent)):
        bridge.normalizer.set_state(statistics)
    return bridge


def _spec_of_agent(saved: SavedAlgorithm, spec: Spec, action_space: Space, agent: Any) -> Spec:
    """Agents' raw spaces may differ while their encoded ones are equal. A module then has any one's spec."""
    alike = {}
    for name, (observations, actions) in saved.spaces_by_agent().items():
        own = (spec_of(observations) or spec).codec
        if actions == action_space and (
            observations == spec.space() if spec.packed else _pads_alike(own, spec.codec)
        ):
            alike[name] = dataclasses.replace(spec, codec=own).acting_in(actions)
    if agent in alike or not alike:
        return alike.get(agent) or spec.acting_in(action_space)
    first, *others = (spaces.Tuple([own.codec.space, own.actions.env_space]) for own in alike.values())
    if any(diff_but_key_order(first, other) for other in others):
        raise ValueError(
            f"This module fits agents with different spaces: pass agent_id, one of {list(alike)}"
        )
    return next(iter(alike.values()))


def _pads_alike(own: Codec, other: Codec) -> bool:
    return not open_paths(own) and not diff_but_key_order(own.padded_space, other.padded_space)


class WithoutStart(ActionMap):
    """Serves a run whose env got choices that counted from 0. Adding the start would change their meaning."""

    def leaf(self, space: Any) -> tuple[Space, Any]:
        return (space, None) if has_a_start(space) else super().leaf(space)

    def __call__(self, action: Any) -> Any:
        check_choices([action := super().__call__(action)], self.env_space)
        return action
