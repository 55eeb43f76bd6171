"""Defines spaces that are encoded as another space: registered ones, and the base for graphs."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space

from rl_bridges.spaces.attributes import left_out_of
from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.errors import Mismatch, SpaceError, brief, shortened
from rl_bridges.spaces.nodes.base import Column, Compile, Node, Shape
from rl_bridges.spaces.registry import Registration


class ConvertedNode(Node):
    """Has the layout of `inner`."""

    inner: Node

    @abstractmethod
    def encode(self, value: Any) -> Any: ...

    @abstractmethod
    def decode(self, encoded: Any) -> Any: ...

    def summary(self) -> str:
        return type(self.space).__name__

    def holds(self, values: Column) -> bool:
        return not any(any(self.faults(value, "", "holds")) for value in values)

    def bind(self, bounds: Bounds, path: str) -> None:
        self.inner.bind(bounds, path)
        self.size = self.inner.size

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> Space:
        return self.inner.padded_space(lead, holds_filler)

    def filler(self, lead: Shape) -> Any:
        return self.inner.filler(lead)

    def pad(self, values: Column) -> Any:
        return self.inner.pad([self.encode(value) for value in values])

    def pack(self, values: Column, most: int) -> Any:
        return self.inner.pack([self.encode(value) for value in values], most)

    def flatten(self, values: Column, out: np.ndarray) -> None:
        self.inner.flatten([self.encode(value) for value in values], out)

    def unpad(self, padded: Any) -> Any:
        return self.decode(self.inner.unpad(padded))

    def unflatten(self, row: np.ndarray) -> Any:
        return self.decode(self.inner.unflatten(row))


class RegisteredNode(ConvertedNode):
    def __init__(self, space: Space, cls: type, registration: Registration, compile_part: Compile) -> None:
        self.space, self.cls, self.registration = space, cls, registration
        self.inner = compile_part(registration.space(space))

    @cached_property
    def _asks_the_space(self) -> bool:
        """The space of an export may lack what its `contains` needs. Then the encoded value is checked."""
        return type(self.space).contains is not Space.contains and not left_out_of(self.space)

    def children(self) -> list[tuple[str, Node]]:
        return [("", self.inner)]

    def offsets(self) -> list[int]:
        return [0]

    def encode(self, value: Any) -> Any:
        return self.registration.encode(self.space, value)

    def decode(self, encoded: Any) -> Any:
        return self.registration.decode(self.space, encoded)

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        try:
            if mode == "holds" and self._asks_the_space:
                if not self.space.contains(value):
                    yield _outside(self.space, value, path)
                return
            encoded = self.encode(value)
        except Exception as error:
            yield _outside(self.space, value, path, f" ({shortened(repr(error))})")
        else:
            yield from self.inner.faults(encoded, path, mode)


class UnknownNode(ConvertedNode):
    """Checks values by asking the space itself, but cannot encode them."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def traits(self) -> dict[str, Any]:
        has_equality = type(self.space).__eq__ is not object.__eq__
        return (
            {"space": self.space} if has_equality else {"shape": self.space.shape, "dtype": self.space.dtype}
        )

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        try:
            if not self.space.contains(value):
                yield _outside(self.space, value, path)
        except Exception as error:
            yield _outside(self.space, value, path, f" ({shortened(repr(error))})")

    def bind(self, bounds: Bounds, path: str) -> None:
        raise self._unknown(f" at {path!r}" if path else "")

    def encode(self, value: Any) -> Any:
        raise self._unknown("")

    def decode(self, encoded: Any) -> Any:
        raise self._unknown("")

    def _unknown(self, place: str) -> SpaceError:
        name = type(self.space).__name__
        return SpaceError(
            f"The space {name}{place} is not known. Say how to encode it as a supported space:\n"
            f"    rl_bridges.register_space({name}, space=lambda s: ..., encode=lambda s, value: ..., "
            "decode=lambda s, encoded: ...)\n"
            "A spawned worker process does not inherit that call, and a remote runner only if its functions "
            "can be pickled: make it in the module that defines the env."
        )


def innermost(node: Node) -> Node:
    """Gives the node whose layout `node` has."""
    return innermost(node.inner) if isinstance(node, ConvertedNode) else node


def _outside(space: Space, value: Any, path: str, reason: str = "") -> Mismatch:
    return Mismatch(path, f"a value of {type(space).__name__}", brief(value) + reason)
