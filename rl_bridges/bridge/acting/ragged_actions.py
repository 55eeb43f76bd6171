"""Maps the parts of an action whose size follows the observation's items, in the packed layout."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_bridges.bridge.acting.action_map import ActionMap, scaling
from rl_bridges.bridge.acting.pieces import Choices, env_tree
from rl_bridges.bridge.acting.resizing import resized
from rl_bridges.bridge.notes import noted
from rl_bridges.bridge.observing.finite import require_finite
from rl_bridges.bridge.packed_box import PackedBox
from rl_bridges.nests import Keys, batch_of_one, map_arrays, part_at, row_count, with_part
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.bounds import Open
from rl_bridges.spaces.codec import Codec, all_bounds, registrations_of, root_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.formats import FORMAT, require_format
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.ranges import ends
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.packed.packer import as_padded
from rl_bridges.spaces.packed_batches import read_packed, written
from rl_bridges.spaces.ragged import Packed, Ragged, is_packed
from rl_bridges.spaces.registry import carrying

_NOTHING = spaces.Box(0, 0, (1,))
"""It takes the place of a part that is mapped on its own."""


def node_at(actions: ActionMap, route: Keys) -> Any:
    """Gives None if a registered space lies on the way."""
    node: Any = env_tree(actions)
    for key in route:
        node = getattr(node, "fields", {}).get(key)
    return node


def _map_like(actions: ActionMap, space: spaces.Space, bounds: dict[str, int]) -> ActionMap:
    if not actions.decoder:
        return actions.like_this_for(space, None)
    with carrying(registrations_of(actions.decoder.codec)):
        own = {path: bounds[path] for path in all_bounds(space, 1)}
        return actions.like_this_for(space, ActionDecoder(Codec(space, own)))


def _bounds_of(actions: ActionMap) -> dict[str, int]:
    if not actions.decoder:
        return {}
    with carrying(registrations_of(actions.decoder.codec)):
        return all_bounds(actions.env_space, actions.decoder.codec.max_len)


class ItemActions:
    """Packs the actions of a list's items. Each is what the network would choose for a list of one item."""

    def __init__(self, actions: ActionMap, route: Keys) -> None:
        self.route, self.node = route, node_at(actions, route)
        self.is_list, path = isinstance(self.node, ListNode), ".".join(map(str, route))
        below = {
            own.removeprefix(path).removeprefix("."): n
            for own, n in _bounds_of(actions).items()
            if f"{own}.".startswith(f"{path}." * bool(path))
        }
        one = self.node.space if self.is_list else resized(self.node.space, (1, *self.node.shape[1:]))
        self.map = _map_like(actions, one, below | {"": 1})
        self.space: Any = self.map.space["values"] if self.is_list else self.map.space  # type: ignore[index]
        self._codec = Codec(spaces.Sequence(self.space), {"": Open(1)})
        self._to_bounds = scaling(self.space, True, False)

    def route_within(self, route: Keys) -> Keys:
        """Takes the route of a piece, and gives that in `space`."""
        return route[len(self.route) + self.is_list :]

    def write(self, items: Ragged, lead: tuple[int, ...]) -> np.ndarray:
        return written(self._codec, Packed(items, lead))

    def read(self, rows: np.ndarray) -> Ragged:
        items = read_packed(self._codec, rows, to_change=True).values
        items.values = as_padded(root_of(self._codec).item, items.values, int(items.lengths.sum()))  # type: ignore[attr-defined]
        return items

    def env_values(self, rows: np.ndarray) -> list[Any]:
        items = self.read(rows)
        require_finite(values := items.values, "action")
        values = self._to_bounds(values) if self._to_bounds else values
        spans = list(pairwise([0, *items.lengths.cumsum().tolist()]))
        if not self.is_list:
            array = np.asarray(self.map.fitted(values), self.node.dtype).reshape(-1, *self.node.shape[1:])
            return [array[start:end] for start, end in spans]
        values, item = self.map.fitted({"mask": None, "values": values})["values"], self.node.item
        each = [item.unpad(map_arrays(lambda array, i=i: array[i, 0], values)) for i in range(spans[-1][1])]
        return [self.node.build(each[start:end]) for start, end in spans]


class AnyPointer:
    """Lets a piece name more items than its space has values."""

    def __init__(self, piece: Choices) -> None:
        self.route, self.piece = piece.route, piece
        self.shift = np.ravel(ends(piece.node)[0]).astype(np.int64) - piece.start
        """It leads from the network's values to the env's."""

    def is_beyond(self, values: Any) -> bool:
        piece = self.piece
        return bool((np.reshape(values, (-1, len(piece.widths))) - piece.start >= piece.widths).any())

    def env_values(self, values: np.ndarray) -> list[Any]:
        node = self.piece.node
        exact = (values.reshape(len(values), -1).astype(np.int64) + self.shift).reshape(-1, *node.shape)
        return list(map(node.unpad, in_own_dtype(exact, node.dtype)))


def in_own_dtype(choices: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if (narrow := choices.astype(dtype, copy=False)) is not choices and (narrow != choices).any():
        raise SpaceError(
            f"action: the policy chose item {choices.max()}, which the action's {dtype} cannot name."
        )
    return narrow


class RaggedActionMap(ActionMap):
    """Offers a PackedBox at each of `routes`, where the env takes one action for each item.

    Each of `pointers` may name items beyond its space.
    """

    def __init__(self, slotted: ActionMap, routes: Sequence[Keys], pointers: Sequence[Choices] = ()) -> None:
        vars(self).update(vars(slotted), changes_nothing=False)
        self._slotted = slotted
        self.per_item = [ItemActions(slotted, tuple(route)) for route in routes]
        self.pointers = list(map(AnyPointer, pointers))
        space, rest = slotted.space, slotted.env_space
        for part in self.per_item:
            space = with_part(space, part.route, PackedBox())
        for route in (one.route for one in self._parts):
            rest = with_part(rest, route, _NOTHING)
        self.space, self.rest = noted(space, self), _map_like(slotted, rest, _bounds_of(slotted))

    @property
    def slotted(self) -> ActionMap:
        return self._slotted

    @property
    def _parts(self) -> list[Any]:
        return [*self.per_item, *self.pointers]

    def is_needed_for(self, actions: Any) -> bool:
        """Tells whether these actions were chosen for another size than that of the slotted map."""
        return any(is_packed(part_at(actions, part.route)) for part in self.per_item) or any(
            part.is_beyond(part_at(actions, part.route)) for part in self.pointers
        )

    def __call__(self, action: Any) -> Any:
        return self.each(batch_of_one(action), 1)[0]

    def each(self, actions: Any, count: int) -> list[Any]:
        own = {part.route: part.env_values(np.asarray(part_at(actions, part.route))) for part in self._parts}
        if () in own:
            return own[()]
        for route in own:
            actions = with_part(actions, route, np.zeros((count, 1), np.float32))
        results = self.rest.each(actions, count)
        for route, values in own.items():
            results = [with_part(one, route, value) for one, value in zip(results, values, strict=True)]
        return results

    def by_row(self, actions: Any, count: int) -> Any:
        return self.each(actions, count)

    def stacked(self, actions: Any) -> Any:
        each, root = self.each(actions, row_count(actions)), env_tree(self)
        return np.stack(each) if isinstance(root, ArrayNode) else root.stack(each)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "slotted": self._slotted, "routes": [part.route for part in self.per_item]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state, "action space")
        RaggedActionMap.__init__(self, state["slotted"], state["routes"])
