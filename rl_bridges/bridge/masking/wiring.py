"""Turns the keywords about actions into the stages that follow them. Both frameworks begin here."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_bridges.bridge.acting.action_map import ActionMap, choice_counts
from rl_bridges.bridge.acting.pieces import Choices, env_tree, lies_within, pieces_of, plain_path
from rl_bridges.bridge.masking.action_plan import MOST_IN_A_TABLE, ActionPlan
from rl_bridges.bridge.masking.forms import GIVEN, JOINT
from rl_bridges.bridge.masking.mask_spaces import outside_masks
from rl_bridges.bridge.masking.outside import OutsideMasks
from rl_bridges.bridge.masking.sources import Probe, Source, joined_path
from rl_bridges.bridge.moving import moved, moved_role, with_bounds, with_roles
from rl_bridges.bridge.observing.places import places_in
from rl_bridges.bridge.observing.previous import NOW, PREVIOUS, space_with_previous
from rl_bridges.roles import Given, Ignore, IndexOf, Mask, PerItem, Role, Rows
from rl_bridges.spaces.bounds import Open, below
from rl_bridges.spaces.codec import (
    Codec,
    open_paths,
    plan_of,
    root_of,
)
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.discrete import MultiBinaryNode
from rl_bridges.spaces.plan import Network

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
        sources, outside = outside_masks(codec.space, choices, sources, probe)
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


def beside_previous(
    codec: Codec, actions: ActionMap, roles: Mapping[str, Any], sources: Mapping[str, Source]
) -> tuple[Codec, dict[str, Any], dict[str, Source]]:
    """Moves all that names a part of the raw observation, for one that holds the previous step too."""
    if actions.decoder or any(isinstance(role, PerItem) for role in roles.values()):
        raise SpaceError("previous=True needs an action of one shape, without lists and without PerItem.")
    move = functools.partial(below, NOW)
    joined = moved(codec, space_with_previous(codec.space, actions.env_space), move)
    roles = {path: moved_role(role, codec, move) for path, role in roles.items()}
    places = places_in(root_of(joined))
    pointers = {
        own: IndexOf(role.name, role.start)
        for path, role in roles.items()
        if isinstance(role, IndexOf) and (own := below(f"{PREVIOUS}.action", path)) in places
    }
    sources = {path: s._replace(name=move(s.name)) if s.kind == "obs" else s for path, s in sources.items()}
    return with_roles(joined, joined.roles | pointers), roles, sources


def joined_plan(plan: ActionPlan, outside: OutsideMasks, sources: Mapping[str, Source]) -> ActionPlan:
    roles: Any = {path: moved_role(role, plan.codec, joined_path) for path, role in plan.roles.items()}
    masks = {
        path: s.read_at(joined_path(s.name) if s.kind == "obs" else outside.path_of(s))
        for path, s in sources.items()
    }
    return ActionPlan(moved(plan.codec, outside.space, joined_path), plan.actions, roles, masks)


def _roles_of_masks(plan: ActionPlan) -> dict[str, Role]:
    """No mask is normalised. One for items reaches each item alone, or their order would matter."""
    roles: dict[str, Role] = {}
    names = {items.name for items in plan.items}
    for place, targets, *_, form in plan.masks:
        wholes = [plan.whole_of[piece] for piece, _ in targets]
        is_of_pairs = bool(wholes[0].given) and form is not None and form.name in (GIVEN, JOINT)
        is_of_items = any(whole.item_lists for whole in wholes) and (is_of_pairs or not place.lists)
        is_large = is_of_pairs and math.prod(place.shape) > MOST_IN_A_TABLE  # it would take most weights
        own = [path for path in place.lists if path not in names and not place.path[len(path) :].strip(".*")]
        if own:  # these lists hold nothing but the mask
            roles[own[0]] = Ignore()
        elif is_of_items or is_large:
            roles[place.path] = Ignore()
        else:
            roles[place.path] = Mask()
    given = [path for path, role in plan.codec.roles.items() if not isinstance(role, Rows)]
    return {path: role for path, role in roles.items() if not any(lies_within(path, one) for one in given)}
