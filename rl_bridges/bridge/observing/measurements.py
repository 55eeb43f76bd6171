"""Where the measured numbers of encoded observations are: every Box but images, links, flags and roles."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_bridges.nests import Keys, part_at, with_part
from rl_bridges.spaces.codec import Codec, plan_of, root_of
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.plan import Network, Plan, plan_for

_GOAL_KEYS = ("achieved_goal", "desired_goal")


class Measurement(NamedTuple):
    """One Box, or one row of it, with its place in both layouts."""

    box: Any
    path: str
    keys: Keys
    gates: tuple[tuple[Keys, int], ...]
    """Padded: a slot is used if each of these arrays (a mask or a OneOf's index) has the given value."""
    starts: np.ndarray
    """Flat: where each slot's numbers start."""
    flags: np.ndarray | None
    """Flat: the column that tells whether each slot is used."""
    has_stale_rows: bool = False
    """Whether unused slots can hold anything but zeros, as those of Rows can."""

    def columns(self) -> np.ndarray:
        """Flat: one row of column numbers for each slot."""
        return self.starts.reshape(-1, 1) + np.arange(self.box.size)

    def place_in_flat(self, batch: np.ndarray) -> tuple[Any, Any]:
        """An index into `batch` that gives the real values, one after another."""
        if self.flags is None:
            return slice(None), slice(self.starts.flat[0], self.starts.flat[-1] + self.box.size)
        rows, slots = np.nonzero(batch[:, self.flags.ravel()])
        return rows[:, None], self.columns()[slots]

    def used_in_padded(self, batch: Any) -> np.ndarray:
        used = np.ones((len(part_at(batch, self.keys)), *self.starts.shape), bool)
        for keys, wanted in self.gates:
            gate = part_at(batch, keys) == wanted
            used &= gate.reshape(gate.shape + (1,) * (used.ndim - gate.ndim))
        return used


def measurements_of(codec: Codec) -> list[Measurement]:
    return list(_walk(plan_of(codec), _WHOLE))


def boxes_of(codec: Codec) -> list[Measurement]:
    """The measurements that there would be without roles."""
    return list(_walk(plan_for(root_of(codec), {}), _WHOLE))


def mapped(
    batch: Any, flat: bool, measurements: list[Measurement], function: Callable[[int, np.ndarray], np.ndarray]
) -> Any:
    """A copy of an encoded batch, with `function(i, rows)` in place of the real values of measurement i."""
    if flat:
        batch = np.array(batch, np.float32)
    for index, measurement in enumerate(measurements):
        if flat:
            place = measurement.place_in_flat(batch)
            values = batch[place]
            results = function(index, values.reshape(-1, measurement.box.size) if values.size else values[:0])
            if measurement.has_stale_rows:
                batch[:, measurement.columns()] = 0
            batch[place] = results.reshape(values.shape)
        else:
            array, used = part_at(batch, measurement.keys), measurement.used_in_padded(batch)
            numbers = array.reshape(*used.shape, measurement.box.size)
            result = np.zeros(numbers.shape, np.float32)
            result[used] = function(index, numbers[used])
            batch = with_part(batch, measurement.keys, result.reshape(array.shape))
    return batch


def goal_keys(fields: Any) -> Keys:
    """Hindsight replay moves one goal to the other's place and recomputes rewards, so both stay exact."""
    fields = fields.spaces if isinstance(fields, spaces.Dict) else fields
    return _GOAL_KEYS if isinstance(fields, dict) and all(key in fields for key in _GOAL_KEYS) else ()


_WHOLE = Measurement(None, "", (), (), np.zeros((), np.intp), None)
_MEASURED = (Network.NUMBERS, Network.SCALED, Network.GRID)


def _walk(plan: Plan, at: Measurement) -> Iterator[Measurement]:
    """`at` is the place of the plan's node."""
    node, network = plan.node, plan.network
    if network is Network.FIELDS:
        for key, field in plan.parts.items():
            yield from _walk(field, _field_at(node, at, (key,)))
    elif network is Network.LIST:
        yield from _walk(plan.parts["item"], _items_at(node, at))
    elif network is Network.GRAPH:
        if "edge" in plan.parts:
            edges = _items_at(node.edges, _field_at(node, at, ("edges",)))
            yield from _walk(plan.parts["edge"], _field_at(node.edge, edges, ("features",)))
        yield from _walk(plan.parts["nodes"], _field_at(node, at, ("nodes",)))
    elif network is Network.CHOICE:
        for i, option in plan.parts.items():
            gates, keys = (*at.gates, ((*at.keys, "index"), i)), (*at.keys, "options", str(i))
            starts = at.starts + node.spans[i].start
            yield from _walk(option, at._replace(keys=keys, gates=gates, starts=starts, flags=at.starts + i))
    elif plan.parts:
        raise TypeError(f"The normaliser does not know where the parts of {network} lie.")
    elif network in _MEASURED and isinstance(node, BoxNode) and node.dtype != bool:
        yield at._replace(box=node, path=plan.path)
    for rows in plan.rows:
        yield from _in_rows(rows, node, at)


def _in_rows(rows: Plan, holder: Any, at: Measurement) -> Iterator[Measurement]:
    slots, gates = np.arange(rows.node.max_len), at.gates
    flags = None if at.flags is None else np.add.outer(at.flags, 0 * slots)
    if rows.node.used:
        route, array = rows.node.used
        used = _field_at(holder, at, route)
        gates = (*gates, (used.keys, 1))
        flags = np.add.outer(used.starts, 2 * slots + 1 if isinstance(array, CategoricalNode) else slots)
    for (route, array), row in zip(rows.node.arrays, rows.parts["item"].parts.values(), strict=True):
        if isinstance(array, BoxNode):
            whole = _field_at(holder, at, route)
            starts = np.add.outer(whole.starts, slots * row.node.size)
            place = whole._replace(
                gates=gates, starts=starts, flags=flags, has_stale_rows=bool(rows.node.used)
            )
            yield from _walk(row, place)


def _field_at(node: Any, at: Measurement, route: Keys) -> Measurement:
    for key in route:
        node, span = innermost(node).field_and_span(key)  # type: ignore[attr-defined]
        at = at._replace(keys=(*at.keys, key), starts=at.starts + span.start)
    return at


def _items_at(node: Any, at: Measurement) -> Measurement:
    slots = np.arange(node.max_len)
    return at._replace(
        keys=(*at.keys, "values"),
        gates=(*at.gates, ((*at.keys, "mask"), 1)),
        starts=np.add.outer(at.starts, node.max_len + slots * node.item.size),
        flags=np.add.outer(at.starts, slots),
    )
