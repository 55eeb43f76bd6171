"""Turns the keywords about actions into the stages that follow them. Both frameworks begin here."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.acting.action_map import ActionMap, choice_counts
from rl_bridges.bridge.acting.pieces import Choices, Component, env_tree, lies_within, pieces_of, plain_path
from rl_bridges.bridge.masking.action_plan import MOST_IN_A_TABLE, ActionPlan, Target, targets_at
from rl_bridges.bridge.masking.forms import GIVEN, JOINT, LIST, SHORT, forms_for
from rl_bridges.bridge.masking.outside import OutsideMasks, fields_of, result_of
from rl_bridges.bridge.masking.referee import subject_of
from rl_bridges.bridge.masking.sources import Probe, Source, in_info, joined_path
from rl_bridges.bridge.observing.places import places_in
from rl_bridges.bridge.observing.previous import NOW, PREVIOUS, space_with_previous
from rl_bridges.roles import Given, Ignore, IndexOf, Mask, PerItem, Role, Rows
from rl_bridges.spaces.bounded_sequence import BoundedSequence
from rl_bridges.spaces.bounds import MaxLen, Open, below, join
from rl_bridges.spaces.codec import (
    Codec,
    all_bounds,
    leaving_open,
    open_paths,
    plan_of,
    registrations_of,
    root_of,
)
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.discrete import MultiBinaryNode
from rl_bridges.spaces.nodes.ranges import ends
from rl_bridges.spaces.plan import Network
from rl_bridges.spaces.registry import carrying
from rl_bridges.spaces.viewing import split_index

ActionRoles = Role | Mapping[Any, Role] | None


class Wiring(NamedTuple):
    codec: Codec
    """It also holds the masks from `outside`."""
    plan: ActionPlan | None = None
    outside: OutsideMasks | None = None


def checked_action_roles(action_roles: object) -> dict[str, Role]:
    if action_roles is None:
        return {}
    roles: Any = action_roles if isinstance(action_roles, Mapping) else {"": action_roles}
    for role in roles.values():
        if not isinstance(role, IndexOf | PerItem | Given):
            raise TypeError(
                f"action_roles: expected IndexOf, PerItem, Given or a dict of these by path, found {role!r}"
            )
    return {plain_path(path): role for path, role in roles.items()}


def has_choices(actions: ActionMap) -> bool:
    return any(choice_counts(node.space) is not None for node in env_tree(actions).descendants())


def wire(
    codec: Codec,
    actions: ActionMap,
    roles: Mapping[str, Role],
    sources: Mapping[str, Source],
    probe: Probe | None,
) -> Wiring:
    """`codec` is that of the raw observations."""
    if not (roles or sources):
        return Wiring(codec)
    inside = {path: source.read_at(source.name) for path, source in sources.items() if source.kind == "obs"}
    plan, outside = ActionPlan(codec, actions, roles, inside), None
    if len(inside) < len(sources):
        pieces = pieces_of(actions, plan_of(codec), roles, list(sources))
        choices = [piece for piece in pieces if isinstance(piece, Choices)]
        sources, outside = _outside_masks(codec.space, choices, sources, probe)
        plan = joined_plan(plan, outside, sources)
    # A mask that is a list without a bound has as many slots as it can have entries.
    lengths = {one.path: one.full for one in plan.lengths} | plan.inner_lengths
    slots = {path: Open(length) for path, length in lengths.items() if path in open_paths(plan.codec)}
    codec = with_roles(with_bounds(plan.codec, slots), _roles_of_masks(plan) | plan.codec.roles)
    return Wiring(codec, ActionPlan(codec, actions, plan.roles, plan.mask_paths), outside)


def hint_at_pointer(codec: Codec, actions: ActionMap) -> str | None:
    """Words a hint for a user who gave no `action_roles`, where the spaces suggest one."""
    observed = plan_of(codec)
    choices = [piece for piece in pieces_of(actions, observed, {}, [""]) if isinstance(piece, Choices)]
    widths = {
        width for piece in choices if not isinstance(piece.node, MultiBinaryNode) for width in piece.widths
    }
    for plan in observed.descendants():
        if plan.network is Network.LIST and observed.target_of(plan.path) and plan.node.max_len in widths:
            return (
                f"The action has as many choices as {plan.path!r} has slots ({plan.node.max_len}). If it "
                f"names an item, pass action_roles=IndexOf({plan.path!r}) to use_spaces, or the policy "
                "cannot tell which item is which. If not, pass action_roles={}."
            )
    return None


def with_roles(codec: Codec, roles: Mapping[str, Role]) -> Codec:
    with carrying(registrations_of(codec)):
        return Codec(codec.space, codec.max_len, codec.overflow, roles=roles)


def with_bounds(codec: Codec, bounds: Mapping[str, int]) -> Codec:
    if not bounds:
        return codec
    with carrying(registrations_of(codec)):
        return Codec(
            codec.space,
            all_bounds(codec.space, codec.max_len) | dict(bounds),
            codec.overflow,
            roles=codec.roles,
        )


def moved(codec: Codec, space: Space, move: Callable[[str], str | None], bounds: MaxLen = None) -> Codec:
    """Gives a codec for `space`, in which the parts have the paths that `move` gives. None leaves one out."""
    max_len: MaxLen = codec.max_len
    if isinstance(max_len, dict):
        max_len = {new: bound for path, bound in max_len.items() if (new := move(path)) is not None}
    roles = {}
    for key, role in codec.roles.items():
        new_key, new_role = key if isinstance(role, Rows) else move(key), _moved_role(role, codec, move)
        if new_key is not None and new_role is not None:
            roles[new_key] = new_role
    with carrying(registrations_of(codec)):
        max_len = bounds or max_len
        return Codec(
            space, leaving_open(space, max_len) if open_paths(codec) else max_len, codec.overflow, roles=roles
        )


def part_codec(codec: Codec, key: Any) -> Codec:
    """Gives the codec of one field of a Dict."""

    def move(path: str) -> str | None:
        return path[len(str(key)) + 1 :] if lies_within(path, str(key)) else None

    return moved(codec, codec.space[key], move)  # type: ignore[index]


def beside_previous(
    codec: Codec, actions: ActionMap, roles: Mapping[str, Any], sources: Mapping[str, Source]
) -> tuple[Codec, dict[str, Any], dict[str, Source]]:
    """Moves all that names a part of the raw observation, for one that holds the previous step too."""
    if actions.decoder or any(isinstance(role, PerItem) for role in roles.values()):
        raise SpaceError("previous=True needs an action of one shape, without lists and without PerItem.")
    move = functools.partial(below, NOW)
    joined = moved(codec, space_with_previous(codec.space, actions.env_space), move)
    roles = {path: _moved_role(role, codec, move) for path, role in roles.items()}
    places = places_in(root_of(joined))
    pointers = {
        own: IndexOf(role.name, role.start)
        for path, role in roles.items()
        if isinstance(role, IndexOf) and (own := below(f"{PREVIOUS}.action", path)) in places
    }
    sources = {path: s._replace(name=move(s.name)) if s.kind == "obs" else s for path, s in sources.items()}
    return with_roles(joined, joined.roles | pointers), roles, sources


def joined_plan(plan: ActionPlan, outside: OutsideMasks, sources: Mapping[str, Source]) -> ActionPlan:
    roles: Any = {path: _moved_role(role, plan.codec, joined_path) for path, role in plan.roles.items()}
    masks = {
        path: s.read_at(joined_path(s.name) if s.kind == "obs" else outside.path_of(s))
        for path, s in sources.items()
    }
    return ActionPlan(moved(plan.codec, outside.space, joined_path), plan.actions, roles, masks)


def _moved_role(role: Any, codec: Codec, move: Callable[[str], str | None]) -> Role | None:
    def of_array(path: str | None) -> str | None:
        base, index = split_index(path or "")
        return None if path is None or (new := move(base)) is None else new + index

    def of_items(names: Any) -> Any:
        if isinstance(names, tuple):
            return None if None in (each := tuple(map(of_items, names))) else each
        return names if isinstance(codec.roles.get(names), Rows) else move(names)

    if isinstance(role, Rows):
        paths = [new for path in role.paths if (new := of_array(path)) is not None]
        flags = {"used": of_array(role.used), "removed": of_array(role.removed)}
        return Rows(*paths, **flags, columns=role.columns) if paths else None
    named = {
        key: of_items(names) for key in ("name", "to") if (names := getattr(role, key, None)) is not None
    }
    if None in named.values():
        return None
    return dataclasses.replace(role, **named) if named else role


def _roles_of_masks(plan: ActionPlan) -> dict[str, Role]:
    """No mask is normalised. One for items reaches each item alone, or their order would matter."""
    roles: dict[str, Role] = {}
    names = {items.name for items in plan.items}
    for place, targets, *_, form in plan.masks:
        wholes = [plan.whole_of[piece] for piece, _ in targets]
        is_of_pairs = bool(wholes[0].given) and form is not None and form.name in (GIVEN, JOINT)
        if own := [path for path in place.lists if path not in names]:
            roles[own[0]] = Ignore()
        elif (any(whole.item_lists for whole in wholes) and (is_of_pairs or not place.lists)) or (
            is_of_pairs and math.prod(place.shape) > MOST_IN_A_TABLE
        ):
            roles[place.path] = Ignore()
        else:
            roles[place.path] = Mask()
    given = [path for path, role in plan.codec.roles.items() if not isinstance(role, Rows)]
    return {path: role for path, role in roles.items() if not any(lies_within(path, one) for one in given)}


def _with_firsts(source: Source, choices: list[Choices], path: str) -> Source:
    if source.reading != LIST:
        return source
    target, *others = targets_at(choices, path)
    if others or target.piece.items or isinstance(target.piece.node, MultiBinaryNode):
        raise SpaceError(
            f"LegalList is for a Discrete, a MultiDiscrete or a Box of integers. {subject_of(path)} is none "
            "of those. Give each part a list of its own, as action_mask={PATH: LegalList(...)}, or a mask."
        )
    return source._replace(
        firsts=tuple(int(ends(one.piece.node)[0].flat[one.number]) for one in _listed(target))
    )


def _listed(target: Target) -> list[Component]:
    """Gives the choices of which each entry in a list of legal actions has a value."""
    piece, component = target
    numbers = range(len(piece.widths)) if component is None else [component]
    return target.axes or [Component(piece, number) for number in numbers]


def _outside_masks(
    space: Space, choices: list[Choices], sources: Mapping[str, Source], probe: Probe | None
) -> tuple[dict[str, Source], OutsideMasks]:
    """Also completes the sources with what only the action and the env can tell."""

    def example(source: Source) -> Any:
        if probe is None:
            raise SpaceError(f"Without an env, the shape of the mask at {source} is not known. Set the env.")
        info = probe.first_info()
        if source.function:
            is_known = source.name in probe.known
            return (
                probe.known[source.name] if is_known else result_of(source, probe.first_observation(), info)
            )
        method = probe.method(source.name) if source.kind == "env" else None
        if (value := method() if method else in_info(info, source)) is None:
            raise SpaceError(f"The mask is at {source}, but the info after a reset has only {list(info)}.")
        return value

    mask_spaces, completed = {}, {}
    for path, source in sources.items():
        if source.kind == "env" and probe and not probe.method(source.name):
            raise SpaceError(f"action_mask: the env has no method {source.name!r} that needs no argument.")
        source = _with_firsts(source, choices, path)
        if source.kind != "obs":
            target, *others = targets_at(choices, path)
            if source.reading == LIST:
                # A pointer's mask ends with its last legal item, so that it fits any number of items.
                widths = tuple(one.width for one in _listed(target))
                mask_spaces[source] = flags_space(widths, bool(target.pointer) and len(widths) == 1)
            elif not others and target.axes and np.ndim(first := example(source)) > 1:
                source, mask_spaces[source] = _given_earlier_choices(source, target.axes, np.shape(first))
            else:
                mask_spaces[source] = _mask_space(choices, path, functools.partial(example, source))
        completed[path] = source
    return completed, OutsideMasks(space, tuple(mask_spaces), tuple(mask_spaces.values()))


def _given_earlier_choices(
    source: Source, axes: list[Component], shape: tuple[int, ...]
) -> tuple[Source, Space]:
    may_be_short = [bool(one.pointer and one.pointer.items.is_list) for one in axes]
    if len(shape) != len(axes) or not any(may_be_short):
        return source, flags_space(shape, False)
    sides = (
        one.width if is_short else side for one, is_short, side in zip(axes, may_be_short, shape, strict=True)
    )
    return source._replace(reading=SHORT), flags_space(tuple(sides), False)


def _mask_space(choices: list[Choices], path: str, example: Callable[[], Any]) -> Space:
    """Asks for an example only where the mask could have several forms."""
    targets = targets_at(choices, path)
    piece, component = targets[0]
    is_named = len(targets) == 1 and (component is not None or piece.path == path)
    if is_named and (component is not None or (not piece.node.shape and not piece.items)):
        return flags_space(forms_for(piece, component)[0].shape, _may_be_short(targets[0]))
    value = example()
    is_per_item = is_named and piece.items is not None
    if not is_per_item and (fields := fields_of(value)):
        return spaces.Dict(
            {key: _mask_space(choices, join(path, key), lambda v=v: v) for key, v in fields.items()}  # type: ignore[misc]
        )
    shape = np.shape(value)
    if len(targets) == 1 and piece.list_route is not None and piece.items and piece.items.is_list:
        row = forms_for(piece)[0].shape[1:] if shape == (0,) else shape[1:]
        if piece.items.is_open:
            return spaces.Sequence(spaces.Box(0, 1, row), stack=True)
        return flags_space((piece.items.slots, *row), True)
    if len(targets) == 1 and _may_be_short(targets[0]):
        return flags_space(forms_for(piece)[0].shape, True)
    return flags_space(shape, False)


def _may_be_short(target: Target) -> bool:
    return bool(target.pointer and target.pointer.items.is_list)


def flags_space(shape: tuple[int, ...], is_list: bool) -> Space:
    if is_list:
        return BoundedSequence(spaces.Box(0, 1, shape[1:]), shape[0], stack=True)
    return spaces.Box(0, 1, shape)
