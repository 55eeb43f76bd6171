"""Arranges a network's probabilities like the env's action."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.bridge.acting.action_map import choice_counts
from rl_bridges.bridge.masking.ragged_rules import Pick
from rl_bridges.bridge.spec import Spec
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode

NO_ITEM = -1.0
"""It stands in place of the probabilities of a list's unused slot."""


class Scores(NamedTuple):
    probabilities: Any
    """These are the chances with which the policy explores, nested as its action is."""
    value: Any
    """It is the critic's estimate, or an array with the Q-value of each choice, or None without a critic."""


def path_of(pick: Pick) -> str:
    return join(pick.piece.path, pick.number) if pick.piece.node.shape else pick.piece.path


def scores_from(
    actions: Node, spec: Spec | None, by_path: Mapping[str, np.ndarray], value: np.ndarray | None
) -> Scores:
    """Takes one observation's arrays. Each part's choices lie end to end, with a row for each item."""
    by_path = dict(by_path)
    # A ragged pointer's array may end with the last item, but every action of the space has an entry.
    for pick in spec.packed_plan.picks if spec and spec.plan else ():
        if pick.pointer and pick.pointer.items.is_list and (path := path_of(pick)) in by_path:
            missing = 0, max(pick.pointer.width - len(by_path[path]), 0)
            by_path[path] = np.pad(by_path[path], missing)
            if value is not None and value.ndim:
                value = np.pad(value, (0, len(by_path[path]) - len(value)), constant_values=-np.inf)
    return Scores(_arranged(actions, "", by_path), value if value is None or value.ndim else float(value))


def _arranged(node: Any, path: str, by_path: Mapping[str, np.ndarray], is_item: bool = False) -> Any:
    node = innermost(node)
    if isinstance(node, RecordNode):
        return node.build(_arranged(one, join(path, k), by_path, is_item) for k, one in node.fields.items())
    if isinstance(node, ListNode):
        has_any = any(own == path or own.startswith(f"{path}." * bool(path)) for own in by_path)
        return _arranged(node.item, path, by_path, True) if has_any else None
    if not isinstance(node, ArrayNode) or (counts := choice_counts(node.space)) is None:
        return None
    if (array := by_path.get(path)) is None:
        return [by_path[own] for n in range(counts.size) if (own := join(path, n)) in by_path] or None
    if is_item:
        array = array[array[:, 0] != NO_ITEM]
    elif array.ndim == 2:  # the action has a row for each item
        counts = counts[0]
    return np.split(array, counts.cumsum()[:-1], -1) if counts.ndim else array
