"""Tells from a plan how the packed layout keeps each part."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from rl_bridges.nests import part_at
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.ranges import value_range
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.nodes.views import ENTRIES
from rl_bridges.spaces.plan import Network, Plan
from rl_bridges.spaces.ragged import Ragged


class StoredParts:
    """Nothing here depends on a list's bound or on the number of Rows, so one format serves every size."""

    def __init__(self, plan: Plan, standardised: Collection[str]) -> None:
        plans, self.rows = list(plan.descendants()), plan.rows
        self.axes: dict[Node, int] = {p.node: 2 for p in plans if p.network is Network.EDGES}
        """It has the arrays whose first axes are kept as a list, with the number of those axes."""
        self.axes |= {p.node.fields[ENTRIES]: 1 for p in plans if p.network is Network.MATRIX}
        self.row_nodes: dict[Node, Plan] = {}
        self.ignored = {node for p in plans if p.network is Network.IGNORED for node in p.node.descendants()}
        for rows in (one for p in plans for one in p.rows):
            pairs = list(_arrays_and_rows(rows))
            self.row_nodes |= dict(pairs)
            is_outermost = any(rows is one for one in self.rows)
            read = [array for array, row in pairs if row.network is not Network.IGNORED or not is_outermost]
            used = [rows.node.used[1]] if rows.node.used else []
            self.ignored |= {array for array, _ in pairs}
            self.ignored -= {*(read or [pairs[0][0]]), *used}
            if is_outermost:
                self.axes |= dict.fromkeys([*(array for array, _ in pairs), *used], 1)
        self.indices = {p.node for p in plans if p.network is Network.INDEX}
        self.indices |= {
            p.node for p in plans if p.network is Network.LINK and isinstance(p.node, CategoricalNode)
        }
        self._standardised = {p.node for p in plans if p.path in standardised and not p.parts}

    def is_dropped(self, node: Node) -> bool:
        """Tells whether nothing reads it. Rows may draw an array from a part that is otherwise ignored."""
        if not node.size:
            return True
        return node in self.ignored and all(one in self.ignored for one in node.descendants())

    def dtype_and_start(self, node: Any) -> tuple[np.dtype, int]:
        """Gives the dtype in which an array is stored, and what is taken off its values first."""
        node = self.row_nodes[node].node if node in self.row_nodes else node
        if node in self.indices:
            return np.dtype(np.int64), 0
        if isinstance(node, CategoricalNode):
            low, high = value_range(node)
            return np.min_scalar_type(high - low), low
        return np.promote_types(node.dtype, np.float32) if node in self._standardised else node.dtype, 0


def _arrays_and_rows(rows: Plan) -> Iterator[tuple[Node, Plan]]:
    return zip((array for _, array in rows.node.arrays), rows.parts["item"].parts.values(), strict=True)


def all_rows(values: Any, rows: RowsNode) -> Ragged:
    """Gives one of the stored arrays of these Rows. `values` is the part of a batch that they lie in."""
    return next(found for route, _ in rows.arrays if (found := stored_at(values, route)) is not None)


def real_rows(values: Any, rows: RowsNode) -> Ragged:
    """With `used`, the result's values are the numbers of the real rows among all."""
    return part_at(values, rows.used[0]).flagged if rows.used else all_rows(values, rows)


def stored_at(values: Any, route: Any) -> Any:
    for key in route:
        values = None if values is None else values.get(key)
    return values
