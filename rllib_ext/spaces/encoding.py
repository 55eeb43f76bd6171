"""How an env's observations are encoded, carried on the encoded space.

Spaces are what RLlib hands from env to connectors, modules, learners and checkpoints, so a note on the
space reaches all of them. A connector that changes the layout makes a new space, and so drops the note.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium import Space, spaces

from rl_bridges import Codec, diff
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.check import validate_column
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.nodes.base import Column

_NOTE = "rl_bridges_note"


@dataclass(frozen=True)
class Encoding:
    codec: Codec
    flat: bool
    validate: bool = False
    encoder: str | None = None
    encoder_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def space(self) -> Space:
        if self.flat:
            flat = self.codec.flat_space
            return noted(FlatBox(flat.low, flat.high, dtype=flat.dtype), self)  # type: ignore[arg-type]
        return noted(self.codec.padded_space, self)

    def __call__(self, value: Any) -> Any:
        if self.validate:
            validate_column(root_of(self.codec), [value])
        return self.codec.flatten(value) if self.flat else self.codec.pad(value)

    def batch(self, values: Column) -> Any:
        if self.validate:
            validate_column(root_of(self.codec), values)
        return self.codec.flatten_batch(values) if self.flat else self.codec.pad_batch(values)

    def decode(self, encoded: Any) -> Any:
        return self.codec.unflatten(encoded) if self.flat else self.codec.unpad(encoded)


class FlatBox(spaces.Box):
    """RLlib gives agents with equal spaces the same module space, so equal size must not be enough."""

    def __eq__(self, other: object) -> bool:
        own, others = encoding_of(self), encoding_of(other)
        if not super().__eq__(other):
            return False
        if own is None or others is None or own.codec is others.codec:
            return True
        return all(m.what == "key order" for m in diff(own.codec.padded_space, others.codec.padded_space))


def noted(space: Space, note: Encoding | ActionDecoder) -> Space:
    space = copy.copy(space)
    setattr(space, _NOTE, note)
    return space


def encoding_of(observation_space: object) -> Encoding | None:
    return getattr(observation_space, _NOTE, None)


def decoder_of(action_space: object) -> ActionDecoder | None:
    return getattr(action_space, _NOTE, None)
