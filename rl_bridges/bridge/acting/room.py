"""Tells how many items an action has room for. That gives a list without a bound its number of slots."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from rl_bridges.bridge.acting.action_map import choice_counts
from rl_bridges.roles import IndexOf, PerItem
from rl_bridges.spaces.bounds import MOST_ITEMS, Open, join
from rl_bridges.spaces.codec import Codec, plan_of
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.ranges import ends
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.tree import compile_space


def slots_for(codec: Codec, action_space: Space, roles: Mapping[str, Any]) -> dict[str, Open]:
    """Gives new bounds for the packed layout. An action with less room than a bound becomes the guard."""
    room: dict[str, int] = {}
    for role, count in _room(compile_space(action_space), "", roles, None):
        if (target := plan_of(codec).target_of(role.name)) and not target.role:
            is_tighter = count < target.node.max_len and not target.node.truncate
            if count > 0 and (target.node.is_open or is_tighter):
                room[target.path] = max(room.get(target.path, 1), min(count, MOST_ITEMS))
    return {path: Open(count) for path, count in room.items()}


def _room(node: Any, path: str, roles: Mapping[str, Any], role: Any) -> Iterator[tuple[Any, int]]:
    node, role = innermost(node), roles.get(path, role)
    if isinstance(node, RecordNode):
        for key, field in node.fields.items():
            yield from _room(field, join(path, key), roles, role)
    elif isinstance(node, ArrayNode) and isinstance(role, PerItem):
        yield role, node.shape[0] if node.shape else 0
    elif isinstance(node, ArrayNode) and choice_counts(node.space) is not None:
        for number, last in enumerate(np.ravel(ends(node)[1]).tolist()):
            if isinstance(own := roles.get(join(path, number), role), IndexOf):
                yield own, last + 1 - own.start
