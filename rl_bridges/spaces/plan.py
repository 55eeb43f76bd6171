"""Decides which network reads each part of a space. It needs no torch, so `show` can follow it too."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from rl_bridges.nests import Keys
from rl_bridges.roles import Adjacency, Edges, Ignore, Image, IndexOf, Mask, Role, Rows, Tokens, ends_of
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.errors import SpaceError, brief_list, shortened
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import RegisteredNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode, DiscreteNode
from rl_bridges.spaces.nodes.graph import GraphNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.ranges import is_grid, is_open, is_wide, may_be_flags, value_range
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.text import TextNode
from rl_bridges.spaces.nodes.views import COLUMNS, ENTRIES, ViewNode
from rl_bridges.spaces.viewing import split_index

_FEW_VALUES = 256
_MOST_ONE_HOT_COLUMNS = 4096
_MOST_TOKENS = 2**20


class Network(Enum):
    NUMBERS = "as it is"
    MASK = "as it is, never normalised"
    OPEN = "as it is, with large values compressed"
    SCALED = "scaled"
    ONE_HOT = "one-hot"
    EMBEDDING = "embedding"
    TOKENS = "token embeddings"
    TEXT = "token embeddings, convolution"
    IMAGE = "CNN"
    GRID = "CNN, beside its numbers"
    FIELDS = "fields"
    CHOICE = "the chosen option"
    LIST = "a network on each item, then pooling"
    GRAPH = "message passing"
    INDEX = "the item that it names"
    EDGES = "edges"
    MATRIX = "edges to other items"
    LINKS = "a list of edges"
    LINK = "the ends of an edge"
    IN_ROWS = "in Rows"
    IGNORED = "ignored"


PLAIN_NUMBERS = Network.NUMBERS, Network.OPEN, Network.SCALED


@dataclass
class Plan:
    network: Network
    node: Any
    path: str
    parts: dict[Any, "Plan"] = field(default_factory=dict)
    """Its keys are a record's, or an option's index. A list has "item", and a graph "nodes" and "edge"."""
    role: Any = None
    rows: list["Plan"] = field(default_factory=list)
    """These are the Rows that are made of arrays in this part. Their `path` is their name."""

    def descendants(self) -> Iterator["Plan"]:
        yield self
        for part in (*self.parts.values(), *self.rows):
            yield from part.descendants()

    def fields(self, route: Keys = ()) -> Iterator[tuple[Keys, "Plan"]]:
        """Gives this part and those that records alone lead to, each with the keys that lead there."""
        yield route, self
        for key, part in self.parts.items() if self.network is Network.FIELDS else ():
            yield from part.fields((*route, key))

    def networks(self) -> set[Network]:
        return {plan.network for plan in self.descendants()}

    def has_structure(self) -> bool:
        """Tells whether there is more to read than a vector of numbers."""
        return not self.networks() <= {*PLAIN_NUMBERS, Network.ONE_HOT, Network.FIELDS}

    def target_of(self, name: str) -> "Plan | None":
        """Gives the items of that name, if each observation has one set of them."""
        for plan in (*self.rows, *(plan for _, plan in self.fields())):
            if plan.network is Network.GRAPH and name in (plan.path, plan.parts["nodes"].path):
                return plan.parts["nodes"]
            if plan.network is Network.LIST and plan.path == name:
                return plan
        return None


def plan_for(root: Node, roles: Mapping[str, Role]) -> Plan:
    """`root` must be bound. A role that does not fit its part is a SpaceError."""
    planner = _Planner(roles)
    plan = planner.scope(root, "")
    if unused := [key for key in roles if key not in planner.used]:
        raise planner.unused(unused[0], plan)
    names = [part.path for part in plan.descendants() if part.network in (Network.LIST, Network.GRAPH)]
    if taken := [name for name in planner.rows if names.count(name) > 1]:
        raise SpaceError(f"roles[{taken[0]!r}]: a list or a Graph has this name. Give the Rows another.")
    for part in (*plan.rows, *(part for _, part in plan.fields())):
        if part.network is Network.LIST and link_of(part):
            part.network = Network.LINKS
    _check_links(plan)
    joined_by_edges = {id(p.parts["nodes"]) for p in plan.descendants() if p.network is Network.GRAPH}
    for part in plan.descendants():
        if part.network in (Network.INDEX, Network.EDGES):
            _check_target(part, plan, joined_by_edges)
    return plan


def link_of(items: Plan) -> tuple[Keys, Plan] | None:
    """Gives the field of a list's items that makes them edges."""
    return next((found for found in items.parts["item"].fields() if found[1].network is Network.LINK), None)


def relations_in(root: Plan) -> list[tuple[Keys, Plan, Plan]]:
    """Gives each part whose edges may join several lists: its keys, itself, and the part with the role."""
    found = [(route, part, part) for route, part in root.fields() if part.network is Network.MATRIX]
    for route, part in (*(((), rows) for rows in root.rows), *root.fields()):
        if part.network is Network.LINKS and (link := link_of(part)):
            found.append((route, part, link[1]))
    return found


def roles_that_apply(root: Node, roles: Mapping[str, Role]) -> dict[str, Role]:
    """Gives the roles that name a part of this space."""
    paths = {plan.path for plan in plan_for(root, {}).descendants()}
    return {
        key: role
        for key, role in roles.items()
        if paths.intersection(
            [*role.paths, split_index(role.paths[0])[0]] if isinstance(role, Rows) else [key]
        )
    }


class _Planner:
    def __init__(self, roles: Mapping[str, Role]) -> None:
        self.rows = {name: role for name, role in roles.items() if isinstance(role, Rows)}
        self.roles = {path: role for path, role in roles.items() if path not in self.rows}
        self.used: set[str] = set()
        self._in_rows: dict[str, str] = {}

    def scope(self, node: Node, path: str) -> Plan:
        """Plans a whole observation, an item or an option: what Rows can draw their arrays from."""
        arrays = dict(_routes(node, path, ()))
        rows = [self._rows(name, arrays) for name, role in self.rows.items() if role.paths[0] in arrays]
        return replace(self._part(node, path), rows=rows)

    def _part(self, node: Node, path: str) -> Plan:
        node = _unregistered(node)
        if path in self._in_rows:
            return Plan(Network.IN_ROWS, node, path, role=self._in_rows[path])
        return self._by_role(node, path) if path in self.roles else self._by_kind(node, path)

    def _by_kind(self, node: Node, path: str) -> Plan:
        if isinstance(node, GraphNode):
            parts = {"nodes": self._part(node.nodes, join(path, "nodes"))}
            if parts["nodes"].network is not Network.LIST:
                raise _misfit(parts["nodes"], "a Graph's nodes take no role; give one to the Graph or a node")
            if node.features is not None:
                parts["edge"] = self.scope(node.features.item, join(path, "edges.*"))
            return Plan(Network.GRAPH, node, path, parts)
        if isinstance(node, TextNode):
            return Plan(Network.TEXT, node, path)
        if isinstance(node, ListNode):
            return Plan(Network.LIST, node, path, {"item": self.scope(node.item, join(path, "*"))})
        if isinstance(node, OneOfNode):
            options = {i: self.scope(option, join(path, i)) for i, option in enumerate(node.options)}
            return Plan(Network.CHOICE, node, path, options)
        if isinstance(node, RecordNode):
            fields = {key: self._part(part, node.field_path(path, key)) for key, part in node.fields.items()}
            return Plan(Network.FIELDS, node, path, fields)
        if isinstance(node, CategoricalNode):
            is_large = node.size > _MOST_ONE_HOT_COLUMNS and max(node.widths) > _FEW_VALUES
            return Plan(Network.EMBEDDING if is_large else Network.ONE_HOT, node, path)
        if isinstance(node, BoxNode) and node.is_image:
            return Plan(Network.IMAGE, node, path)
        if isinstance(node, ArrayNode):
            plain = Network.OPEN if is_open(node).any() else Network.NUMBERS
            plain = Network.SCALED if is_wide(node).any() else plain
            return Plan(Network.GRID if is_grid(node.shape) else plain, node, path)
        raise SpaceError(f"No network is known for {type(node).__name__}, the kind of the part at {path!r}.")

    def _by_role(self, node: Any, path: str) -> Plan:
        self.used.add(path)
        role = self.roles[path]
        plan = Plan(Network.IGNORED, node, path, role=role)
        is_array = isinstance(node, ArrayNode) and node.size > 0
        is_numbers = is_array and not isinstance(node, CategoricalNode)
        is_integers = is_array and node.dtype.kind in "iu"
        if isinstance(role, Ignore):
            return plan
        if isinstance(role, Mask):
            return replace(plan, network=Network.MASK)
        if isinstance(role, IndexOf) and not role.given:
            return _fitting(plan, Network.INDEX, is_integers, "it needs a Discrete or an array of integers")
        if isinstance(role, Edges):
            reason = "it needs integers of shape (2, E) or (E, 2), or a list of pairs of integers"
            return _fitting(plan, Network.LINK, is_integers and node.shape == (2,), reason)
        if isinstance(role, Adjacency) and role.to is not None:
            is_matrix = isinstance(node, RecordNode) and list(node.fields) == [COLUMNS, ENTRIES]
            return _fitting(plan, Network.MATRIX, is_matrix, "it needs a Box or MultiBinary of rank 2")
        if isinstance(role, Adjacency):
            is_square = is_numbers and len(node.shape) == 2 and node.shape[0] == node.shape[1]
            return _fitting(
                plan, Network.EDGES, is_square, "it needs a Box or MultiBinary of shape (n, n), or `to`"
            )
        if isinstance(role, Image):
            is_image = is_numbers and len(node.shape) in (2, 3)
            return _fitting(plan, Network.IMAGE, is_image, "it needs a Box or MultiBinary of rank 2 or 3")
        if not isinstance(role, Tokens):
            raise _misfit(plan, "it is no role for observations")
        if isinstance(node, ListNode) and isinstance(_unregistered(node.item), DiscreteNode):
            return replace(plan, network=Network.TEXT)
        _fitting(plan, Network.TOKENS, is_integers, "it needs integers, Text or a list of Discrete")
        low, high = value_range(node)
        network = Network.TEXT if len(node.shape) == 1 else Network.TOKENS
        return _fitting(plan, network, high - low < _MOST_TOKENS, f"it takes up to {_MOST_TOKENS:,} values")

    def _rows(self, name: str, parts: dict[str, tuple[Keys, Node]]) -> Plan:
        self.used.add(name)
        role = self.rows[name]

        def refused(reason: str) -> SpaceError:
            return SpaceError(f"roles[{name!r}] = {role}: {reason}.")

        def arrays_at(path: str) -> dict[str, tuple[Keys, Any]]:
            if path not in parts:
                raise refused(
                    f"{path!r} names none of the parts beside {role.paths[0]!r}: {brief_list(parts)}"
                )
            route, node = parts[path]
            found = {p: at for p, at in _routes(node, path, route) if not isinstance(at[1], RecordNode)}
            for own, (_, array) in found.items():
                if not (isinstance(array, ArrayNode) and array.shape and array.size):
                    raise refused(f"{own!r} is {array.summary()}, which is no array with rows")
            return found

        arrays = {own: at for path in role.paths for own, at in arrays_at(path).items()}
        used = {} if role.used is None else arrays_at(role.used)
        counts = {path: array.shape[0] for path, (_, array) in (arrays | used).items()}
        if len(set(counts.values())) != 1:
            raise refused(f"the arrays must have one length, found {shortened(str(counts))}")
        if role.used is not None and (role.used not in used or not may_be_flags(used[role.used][1])):
            raise refused(
                f"{role.used!r} is {parts[role.used][1].summary()}, and no vector of zeros and ones"
            )
        arrays = {path: at for path, at in arrays.items() if path != role.used}
        if not arrays:
            raise refused("it needs an array beside `used`")
        for path in arrays:
            if (other := self._in_rows.setdefault(path, name)) != name:
                raise refused(f"{path!r} is in {other!r} already")
        if role.used is not None and role.used not in self.roles:
            self._in_rows.setdefault(role.used, name)
        node = RowsNode(list(arrays.values()), next(iter(used.values()), None))
        fields = {
            key: self._by_role(row, path) if path in self.roles else self._by_kind(row, path)
            for (key, row), path in zip(node.item.fields.items(), arrays, strict=True)
        }
        item = Plan(Network.FIELDS, node.item, join(name, "*"), fields)
        return Plan(Network.LIST, node, name, {"item": item}, role)

    def unused(self, key: str, plan: Plan) -> SpaceError:
        subject = f"{self.rows[key].paths[0]!r} in roles[{key!r}]" if key in self.rows else f"roles[{key!r}]"
        paths = list(dict.fromkeys(part.path for part in plan.descendants()))
        return SpaceError(
            f"{subject} names no part that can take a role. The parts are: {brief_list(paths)}."
        )


def _routes(node: Node, path: str, route: Keys) -> Iterator[tuple[str, tuple[Keys, Node]]]:
    node = _unregistered(node)
    yield path, (route, node)
    if isinstance(node, RecordNode):
        for key, part in node.fields.items():
            yield from _routes(part, node.field_path(path, key), (*route, key))


def _unregistered(node: Node) -> Node:
    return _unregistered(node.inner) if isinstance(node, RegisteredNode | ViewNode) else node


def _fitting(plan: Plan, network: Network, fits: bool, reason: str) -> Plan:
    if not fits:
        raise _misfit(plan, reason)
    return replace(plan, network=network)


def _misfit(plan: Plan, reason: str) -> SpaceError:
    return SpaceError(f"roles[{plan.path!r}] = {plan.role} does not fit {plan.node.summary()}: {reason}.")


def _target(part: Plan, name: str, root: Plan) -> Plan:
    if (target := root.target_of(name)) is None:
        names = [p.path for p in root.descendants() if p.network is Network.LIST and root.target_of(p.path)]
        raise _misfit(
            part,
            f"it must name a list, Rows or a Graph outside any list or OneOf, one of {brief_list(names)}",
        )
    return target


def _check_links(root: Plan) -> None:
    placed = [marked for *_, marked in relations_in(root)]
    for part in (one for one in root.descendants() if one.network in (Network.LINK, Network.MATRIX)):
        if not any(part is one for one in placed):
            raise _misfit(
                part, "its edges must lie outside any other list or OneOf, and have one pair of ends"
            )
        targets = [_target(part, name, root) for names in ends_of(part.role) for name in names]
        if part.network is Network.MATRIX:
            columns = value_range(part.node.fields[COLUMNS])[0]
            for target, side in zip(
                targets, (part.node.fields[ENTRIES].size // columns, columns), strict=True
            ):
                if side != target.node.max_len and not target.node.is_open:
                    raise _misfit(
                        part, f"{target.path!r} has {target.node.max_len} slots, and its side {side}"
                    )


def _check_target(part: Plan, root: Plan, joined_by_edges: set[int]) -> None:
    target = _target(part, part.role.name, root)
    if part.network is not Network.EDGES:
        return
    if id(target) in joined_by_edges:
        raise _misfit(part, "a Graph has edges of its own")
    if not any(plan is part for _, plan in root.fields()):
        raise _misfit(part, "it must lie outside any list, Rows or OneOf")
    if part.node.shape[0] != target.node.max_len and not target.node.is_open:
        raise _misfit(part, f"{target.path!r} has {target.node.max_len} slots")
