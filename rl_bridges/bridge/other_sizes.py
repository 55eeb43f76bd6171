"""Tells whether other envs differ from those of training only in the number of their items."""

from typing import Any

from gymnasium import Space

from rl_bridges.bridge.acting.pieces import env_tree
from rl_bridges.bridge.free_sizes import free_sizes
from rl_bridges.bridge.masking.sources import OBSERVATIONS
from rl_bridges.bridge.observing.places import all_places
from rl_bridges.bridge.spec import Spec
from rl_bridges.spaces.codec import root_of, stored_parts_of
from rl_bridges.spaces.compare import diff_but_key_order
from rl_bridges.spaces.errors import Mismatch
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.views import ViewNode


def beyond_sizes(spec: Spec, observations: Space, actions: Space) -> dict[str, list[Mismatch]]:
    """Gives the other differences of "obs" and "action". Where sizes differ, so may the bounds of numbers."""
    free, parts, is_joined = free_sizes(spec), stored_parts_of(spec.codec), bool(spec.sources)
    places: dict[str, Any] = {
        "".join(place.steps[is_joined:]): place.node
        for place in all_places(root_of(spec.codec))
        if not is_joined or place.keys[:1] == (OBSERVATIONS,)
    }
    views = {node.inner for node in root_of(spec.codec).descendants() if isinstance(node, ViewNode)}
    plan, names = spec.packed_plan, {axis.name for axis in free.axes.values()}
    pieces = [one.piece for one in plan.choosers if names.issuperset(i.name for i in one.piece.item_lists)]
    routes = {piece.route if piece.list_route is None else piece.list_route for piece in pieces}
    resizable = {"".join(place.steps) for place in all_places(env_tree(spec.actions)) if place.keys in routes}
    of_observations = diff_but_key_order(spec.raw_codec.space, observations)
    of_actions = diff_but_key_order(spec.actions.env_space, actions)

    def is_of_a_size(one: Mismatch) -> bool:
        node = places.get(one.path)
        is_in_view = (
            node in views and one.what == "shape" and any(own in free.axes for own in node.descendants())
        )
        return is_in_view or (one.what in ("shape", "length") and node in free.axes)

    def follows(one: Mismatch) -> bool:
        node = places.get(one.path)
        may_differ = isinstance(node, BoxNode) or node in free.indices or node in views
        return (node is not None and parts.is_dropped(node)) or (
            one.what in ("bounds", "dtype") and may_differ
        )

    other_actions = [one for one in of_actions if one.path not in resizable or one.what == "type"]
    if any(map(is_of_a_size, of_observations)) or len(other_actions) < len(of_actions):
        of_observations = [one for one in of_observations if not (is_of_a_size(one) or follows(one))]
    return {"obs": of_observations, "action": other_actions}
