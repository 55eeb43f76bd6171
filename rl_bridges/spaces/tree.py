"""Compiles a space into a tree of nodes."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gymnasium import Space, spaces

from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.base import Compile, Node
from rl_bridges.spaces.nodes.box import BoxNode, SimplexNode
from rl_bridges.spaces.nodes.converted import ConvertedNode, RegisteredNode, UnknownNode
from rl_bridges.spaces.nodes.discrete import DiscreteNode, MultiBinaryNode, MultiDiscreteNode
from rl_bridges.spaces.nodes.graph import GraphNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import DictNode, TupleNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.text import TextNode
from rl_bridges.spaces.registry import Registration, registrations_in_force

MAX_DEPTH = 24  # each list adds an axis, and NumPy 1 allows 32

_Maker = Callable[[Any, Compile], Node]


def _sequence(space: spaces.Sequence, compile_part: Compile, bound: int | None = None) -> Node:
    return ListNode(space, compile_part(space.feature_space), bound, "stacked" if space.stack else "tuple")


def _repeated(space: Any, compile_part: Compile) -> Node:
    return ListNode(space, compile_part(space.child_space), space.max_len, "list")


# Keyed by package and class name, so that Ray is never imported and old Gymnasium may lack OneOf.
_MAKERS: dict[tuple[str, str], _Maker] = {
    ("gymnasium", "Box"): lambda space, _: BoxNode(space),
    ("gymnasium", "Discrete"): lambda space, _: DiscreteNode(space),
    ("gymnasium", "MultiDiscrete"): lambda space, _: MultiDiscreteNode(space),
    ("gymnasium", "MultiBinary"): lambda space, _: MultiBinaryNode(space),
    ("gymnasium", "Text"): lambda space, _: TextNode(space),
    ("gymnasium", "Dict"): DictNode,
    ("gymnasium", "Tuple"): TupleNode,
    ("gymnasium", "Sequence"): _sequence,
    ("gymnasium", "OneOf"): OneOfNode,
    ("gymnasium", "Graph"): GraphNode,
    ("rl_bridges", "BoundedSequence"): lambda space, part: _sequence(space, part, space.max_len),
    ("ray", "Repeated"): _repeated,
    ("rl_bridges", "Repeated"): _repeated,
    ("ray", "Simplex"): lambda space, _: SimplexNode(space),
}


@lru_cache(maxsize=256)
def _maker_for(cls: type) -> _Maker:
    for base in cls.__mro__:
        if maker := _MAKERS.get((base.__module__.partition(".")[0], base.__name__)):
            return maker
    if not issubclass(cls, Space):
        raise SpaceError(f"expected a gymnasium.Space, found {cls.__name__}")
    return lambda space, _: UnknownNode(space)


def _registration_for(cls: type, registrations: tuple[Any, ...]) -> tuple[type, Registration] | None:
    for base in cls.__mro__:
        for known in registrations:
            if registration := known.get(base):
                return base, registration
    return None


def compile_space(space: Space, max_depth: int = MAX_DEPTH) -> Node:
    registrations = registrations_in_force()
    depth = 0

    def compile_part(part: Space) -> Node:
        nonlocal depth
        if depth > max_depth:
            raise SpaceError(f"The space is nested more than {max_depth} levels deep, which is the limit.")
        depth += 1
        if registrations and (found := _registration_for(type(part), registrations)):
            node: Node = RegisteredNode(part, *found, compile_part)
        else:
            node = _maker_for(type(part))(part, compile_part)  # type: ignore[arg-type]
        depth -= 1
        return node

    return compile_part(space)


def is_ragged(space: Space) -> bool:
    """Tells whether any part is more than a fixed-shape array, so that frameworks cannot batch its values."""
    nodes = compile_space(space).descendants()
    return any(isinstance(node, ListNode | OneOfNode | ConvertedNode) for node in nodes)
