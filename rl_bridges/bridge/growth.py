"""Adapts a spec to longer lists. Actions, masks and indices that follow a list grow too."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.pieces import Choices, pieces_of
from rl_bridges.bridge.acting.ragged_actions import RaggedActionMap
from rl_bridges.bridge.acting.resizing import resized
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.forms import forms_for
from rl_bridges.bridge.masking.sources import joined_path
from rl_bridges.bridge.masking.targets import end_to_end_size
from rl_bridges.bridge.observing.places import places_in
from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import part_at, with_part
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.bounds import MaxLen, checked_length
from rl_bridges.spaces.codec import Codec, all_bounds, open_paths, plan_of, registrations_of, root_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.plan import Network
from rl_bridges.spaces.registry import carrying


def grown(spec: Spec, max_len: MaxLen) -> Spec:
    """An int raises the bound of every list to it. Ordinary choices behind a list's slots move up."""
    old, plan, actions = spec.codec, spec.plan, spec.actions.slotted
    with carrying(registrations_of(old)):
        before = all_bounds(old.space, old.max_len)
        bounds = before | _raised(spec, max_len)
        growth = {path: bounds[path] - before[path] for path in before}
        codec = Codec(_with_longer_indices(old, growth), bounds, old.overflow, roles=old.roles)
        if plan:
            actions = _grown_actions(plan, actions, growth)
            codec = _with_longer_masks(codec, plan, actions, before)
    if spec.actions is not spec.actions.slotted:
        actions = RaggedActionMap(actions, spec.packed_plan.routes)
    return dataclasses.replace(spec, codec=codec, actions=actions)


def _raised(spec: Spec, max_len: MaxLen) -> dict[str, int]:
    raw = spec.raw_codec
    before, texts = all_bounds(raw.space, raw.max_len), _texts_in(raw)
    if isinstance(max_len, Mapping):
        Codec(raw.space, before | dict(max_len))
        wanted = dict(max_len)
    else:
        least = checked_length(max_len, "max_len")
        wanted = {path: least for path, bound in before.items() if path not in texts and bound <= least}
    if wanted.keys() & open_paths(raw) or (open_paths(raw) and not wanted):
        raise SpaceError(f"The policy takes any length of {open_paths(raw)}, so those need no max_len.")
    if not wanted or any(bound < before[path] for path, bound in wanted.items()):
        raise SpaceError(f"max_len={max_len} raises none of the bounds of training, which are {before}.")
    if spec.outside:
        return {joined_path(path): bound for path, bound in wanted.items()}
    return wanted


def _texts_in(codec: Codec) -> set[str]:
    return {plan.path for plan in plan_of(codec).descendants() if plan.network is Network.TEXT}


def _with_longer_indices(codec: Codec, growth: dict[str, int]) -> Space:
    space, whole, places = codec.space, plan_of(codec), places_in(root_of(codec))
    for _, part in whole.fields():
        if part.network is Network.INDEX and isinstance(part.node, CategoricalNode):
            more = growth.get(whole.target_of(part.role.name).path, 0)  # type: ignore[union-attr]
            space = with_part(space, places[part.path].keys, _with_more_choices(part.node.space, more))
    return space


def _grown_actions(plan: ActionPlan, actions: ActionMap, growth: dict[str, int]) -> ActionMap:
    if not any(growth.get(items.name) for items in plan.items):
        return actions
    space, decoder = actions.env_space, actions.decoder
    bounds = all_bounds(space, decoder.codec.max_len) if decoder else {}
    for piece in plan.parts:
        route = piece.route if piece.list_route is None else piece.list_route
        part = part_at(space, route)
        if piece.items:
            slots = piece.items.slots + growth.get(piece.items.name, 0)
            if piece.list_route is not None:
                bounds[".".join(map(str, route))] = slots
            part = resized(part, (slots, *(part.shape or ())[1:]))
        elif isinstance(piece, Choices) and piece.pointers:
            more = np.zeros(len(piece.widths), np.int64)
            for number, pointer in piece.pointers.items():
                if added := growth.get(pointer.items.name, 0):
                    more[number] = added + max(pointer.first + pointer.items.slots - pointer.width, 0)
            part = _with_more_choices(part, more.reshape(part.shape))
        space = with_part(space, route, part)
    return actions.like_this_for(space, ActionDecoder(Codec(space, bounds)) if decoder else None)


def _with_longer_masks(codec: Codec, plan: ActionPlan, actions: ActionMap, before: dict[str, int]) -> Codec:
    pieces = pieces_of(actions, plan_of(codec), plan.roles, list(plan.mask_paths))
    successor: dict[Any, Any] = dict(zip(plan.parts, pieces, strict=True))
    space = codec.space
    bounds = all_bounds(codec.space, codec.max_len)
    places = places_in(root_of(plan.codec))
    for place, targets, form, *_ in plan.masks:
        forms = forms_for(successor[targets[0].piece], targets[0].component)
        if not place.lists:
            total = sum(end_to_end_size(successor[piece]) for piece, _ in targets)
            shape = (total,) if form is None else forms[form].shape
            space = with_part(space, place.keys, resized(place.node.space, shape))
        elif (path := place.lists[0]) not in {items.name for items in plan.items}:
            bounds[path] = max(before[path], forms[0].shape[0])
            space = with_part(space, places[path].keys, resized(places[path].node.space, (bounds[path],)))
    return Codec(space, bounds, codec.overflow, roles=codec.roles)


def _with_more_choices(space: Any, more: Any) -> Space:
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n + more), start=int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec.astype(np.int64) + more, start=space.start)
    return spaces.Box(space.low, np.asarray(space.high + more), dtype=np.promote_types(space.dtype, np.int32))  # type: ignore[arg-type]
