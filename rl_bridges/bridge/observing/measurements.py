"""Finds the measured numbers in encoded observations: every Box but images, links, flags and roles."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_bridges.bridge.observing.places import Place, all_places
from rl_bridges.nests import Keys, part_at, with_part
from rl_bridges.spaces.codec import Codec, plan_of, root_of
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.plan import PLAIN_NUMBERS, Network, Plan, plan_for
from rl_bridges.spaces.ragged import Packed

_GOAL_KEYS = ("achieved_goal", "desired_goal")
_MEASURED = (*PLAIN_NUMBERS, Network.GRID)


class Measurement(NamedTuple):
    """Describes one Box, or one row of it, with its place in both layouts."""

    box: Any
    path: str
    keys: Keys
    gates: tuple[tuple[Keys, int], ...]
    """In the padded layout, a slot is used if each of these masks and indices has the given value."""
    starts: np.ndarray
    """In the flat layout, each slot's numbers start at these columns."""
    flags: np.ndarray | None
    """In the flat layout, these columns tell whether each slot is used."""
    has_stale_rows: bool = False
    """It tells whether unused slots can hold anything but zeros, as those of Rows can."""
    is_of_state: bool = False
    """If so, its keys begin at the pair of an observation and a critic's state."""

    def columns(self) -> np.ndarray:
        """Gives one row of flat column numbers for each slot."""
        return self.starts.reshape(-1, 1) + np.arange(self.box.size)

    def place_in_flat(self, batch: np.ndarray) -> tuple[Any, Any]:
        """Gives an index into `batch` that gives the real values, one after another."""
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


def measurements_of(codec: Codec, with_roles: bool = True) -> list[Measurement]:
    plan = plan_of(codec) if with_roles else plan_for(root_of(codec), {})
    places = all_places(root_of(codec), with_empty_items=True)  # stored statistics have entries for them
    return list(_measurements(plan, {place.node: place for place in places}))


def mapped(
    batch: Any, flat: bool, measurements: list[Measurement], function: Callable[[int, np.ndarray], np.ndarray]
) -> Any:
    """Copies an encoded batch, with `function(i, rows)` in place of the real values of measurement i.

    A packed batch is changed in place.
    """
    if isinstance(batch, Packed):
        for index, measurement in enumerate(measurements):
            if measurement.box.size:
                own = batch if measurement.is_of_state else batch.without_state or batch
                _map_packed(own, measurement, partial(function, index))
        return batch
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


def _map_packed(
    batch: Packed, measurement: Measurement, function: Callable[[np.ndarray], np.ndarray]
) -> None:
    array, _, put = batch.find(measurement.keys)
    numbers = array.reshape(-1, measurement.box.size)
    used = (
        batch.find(measurement.gates[-1][0]).values.ravel() == 1
        if measurement.has_stale_rows
        else slice(None)
    )
    result = np.zeros(numbers.shape, np.float32)
    result[used] = function(numbers[used])
    put(result.reshape(array.shape))


def goal_keys(fields: Any) -> Keys:
    """Hindsight replay moves one goal to the other's place and recomputes rewards, so both stay exact."""
    fields = fields.spaces if isinstance(fields, spaces.Dict) else fields
    return _GOAL_KEYS if isinstance(fields, dict) and all(key in fields for key in _GOAL_KEYS) else ()


def _measurements(plan: Plan, places: dict[Node, Place]) -> Iterator[Measurement]:
    """Stored statistics depend on this order, in which a Graph's edges come before its nodes."""
    is_measured = plan.network in _MEASURED and isinstance(plan.node, BoxNode) and plan.node.dtype != bool
    if is_measured and (at := places.get(plan.node)):
        yield Measurement(plan.node, plan.path, at.keys, at.gates, at.starts, at.used_columns)
    for part in reversed(plan.parts.values()) if plan.network is Network.GRAPH else plan.parts.values():
        yield from _measurements(part, places)
    for rows in plan.rows:
        for measurement in _measurements(rows.parts["item"], _places_of_rows(rows.node, places)):
            yield measurement._replace(has_stale_rows=bool(rows.node.used))


def _places_of_rows(rows: RowsNode, places: dict[Node, Place]) -> dict[Node, Place]:
    """Leaves out the row of a MultiBinary, which is a Box too, but holds flags."""
    slots, found = np.arange(rows.max_len), {}
    for (_, array), row in zip(rows.arrays, rows.item.fields.values(), strict=True):
        if not isinstance(array, BoxNode):
            continue
        at = places[array]
        if rows.used:
            flags = places[rows.used[1]].flags()
            at = at._replace(gates=(*at.gates, (flags.keys, 1)), used_columns=flags.columns)
        elif at.used_columns is not None:
            at = at._replace(used_columns=np.add.outer(at.used_columns, 0 * slots))
        found[row] = at._replace(starts=np.add.outer(at.starts, slots * row.size))
    return found
