"""Decodes variable-length actions: the policy acts in a padded space, and the env gets real lists."""

import copy
from collections.abc import Mapping
from typing import Any

from gymnasium import Space

from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.codec import Codec, codecs_for, root_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.box import SimplexNode
from rl_bridges.spaces.nodes.graph import GraphNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.tree import is_ragged


class ActionDecoder:
    """Turns every member of `space` into a valid action of `codec.space`."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        # A copy, since the minimum lengths below would make the user's codec inexact.
        self._lengthening = copy.copy(codec)
        self.root = root_of(self._lengthening)
        for node in self.root.descendants():
            if isinstance(node, GraphNode | SimplexNode):
                raise SpaceError(
                    f"A {type(node.space).__name__} cannot be part of a padded action, because its numbers "
                    "constrain each other. Act in a Box or a MultiDiscrete and convert it in the env."
                )
            if isinstance(node, ListNode):
                node.forced_len = min(node.min_len, node.max_len)
        # Bounds are not widened for the filler, or a policy could choose values that the env does not allow.
        self.space: Space = self.root.padded_space((), None)

    def __call__(self, padded: Any) -> Any:
        return self._lengthening.unpad(padded)

    def __reduce__(self) -> tuple[type, tuple[Codec]]:
        return ActionDecoder, (self.codec,)


def decoders_for(
    spaces_by_key: Mapping[Any, Space], action_max_len: MaxLen, complete: bool = True
) -> dict[Any, ActionDecoder]:
    """Makes one for each of the spaces that has variable-length parts."""
    ragged = {key: space for key, space in spaces_by_key.items() if is_ragged(space)}
    codecs = codecs_for(ragged, action_max_len, keyword="action_max_len", complete=complete)
    return {key: ActionDecoder(codec) for key, codec in codecs.items()}
