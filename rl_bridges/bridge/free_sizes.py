"""Finds the parts of an observation whose size a trained policy of ours does not depend on."""

from typing import Any, NamedTuple

from rl_bridges.bridge.observing.places import all_places
from rl_bridges.bridge.spec import Spec
from rl_bridges.roles import ends_of
from rl_bridges.spaces.codec import plan_of, root_of, stored_parts_of
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.text import TextNode
from rl_bridges.spaces.nodes.views import ENTRIES
from rl_bridges.spaces.plan import Network, relations_in


class Axis(NamedTuple):
    """Describes the free first axis of a list or an array."""

    name: str
    """It is the path of a list, or the name of Rows."""
    extra: int = 0
    """A mask has so many more entries, for the choices that name no item."""
    rank: int = 1
    """It is 2 for a square matrix."""

    def __str__(self) -> str:
        return f"{self.name or 'items'}{f'+{self.extra}' if self.extra else ''}"


class FreeSizes(NamedTuple):
    axes: dict[Node, Axis]
    indices: list[Node]
    """These may name items beyond their space's range."""

    @property
    def nodes(self) -> list[Node]:
        return [*self.axes, *self.indices]


def free_sizes(spec: Spec) -> FreeSizes:
    """A `max_len` of the user's stays a guard. The bound that a list's own space had in training does not."""
    codec, plan = spec.codec, spec.packed_plan
    whole, parts, places = plan_of(codec), stored_parts_of(codec), list(all_places(root_of(codec)))
    fixed_masks = [mask.place for mask in plan.fixed.masks]
    pinned = plan.pinned | {path for place in fixed_masks for path in place.lists}
    read_whole = {p.node for p in whole.descendants() if p.network not in (Network.IN_ROWS, Network.IGNORED)}
    read_whole |= {place.node for place in fixed_masks}
    axes: dict[Node, Axis] = {}
    for place in places:
        if _may_grow(place.node) and place.path not in pinned and not parts.is_dropped(place.node):
            axes[place.node] = Axis(place.path if place.is_named else ".".join(map(str, place.keys)))
    for rows in whole.rows if not spec.frames else ():
        arrays = [array for _, array in (*rows.node.arrays, *filter(None, [rows.node.used]))]
        if rows.path not in pinned and read_whole.isdisjoint(arrays):
            axes |= {array: Axis(rows.path) for array in arrays if not parts.is_dropped(array)}
    names, indices = {axis.name for axis in axes.values()}, []
    for part in whole.descendants():
        target: Any = part.network in (Network.INDEX, Network.EDGES) and whole.target_of(part.role.name)
        if target and target.path in names:
            if part.network is Network.INDEX:
                indices.append(part.node)
            else:
                axes[part.node] = Axis(target.path if target.role else part.path, rank=2)
    for _, part, marked in relations_in(whole):
        if part.network is Network.LINKS:
            indices += [marked.node] if marked.node in parts.indices else []
        elif any(whole.target_of(name).path in names for (name,) in ends_of(marked.role)):  # type: ignore[union-attr]
            axes[part.node.fields[ENTRIES]] = Axis(part.path)
    masks = [(m, p.pointer.items, len(p.ordinary)) for p in plan.picks if p.pointer for m in p.by_choice]
    masks += [(m, p.pointer.items, 0) for p in plan.picks if p.pointer for m in p.by_item]
    masks += [(m, rule.piece.item_lists[0], 0) for rule in plan.rules for m, _ in rule.masks]
    lists = {place.path: place.node for place in places if place.is_named}
    for mask, items, extra in masks:
        if mask.lists and (items.name in names or lists[mask.lists[0]].is_open):
            axes.setdefault(lists[mask.lists[0]], Axis(mask.lists[0]))
        elif items.name in names and mask.node not in read_whole:
            axes.setdefault(mask.node, Axis(mask.path) if items.is_list else Axis(items.name, extra))
    return FreeSizes(axes, indices)


def _may_grow(node: Node) -> bool:
    if not isinstance(node, ListNode) or isinstance(node, TextNode):
        return False
    return node.is_open or (node.max_len == node.own_bound and not node.truncate)
