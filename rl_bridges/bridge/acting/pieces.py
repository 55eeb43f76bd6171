"""Cuts an action space into the pieces that a network chooses one by one, by its `action_roles`."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.acting.action_map import ActionMap, choice_counts
from rl_bridges.nests import Keys, part_at
from rl_bridges.roles import Given, IndexOf, PerItem, Role
from rl_bridges.spaces.bounds import Bounds, join
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node, Shape
from rl_bridges.spaces.nodes.box import SimplexNode
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.ranges import ends
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.rows import row_of
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.plan import Network, Plan
from rl_bridges.spaces.tree import compile_space

_FREE_LOGITS = 256
"""So many cost less than one more distribution would."""


class ItemList(NamedTuple):
    """Describes a list, Rows or a Graph's nodes in the observation."""

    name: str
    slots: int
    is_list: bool
    """It tells whether the env gives the real items alone. Rows always have their full length."""
    most: int | None = None
    """It tells how many items the env's own space allows, if it says so."""
    is_open: bool = False
    """It tells whether the list has no bound."""


class Pointer(NamedTuple):
    """Describes a choice of which some values name items. `first` names slot 0, even if out of range."""

    items: ItemList
    first: int
    width: int

    @property
    def choices(self) -> range:
        return range(max(self.first, 0), min(self.first + self.items.slots, self.width))

    @property
    def slots(self) -> slice:
        return slice(self.choices.start - self.first, self.choices.stop - self.first)

    @property
    def is_end_known(self) -> bool:
        """Tells whether the spaces tell which of the values behind the slots name items."""
        return self.items.most is not None and self.width >= self.first + self.items.most


class Component(NamedTuple):
    """Names one discrete choice."""

    piece: "Choices"
    number: int

    @property
    def width(self) -> int:
        return self.piece.widths[self.number]

    @property
    def pointer(self) -> Pointer | None:
        return self.piece.pointers.get(self.number)


@dataclass(eq=False)
class Piece:
    path: str
    route: Keys
    """It leads to its value in the space that the network acts in."""
    node: Any
    """It is the node of its value, or of one item's."""
    shape: Shape | None
    """It is the shape of the network's value, if that is one array."""
    items: ItemList | None = None
    """It is set if the piece has one value for each item."""
    list_route: Keys | None = None
    """It leads to the list that holds those values, unless they are the rows of an array."""
    given: dict[int | None, list[Component]] = field(default_factory=dict)
    """It has the earlier choices that each component depends on, or under None those of all the piece."""

    @property
    def item_lists(self) -> list[ItemList]:
        """Gives the lists whose items it acts for, or can name."""
        if self.items:
            return [self.items]
        earlier = (one.pointer for own in self.given.values() for one in own)
        return [one.items for one in (*getattr(self, "pointers", {}).values(), *earlier) if one]


@dataclass(eq=False)
class Choices(Piece):
    """Describes an array of discrete choices, its *components*, which masks and IndexOf can apply to."""

    widths: list[int] = field(default_factory=list)
    start: Any = 0
    """It is the network's value for the first choice of each component."""
    dtype: Any = np.int64
    pointers: dict[int, Pointer] = field(default_factory=dict)
    is_joint: bool = False
    """It tells whether all combinations of the components are drawn as one choice."""
    members: list["Choices"] = field(default_factory=list)
    """If it joins parts of the action that depend on each other, these are those. It then has no route."""

    def value_in(self, actions: Any, count: Any, arrays: Any) -> Any:
        """Gives its value in a batch of actions. `arrays` is NumPy or torch."""
        if not self.members:
            return part_at(actions, self.route)
        return arrays.concatenate([part_at(actions, one.route).reshape(count, -1) for one in self.members], 1)

    def by_member(self, values: Any) -> list[tuple["Choices", Any]]:
        """Cuts up values whose last axis runs over its components."""
        members = self.members or [self]
        stops = list(accumulate(len(one.widths) for one in members))
        return [
            (one, values[..., stop - len(one.widths) : stop])
            for one, stop in zip(members, stops, strict=True)
        ]

    @cached_property
    def is_uneven(self) -> bool:
        """Tells whether its components' masks lie end to end, since rows would be mostly filler."""
        return not (self.items or self.pointers) and are_uneven(self.widths)

    @property
    def is_end_to_end(self) -> bool:
        """Tells whether its logits do too."""
        return self.is_uneven and not self.is_joint

    @cached_property
    def firsts(self) -> np.ndarray:
        return np.cumsum([0, *self.widths[:-1]])

    @property
    def grid(self) -> Shape:
        """Gives the shape of one observation's logits: the last axis has the alternatives."""
        if self.is_joint:
            return 1, math.prod(self.widths)
        if self.is_end_to_end:
            return 1, sum(self.widths)
        return *([self.items.slots] if self.items else []), len(self.widths), max(self.widths)


def are_uneven(widths: Any) -> bool:
    return len(widths) * max(widths) > 2 * sum(widths) + _FREE_LOGITS


def env_tree(actions: ActionMap) -> Node:
    return actions.decoder.root if actions.decoder else _bound(actions.env_space)


def _bound(space: Space) -> Node:
    (root := compile_space(space)).bind(Bounds(None), "")
    return root


def plain_path(path: object) -> str:
    """Paths of actions may leave out the `*` of a list."""
    return ".".join(step for step in str(path).split(".") if step != "*")


def lies_within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(f"{outer}.")


def items_named(role: Any, observed: Plan, subject: str) -> ItemList:
    if (target := observed.target_of(role.name)) is None:
        lists = (plan.path for plan in observed.descendants() if plan.network is Network.LIST)
        raise SpaceError(
            f"{subject} = {role}: it must name a list, Rows or a Graph outside any list or OneOf. The "
            f"observation has {[name for name in lists if observed.target_of(name)]}. Arrays whose rows are "
            f"items need roles={{{role.name!r}: Rows(...)}}."
        )
    is_list, slots = target.role is None, target.node.max_len
    return ItemList(
        target.path, slots, is_list, target.node.own_bound if is_list else slots, target.node.is_open
    )


def pieces_of(
    actions: ActionMap, observed: Plan, roles: Mapping[str, Role], masked: Collection[str]
) -> list[Piece]:
    """`masked` has the paths of the parts that have a mask."""
    earlier = [path for role in roles.values() for path in _paths_given_to(role)]
    cutter = _Cutter(actions, observed, roles, [*masked, *earlier])
    pieces = list(cutter.cut(env_tree(actions), "", ()))
    if unused := [path for path in roles if path not in cutter.used]:
        raise SpaceError(
            f"action_roles[{unused[0]!r}] names no part that can take {roles[unused[0]]}. The action's parts "
            f"are {[piece.path for piece in pieces]}, and a MultiDiscrete's components have their numbers."
        )
    for piece, number, path, role in cutter.dependent:
        piece.given[number] = [
            one for name in _paths_given_to(role) for one in _named(name, pieces, path, role)
        ]
    return pieces


def _paths_given_to(role: Role) -> tuple[str, ...]:
    return role.paths if isinstance(role, Given) else getattr(role, "given", ())


def _named(name: str, pieces: list[Piece], path: str, role: Role) -> list[Component]:
    components = [
        (join(piece.path, number) if piece.node.shape else piece.path, Component(piece, number))
        for piece in pieces
        if isinstance(piece, Choices) and not piece.items
        for number in range(len(piece.widths))
    ]
    if not (found := [component for own, component in components if name and lies_within(own, name)]):
        raise SpaceError(
            f"{_subject(path)} = {role}: {name!r} names no discrete choice of the action. Only a Discrete, "
            "a MultiDiscrete, a MultiBinary or a Box of integers can be given, outside any list and without "
            "PerItem."
        )
    return found


def pieces_without_rules(actions: ActionMap) -> list[Piece]:
    return list(_Cutter(actions, None, {}, ()).cut(env_tree(actions), "", ()))


class _Cutter:
    def __init__(
        self, actions: ActionMap, observed: Any, roles: Mapping[str, Role], masked: Collection[str]
    ) -> None:
        self._space, self._observed, self._roles, self._masked = (
            actions.slotted.space,
            observed,
            roles,
            masked,
        )
        self.used: set[str] = set()
        self.dependent: list[tuple[Piece, int | None, str, Role]] = []

    def cut(self, node: Node, path: str, route: Keys, role: Role | None = None) -> Iterator[Piece]:
        """A role of a Dict or a Tuple is that of each field."""
        node = innermost(node)
        if path in self._roles:
            self.used.add(path)
            role = self._roles[path]
        has_rule = role or any(lies_within(p, path) or lies_within(path, p) for p in self._masked)
        has_rule = has_rule or any(lies_within(p, path) for p in self._roles)
        if isinstance(node, RecordNode):
            for key, part in node.fields.items():
                yield from self.cut(part, join(path, key), (*route, key), role)
        elif isinstance(role, PerItem):
            yield from self._per_item(node, path, route, role)
        else:
            piece = self._piece(node, path, route, bool(has_rule))
            if isinstance(piece, Choices):
                self._point(piece, role)
            elif isinstance(role, Given):
                self.dependent.append((piece, None, path, role))
            elif role:
                raise _misfit(path, role, node, "it needs a Discrete, a MultiDiscrete or a Box of integers")
            yield piece

    def _piece(self, node: Node, path: str, route: Keys, has_rule: bool = True) -> Piece:
        if not isinstance(node, ArrayNode):
            return Piece(path, route, node, None)
        offered = part_at(self._space, route)
        if not has_rule:
            return Piece(path, route, _bound(offered), offered.shape)
        if not node.size or (counts := choice_counts(node.space)) is None:
            return Piece(path, route, node, offered.shape)
        # Only inside a padded action does the network's value keep the env's start.
        start = np.ravel(getattr(offered, "start", 0))[: counts.size].astype(np.int64)
        dtype = np.int8 if isinstance(offered, spaces.MultiBinary) else np.int64
        return Choices(
            path, route, node, offered.shape, widths=counts.ravel().tolist(), start=start, dtype=dtype
        )

    def _point(self, piece: Choices, role: Role | None) -> None:
        lows = ends(piece.node)[0].ravel().tolist()
        for number, (width, low) in enumerate(zip(piece.widths, lows, strict=True)):
            path, own = piece.path, role
            if piece.node.shape and join(path, number) in self._roles:
                self.used.add(path := join(path, number))
                own = self._roles[path]
            if own and _paths_given_to(own):
                self.dependent.append((piece, number, path, own))
            if own is None or isinstance(own, Given):
                continue
            if not isinstance(own, IndexOf):
                raise _misfit(path, own, piece.node, "a single component can only be an IndexOf or Given")
            items = items_named(own, self._observed, _subject(path))
            pointer = piece.pointers[number] = Pointer(items, int(own.start) - int(low), width)
            if not pointer.choices:
                raise _misfit(
                    path, own, piece.node, f"none of its values names one of the {items.slots} slots"
                )

    def _per_item(self, node: Node, path: str, route: Keys, role: PerItem) -> Iterator[Piece]:
        items = items_named(role, self._observed, _subject(path))
        if isinstance(node, SimplexNode):
            raise _misfit(path, role, node, "act in a Box of weights, and divide by their sum in the env")
        if isinstance(node, ListNode):
            if node.max_len != items.slots or (node.own_bound or items.slots) < items.slots:
                holds = min(node.max_len, node.own_bound or node.max_len)
                raise _misfit(path, role, node, f"it holds {holds} actions, for up to {items.slots} items")
            pieces = list(self._of_an_item(node.item, path, (*route, "values")))
        elif isinstance(node, ArrayNode) and node.shape[:1] == (items.slots,):
            counts = choice_counts(node.space)
            if counts is not None and (counts != counts[0]).any():
                raise _misfit(path, role, node, "each item must have the same choices")
            is_binary = isinstance(node.space, spaces.MultiBinary)
            row = compile_space(spaces.MultiBinary(node.shape[1:] or 1)) if is_binary else row_of(node)
            if counts is not None and not is_binary and not isinstance(node, CategoricalNode):
                row = compile_space(spaces.MultiDiscrete(np.asarray(counts[0])))
            row.bind(Bounds(None), "")
            pieces = [self._piece(row, path, route)]
        else:
            reason = f"it needs a Sequence, or an array with one row for each of the {items.slots} slots"
            raise _misfit(path, role, node, reason)
        for piece in pieces:
            piece.items, piece.list_route = items, route if isinstance(node, ListNode) else None
        yield from pieces

    def _of_an_item(self, node: Node, path: str, route: Keys) -> Iterator[Piece]:
        if isinstance(node := innermost(node), RecordNode):
            for key, part in node.fields.items():
                yield from self._of_an_item(part, join(path, key), (*route, key))
        else:
            yield self._piece(node, path, route)


def _subject(path: str) -> str:
    return f"action_roles[{path!r}]" if path else "action_roles"


def _misfit(path: str, role: Role, node: Node, reason: str) -> SpaceError:
    return SpaceError(f"{_subject(path)} = {role} does not fit {node.summary()}: {reason}.")
