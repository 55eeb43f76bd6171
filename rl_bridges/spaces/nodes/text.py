"""Defines Text: a list of characters, each numbered by its place in the sorted charset."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.errors import Mismatch, brief, brief_list, wrong_type
from rl_bridges.spaces.nodes.base import Column, Refused
from rl_bridges.spaces.nodes.discrete import DiscreteNode
from rl_bridges.spaces.nodes.sequence import ListNode


class TextNode(ListNode):
    def __init__(self, space: spaces.Text) -> None:
        self.space, self.form = space, "text"
        self.min_len, self.own_bound = space.min_length, space.max_length

    def children(self) -> list[Any]:
        return []

    def offsets(self) -> list[int]:
        return []

    def traits(self) -> dict[str, Any]:
        return super().traits() | {"charset": "".join(sorted(self.space.character_set))}

    def summary(self) -> str:
        return f"Text, up to {self.max_len} of {len(self._characters)} characters"

    def bind(self, bounds: Bounds, path: str) -> None:
        # Gymnasium's own numbering follows the hash seed, and so differs between processes.
        self._characters = sorted(self.space.character_set)
        self._codes = {character: code for code, character in enumerate(self._characters)}
        self.item = DiscreteNode(spaces.Discrete(max(len(self._characters), 1)))
        super().bind(bounds, path)

    def items_of(self, value: Any) -> Column:
        if not isinstance(value, str):
            raise Refused
        return [self._codes[character] for character in self.kept(value, "pad")]

    def _as_lists(self, values: Column) -> Column:
        return [self.items_of(value) for value in values]

    def holds(self, values: Column) -> bool:
        return not any(any(self.faults(value, "", "holds")) for value in values)

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        if not isinstance(value, str):
            yield wrong_type(path, "str", value)
            return
        yield from self.length_faults(len(value), path, mode)
        if strangers := set(self.kept(value, mode)) - self.space.character_set:
            yield Mismatch(
                path,
                "characters of the space's charset",
                f"{brief_list(sorted(strangers))} in {brief(value)}",
            )

    def build(self, items: list[Any]) -> str:
        return "".join(self._characters[code] for code in items)
