"""Counts the outputs that a network needs for an action, and refuses too many."""

import math
from collections.abc import Sequence

from gymnasium import spaces

from rl_bridges.bridge.acting.action_map import choice_counts
from rl_bridges.bridge.acting.pieces import Choices, Piece
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode

MOST_LOGITS = 2**20
MOST_FILLED_LOGITS = 2**24
"""This is the limit once each component of a pointer or of an item's action is filled up to the widest."""


def logit_count(node: Node) -> int:
    node = innermost(node)
    if isinstance(node, ListNode):
        return node.max_len - node.forced_len + 1 + node.max_len * logit_count(node.item)
    if isinstance(node, OneOfNode):
        return len(node.options) + sum(map(logit_count, node.options))
    if isinstance(node, RecordNode):
        return sum(map(logit_count, node.fields.values()))
    if isinstance(node.space, spaces.MultiBinary):
        return node.size
    counts = choice_counts(node.space)
    return 2 * node.size if counts is None else sum(counts.ravel().tolist())


def outputs_for(piece: Piece) -> int:
    """Tells how many logits it takes, for each item if it has items."""
    return math.prod(piece.grid[-2:]) if isinstance(piece, Choices) else logit_count(piece.node)


def size_of(piece: Piece) -> int:
    """Each slot of a piece with items has one more logit, first: 1 if it is used, and otherwise 0.

    One that is no choice, but depends on some, has its logits for each combination of those.
    """
    if piece.items:
        return piece.items.slots * (1 + outputs_for(piece))
    return outputs_for(piece) * math.prod(one.width for one in piece.given.get(None, ()))


def require_few_logits(pieces: Sequence[Piece]) -> None:
    """Refuses an action whose last layer would take gigabytes, before anything is allocated."""
    for count, limit in ((_own_logits, MOST_LOGITS), (size_of, MOST_FILLED_LOGITS)):
        if (total := sum(map(count, pieces))) > limit:
            largest = max(pieces, key=count)
            advice = (
                "Choices that depend on each other take one for each combination: make them narrower."
                if getattr(largest, "members", None) or None in largest.given
                else "A joint mask takes one for each combination: give each component a mask of its own."
                if isinstance(largest, Choices) and largest.is_joint
                else "Act in a Box of floats and round in the env, or cut a choice into smaller ones."
            )
            most = f", most of them for its part {largest.path!r}" if largest.path else ""
            raise SpaceError(f"The action needs {total:,} logits{most}, and the limit is {limit:,}. {advice}")


def _own_logits(piece: Piece) -> int:
    is_joint = (isinstance(piece, Choices) and piece.is_joint) or None in piece.given
    return size_of(piece) if is_joint else logit_count(piece.node) * (piece.items.slots if piece.items else 1)
