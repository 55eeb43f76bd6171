"""Writes spaces as JSON, and reads them back."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.export.examples import (
    Example,
    examples_from_json,
    examples_of,
    examples_to_json,
    first_difference,
)
from rl_bridges.export.registered import (
    how_to_register,
    instance_from_json,
    instance_to_json,
    registered_class,
)
from rl_bridges.export.value_json import Json, NotPlain, array_from, numbers, value_from_json, value_to_json
from rl_bridges.spaces.attributes import left_out_of
from rl_bridges.spaces.bounded_sequence import BoundedSequence
from rl_bridges.spaces.compare import diff_but_key_order
from rl_bridges.spaces.errors import SpaceError, brief, brief_space, shortened
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.box import BoxNode, SimplexNode
from rl_bridges.spaces.nodes.converted import RegisteredNode
from rl_bridges.spaces.nodes.discrete import DiscreteNode, MultiBinaryNode, MultiDiscreteNode
from rl_bridges.spaces.nodes.graph import GraphNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import DictNode, TupleNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.text import TextNode
from rl_bridges.spaces.nodes.views import ViewNode
from rl_bridges.spaces.registry import Registration
from rl_bridges.spaces.tree import compile_space

Owners = tuple[Space, ...]


class Repeated(Space):
    """Has the layout and the values of RLlib's space of this name, and needs no Ray."""

    def __init__(self, child_space: Space, max_len: int) -> None:
        super().__init__()
        self.child_space, self.max_len = child_space, max_len


def described(node: Node, owners: Owners = ()) -> Json:
    """`owners` are the spaces of the user's own classes in whose attributes this one lies."""
    if isinstance(node, ViewNode):
        return described(node.raw, owners)
    if type(node) not in _DESCRIBERS:
        raise NotPlain
    return _DESCRIBERS[type(node)](node, owners)


def space_from(description: Json) -> Space:
    return _BUILDERS[description["type"]](description)


def _array(kind: str, node: Any, **arrays: Any) -> Json:
    own = {name: numbers(array) for name, array in arrays.items()}
    return {"type": kind, "dtype": node.dtype.name, "shape": [int(size) for size in node.shape], **own}


def _list(node: Any, owners: Owners) -> Json:
    item = described(node.item, owners)
    if node.form == "list":
        return {"type": "Repeated", "max_len": int(node.own_bound), "item": item}
    return {"type": "Sequence", "max_len": node.own_bound, "stack": node.form == "stacked", "item": item}


def _multi_binary(node: Any, owners: Owners) -> Json:
    return _array("MultiBinary", node) | (
        {"n": node.space.n} if owners and isinstance(node.space.n, int) else {}
    )


def _text(node: Any, owners: Owners) -> Json:
    # A codec sorts characters and keys. The user's functions see them in the space's own order.
    characters = node.space.character_list if owners else sorted(node.space.character_set)
    lengths = {"min_length": node.min_len, "max_length": node.own_bound}
    return {"type": "Text", **lengths, "characters": "".join(characters)}


def _dict(node: Any, owners: Owners) -> Json:
    keys = node.space.spaces if owners else node.fields
    fields = [{"key": _key(key), "space": described(node.fields[key], owners)} for key in keys]
    return {"type": "Dict", "fields": fields}


def _key(key: Any) -> Any:
    """The names of the model's inputs are made of the keys, so a key must also print as it did."""
    with suppress(NotPlain):
        plain = key.value if isinstance(key, Enum) else key
        stored = value_to_json(plain)
        again = value_from_json(stored)
        if again == key and str(again) == str(key) and not _holds_a_set(plain):
            return stored
    raise SpaceError(
        f"The Dict key {brief(key)}, of type {type(key).__name__}, cannot be exported. "
        "Use a string, a number, or a tuple of those."
    )


def _holds_a_set(key: Any) -> bool:
    """A set prints in another order in each process."""
    return isinstance(key, frozenset) or (isinstance(key, tuple) and any(map(_holds_a_set, key)))


def _custom(node: RegisteredNode, owners: Owners) -> Json:
    def describe_attribute(space: Space) -> Json:
        if any(space is owner for owner in (*owners, node.space)):
            raise NotPlain
        try:
            return described(compile_space(space), (*owners, node.space))
        except SpaceError:
            raise NotPlain from None

    one = {"type": "Custom", **instance_to_json(node.space, describe_attribute)}
    examples = examples_of(node)
    one |= {"encoded_as": described(node.inner, owners), "examples": examples_to_json(examples)}
    again = instance_from_json(type(node.space), one, space_from)
    difference = _difference(one, again, node.registration, examples)
    # The user's code may catch the error that a use raises.
    used = [name for name, attribute in left_out_of(again).items() if attribute.was_used]
    if used or difference:
        suspects = used or one["left_out"]
        needs = f"it needs the attribute {' or '.join(map(repr, suspects))}" if suspects else ""
        reason = needs if used else "; ".join(filter(None, (difference, needs and f"probably {needs}")))
        raise SpaceError(
            f"The space {one['class']} cannot be exported, since its registration fails on a stored copy: "
            f"{reason}. An export holds only attributes that are plain data, arrays or spaces. "
            "Register functions that need no others."
        )
    return one


def _custom_from(one: Json) -> Space:
    cls, registration = registered_class(one)
    trial, examples = instance_from_json(cls, one, space_from), examples_from_json(one["examples"])
    if difference := _difference(one, trial, registration, examples):
        raise SpaceError(
            f"The registration of {cls.__name__} is not the one that the policy was trained with: "
            f"{difference}. {how_to_register(cls.__name__)}"
        )
    return instance_from_json(cls, one, space_from)


def _difference(one: Json, space: Space, registration: Registration, examples: list[Example]) -> str | None:
    """Tells how the registration, on this instance, departs from what `one` says."""
    expected = space_from(one["encoded_as"])
    try:
        # Through JSON like the other, which leaves a subclass of Box a Box.
        found = space_from(described(compile_space(registration.space(space))))
    except Exception as error:
        return f"space raised {shortened(repr(error), 300)}"
    if mismatches := diff_but_key_order(expected, found):
        return f"space gives {brief_space(found)} for {brief_space(expected)} ({mismatches[0]})"
    return first_difference(registration, space, examples)


def _each(nodes: Iterable[Node], owners: Owners) -> list[Json]:
    return [described(node, owners) for node in nodes]


_DESCRIBERS: dict[type, Callable[[Any, Owners], Json]] = {
    BoxNode: lambda node, _: _array("Box", node, low=node.space.low, high=node.space.high),
    SimplexNode: lambda node, _: _array("Box", node, low=0, high=1),
    DiscreteNode: lambda node, _: _array("Discrete", node, n=node.counts, start=node.start),
    MultiDiscreteNode: lambda node, _: _array("MultiDiscrete", node, n=node.counts, start=node.start),
    MultiBinaryNode: _multi_binary,
    TextNode: _text,
    DictNode: _dict,
    TupleNode: lambda node, owners: {"type": "Tuple", "spaces": _each(node.fields.values(), owners)},
    OneOfNode: lambda node, owners: {"type": "OneOf", "spaces": _each(node.options, owners)},
    ListNode: _list,
    GraphNode: lambda node, owners: {
        "type": "Graph",
        "node": described(node.nodes.item, owners),
        "edge": node.features and described(node.features.item, owners),
    },
    RegisteredNode: _custom,
}


def _sequence(one: Json) -> Space:
    item = space_from(one["item"])
    if one["max_len"] is None:
        return spaces.Sequence(item, stack=one["stack"])
    return BoundedSequence(item, one["max_len"], one["stack"])


def _discrete(one: Json) -> Space:
    # Only recent Gymnasium releases take a dtype.
    options: Json = {} if one["dtype"] == "int64" else {"dtype": one["dtype"]}
    return spaces.Discrete(int(one["n"]), start=int(one["start"]), **options)


_BUILDERS: dict[str, Callable[[Json], Space]] = {
    "Box": lambda one: spaces.Box(
        array_from(one["low"], one), array_from(one["high"], one), dtype=np.dtype(one["dtype"]).type
    ),
    "Discrete": _discrete,
    "MultiDiscrete": lambda one: spaces.MultiDiscrete(
        array_from(one["n"], one), one["dtype"], start=array_from(one["start"], one)
    ),
    "MultiBinary": lambda one: spaces.MultiBinary(one.get("n") or one["shape"]),
    "Text": lambda one: spaces.Text(
        one["max_length"], min_length=one["min_length"], charset=one["characters"]
    ),
    "Dict": lambda one: spaces.Dict(
        [(value_from_json(field["key"]), space_from(field["space"])) for field in one["fields"]]
    ),
    "Custom": _custom_from,
    "Tuple": lambda one: spaces.Tuple(map(space_from, one["spaces"])),
    "OneOf": lambda one: spaces.OneOf(map(space_from, one["spaces"])),
    "Sequence": _sequence,
    "Repeated": lambda one: Repeated(space_from(one["item"]), one["max_len"]),
    "Graph": lambda one: spaces.Graph(space_from(one["node"]), one["edge"] and space_from(one["edge"])),  # type: ignore[arg-type]
}
