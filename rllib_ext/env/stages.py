"""What the settings make of each agent's two spaces together."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from ray.rllib.core.columns import Columns

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.logits import require_few_logits
from rl_bridges.bridge.acting.pieces import env_tree, lies_within, pieces_without_rules
from rl_bridges.bridge.masking.ambiguity import require_one_meaning
from rl_bridges.bridge.masking.sources import Probe, Source, sources_in, usual_path
from rl_bridges.bridge.masking.wiring import (
    action_bounds,
    checked_action_roles,
    found_sources,
    has_choices,
    no_mask_found,
    offering_no_mask,
    wire,
)
from rl_bridges.bridge.observing.places import places_in
from rl_bridges.bridge.spec import Encoding
from rl_bridges.nests import map_arrays
from rl_bridges.roles import PerItem, Role
from rl_bridges.spaces.codec import plan_of, root_of
from rl_bridges.spaces.registry import carrying
from rllib_ext.settings import Settings


class Stages(NamedTuple):
    encoding: Encoding
    actions: ActionMap


def stages_for(
    settings: Settings,
    spaces_by_agent: Mapping[Any, tuple[Space, Space]],
    probes: Mapping[Any, Probe | None],
    all_agents: bool = True,
) -> dict[Any, Stages]:
    """A mask or a role applies to the agents that it fits. Of `all_agents`, it must fit one."""
    with offering_no_mask(settings.action_mask):
        return _stages_for(settings, spaces_by_agent, probes, all_agents)


def _stages_for(
    settings: Settings,
    spaces_by_agent: Mapping[Any, tuple[Space, Space]],
    probes: Mapping[Any, Probe | None],
    all_agents: bool,
) -> dict[Any, Stages]:
    codecs = settings.codecs({agent: own for agent, (own, _) in spaces_by_agent.items()}, all_agents)
    action_spaces = {agent: own for agent, (_, own) in spaces_by_agent.items()}
    wanted = checked_action_roles(settings.action_roles)
    roles = {agent: _roles_that_fit(wanted, codec) for agent, codec in codecs.items()}
    roles = {agent: own | _strays(wanted, roles, all_agents) for agent, own in roles.items()}
    actions = _action_maps(settings, action_spaces, codecs, roles, all_agents)

    sources: dict[Any, dict[str, Source]] = {}
    wants_dict = {}
    for agent, codec in codecs.items():
        action_mask = settings.action_mask
        wants_dict[agent] = action_mask is not None or _own_module_needs_a_dict(
            settings, codec, actions[agent]
        )
        if settings.format < 3 and not wants_dict[agent]:  # that run was trained without the mask
            action_mask = False
        sources[agent] = found_sources(action_mask, codec, actions[agent], probes[agent])
    if len(codecs) > 1 or not all_agents:
        fitting = {a: _sources_that_fit(sources[a], codecs[a], actions[a]) for a in codecs}
        strays = _strays(
            next(iter(sources.values())), fitting, all_agents and bool(sources_in(settings.action_mask))
        )
        sources = {agent: own | strays for agent, own in fitting.items()}
    if settings.action_mask is True and all_agents and not any(sources.values()):
        raise no_mask_found()

    stages = {}
    for agent, codec in codecs.items():
        _require_a_follower(settings, sources[agent], roles[agent])
        codec, plan, outside = wire(codec, actions[agent], roles[agent], sources[agent], probes[agent])
        if plan and settings.format > 2:
            require_one_meaning(plan, sources[agent])
        if not (plan or settings.has_own_module):
            require_few_logits(pieces_without_rules(actions[agent]))
        reads_dict = (wants_dict[agent] and settings.has_own_module) or (
            settings.is_implied and not settings.takes_any_layout
        )
        keeps_dict = bool(sources[agent] and reads_dict) and isinstance(codec.space, spaces.Dict)
        encoding = dataclasses.replace(settings.encoding(codec, keeps_dict), plan=plan, outside=outside)
        stages[agent] = Stages(encoding, actions[agent])
    return stages


def _require_a_follower(settings: Settings, sources: Mapping[str, Source], roles: Mapping[str, Role]) -> None:
    if settings.algorithm_without_masks and (sources or roles):
        raise SpaceError(
            f"{settings.algorithm_without_masks} cannot follow masks or action roles. Use PPO, DQN or SAC."
        )
    source = sources.get("")
    is_found = settings.action_mask is None and source is not None and source.kind != "obs"
    if is_found and (settings.has_own_module or settings.spells_out_spaces):
        reader = "A module of your own" if settings.has_own_module else "The config's observation_space"
        raise SpaceError(
            f"The env has a mask at {source}, which must join the observation to be followed. {reader} may "
            f'not expect that. If it takes Dict(action_mask, observations), pass action_mask="{source}".'
        )


def _roles_that_fit(roles: Mapping[str, Any], codec: Codec) -> dict[str, Role]:
    return {path: role for path, role in roles.items() if plan_of(codec).target_of(role.name)}


def _sources_that_fit(sources: dict[str, Source], codec: Codec, actions: ActionMap) -> dict[str, Source]:
    observed, parts = places_in(root_of(codec)), places_in(env_tree(actions))
    return {
        path: source
        for path, source in sources.items()
        if (source.kind != "obs" or source.name in observed)
        and any(lies_within(path, part) for part in parts if part or not path or len(parts) == 1)
        and has_choices(actions)
    }


def _strays(wanted: Mapping[str, Any], by_agent: Mapping[Any, Mapping[str, Any]], must_fit: bool) -> Any:
    """The entries that fit no agent. Any agent's plan refuses them, and says why."""
    return {k: v for k, v in wanted.items() if must_fit and all(k not in own for own in by_agent.values())}


def _action_maps(
    settings: Settings,
    action_spaces: Mapping[Any, Space],
    codecs: Mapping[Any, Codec],
    roles: Mapping[Any, Mapping[str, Role]],
    all_agents: bool,
) -> dict[Any, ActionMap]:
    per_item = [agent for agent, own in roles.items() if any(isinstance(r, PerItem) for r in own.values())]
    others = {agent: space for agent, space in action_spaces.items() if agent not in per_item}
    maps = settings.action_maps(others, all_agents and not per_item)
    for agent in per_item:
        with carrying(settings.registrations):
            bounds = action_bounds(action_spaces[agent], settings.action_max_len, codecs[agent], roles[agent])
        own = dataclasses.replace(settings, action_max_len=bounds)
        maps |= own.action_maps({agent: action_spaces[agent]}, all_agents and len(action_spaces) == 1)
    return maps


def _own_module_needs_a_dict(settings: Settings, codec: Codec, actions: ActionMap) -> bool:
    """Whether a module of the user's fails on the flat vector, and works on the Dict that has the mask.

    It is tried, because release 0.1 gave such modules the vector, and those that read it must keep it.
    """
    if not (settings.own_modules and settings.layout == "auto" and has_choices(actions)):
        return False
    if not isinstance(codec.space, spaces.Dict) or usual_path(root_of(codec)) not in codec.space.spaces:
        return False
    key = repr((codec, actions.space))
    if key not in settings.needs_a_dict:
        flat, padded = Encoding(codec, True), Encoding(codec, False, plan=_any_plan(codec, actions))
        settings.needs_a_dict[key] = padded.plan is not None and any(
            not _runs(spec, flat, actions) and _runs(spec, padded, actions) for spec in settings.own_modules
        )
    return settings.needs_a_dict[key]


def _any_plan(codec: Codec, actions: ActionMap) -> Any:
    try:
        return wire(codec, actions, {}, found_sources(True, codec, actions, None), None).plan
    except SpaceError:
        return None


def _runs(spec: Any, encoding: Encoding, actions: ActionMap) -> bool:
    blank = np.zeros((2, *encoding.codec.flat_space.shape), np.float32)
    blank = blank if encoding.flat else root_of(encoding.codec).filler((2,))
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module = dataclasses.replace(
                spec, observation_space=encoding.space(), action_space=actions.space
            ).build()
            if not module.is_stateful():
                module.forward_inference({Columns.OBS: map_arrays(_as_ones, blank)})
    except Exception:
        return False
    return True


def _as_ones(array: np.ndarray) -> torch.Tensor:
    """Masks must allow something. Integers keep the filler, which lies within their space."""
    tensor = torch.as_tensor(array)
    return torch.ones_like(tensor) if tensor.is_floating_point() or tensor.dtype is torch.int8 else tensor
