"""Spaces as JSON, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.spaces.bounded_sequence import BoundedSequence
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.box import BoxNode, SimplexNode
from rl_bridges.spaces.nodes.converted import RegisteredNode
from rl_bridges.spaces.nodes.discrete import DiscreteNode, MultiBinaryNode, MultiDiscreteNode
from rl_bridges.spaces.nodes.graph import GraphNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import DictNode, TupleNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.text import TextNode

Json = dict[str, Any]


class Repeated(Space):
    """Has the layout and the values of RLlib's space of this name, and needs no Ray."""

    def __init__(self, child_space: Space, max_len: int) -> None:
        super().__init__()
        self.child_space, self.max_len = child_space, max_len


def described(node: Node) -> Json:
    return _DESCRIBERS[type(node)](node)


def space_from(description: Json) -> Space:
    return _BUILDERS[description["type"]](description)


def needs_a_pickle(root: Node) -> bool:
    """For a space of the user's own class, or a key that JSON would change."""
    return any(
        isinstance(node, RegisteredNode)
        or (isinstance(node, DictNode) and not all(isinstance(key, str | int) for key in node.fields))
        for node in root.descendants()
    )


def numbers(array: Any) -> Any:
    """One number if all are equal, and otherwise nested lists. JSON has no infinity, so that is a string."""
    array = np.asarray(array)
    if array.size and (array == array.flat[0]).all():
        array = np.asarray(array.flat[0])
    values = array.astype(object)
    values[array == np.inf], values[array == -np.inf] = "inf", "-inf"
    return values.tolist()


def array_from(values: Any, description: Json) -> np.ndarray:
    array = np.array(values, object).astype(description["dtype"])
    return np.array(
        np.broadcast_to(array, description["shape"]) if array.size else array.reshape(description["shape"])
    )


def _array(kind: str, node: Any, **arrays: Any) -> Json:
    own = {name: numbers(array) for name, array in arrays.items()}
    return {"type": kind, "dtype": node.dtype.name, "shape": [int(size) for size in node.shape], **own}


def _list(node: Any) -> Json:
    if node.form == "list":
        return {"type": "Repeated", "max_len": node.own_bound, "item": described(node.item)}
    own = {"max_len": node.own_bound, "stack": node.form == "stacked", "item": described(node.item)}
    return {"type": "Sequence", **own}


def _field(key: Any, node: Node) -> Json:
    return {"key": key if isinstance(key, str | int) else repr(key), "space": described(node)}


_DESCRIBERS: dict[type, Callable[[Any], Json]] = {
    BoxNode: lambda node: _array("Box", node, low=node.space.low, high=node.space.high),
    SimplexNode: lambda node: _array("Box", node, low=0, high=1),
    DiscreteNode: lambda node: _array("Discrete", node, n=node.counts, start=node.start),
    MultiDiscreteNode: lambda node: _array("MultiDiscrete", node, n=node.counts, start=node.start),
    MultiBinaryNode: lambda node: _array("MultiBinary", node),
    TextNode: lambda node: {
        "type": "Text",
        "min_length": node.min_len,
        "max_length": node.own_bound,
        "characters": "".join(sorted(node.space.character_set)),
    },
    DictNode: lambda node: {"type": "Dict", "fields": [_field(*field) for field in node.fields.items()]},
    TupleNode: lambda node: {"type": "Tuple", "spaces": list(map(described, node.fields.values()))},
    OneOfNode: lambda node: {"type": "OneOf", "spaces": list(map(described, node.options))},
    ListNode: _list,
    GraphNode: lambda node: {
        "type": "Graph",
        "node": described(node.nodes.item),
        "edge": node.features and described(node.features.item),
    },
    RegisteredNode: lambda node: {
        "type": "Custom",
        "class": type(node.space).__name__,
        "encoded_as": described(node.inner),
    },
}


def _sequence(one: Json) -> Space:
    item = space_from(one["item"])
    if one["max_len"] is None:
        return spaces.Sequence(item, stack=one["stack"])
    return BoundedSequence(item, one["max_len"], one["stack"])


def _discrete(one: Json) -> Space:
    # Only recent Gymnasium releases take a dtype.
    options: Json = {} if one["dtype"] == "int64" else {"dtype": one["dtype"]}
    return spaces.Discrete(one["n"], start=one["start"], **options)


_BUILDERS: dict[str, Callable[[Json], Space]] = {
    "Box": lambda one: spaces.Box(
        array_from(one["low"], one), array_from(one["high"], one), dtype=np.dtype(one["dtype"]).type
    ),
    "Discrete": _discrete,
    "MultiDiscrete": lambda one: spaces.MultiDiscrete(
        array_from(one["n"], one), one["dtype"], start=array_from(one["start"], one)
    ),
    "MultiBinary": lambda one: spaces.MultiBinary(one["shape"]),
    "Text": lambda one: spaces.Text(
        one["max_length"], min_length=one["min_length"], charset=one["characters"]
    ),
    "Dict": lambda one: spaces.Dict([(field["key"], space_from(field["space"])) for field in one["fields"]]),
    "Tuple": lambda one: spaces.Tuple(map(space_from, one["spaces"])),
    "OneOf": lambda one: spaces.OneOf(map(space_from, one["spaces"])),
    "Sequence": _sequence,
    "Repeated": lambda one: Repeated(space_from(one["item"]), one["max_len"]),
    "Graph": lambda one: spaces.Graph(space_from(one["node"]), one["edge"] and space_from(one["edge"])),  # type: ignore[arg-type]
}
