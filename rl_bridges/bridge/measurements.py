"""Where the measured numbers of encoded observations are: every Box that is no image, link or flag."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.graph import LinkNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode

Keys = tuple[Any, ...]

_GOAL_KEYS = ("achieved_goal", "desired_goal")


class Measurement(NamedTuple):
    """One Box, with its place in both layouts."""

    box: BoxNode
    keys: Keys
    gates: tuple[tuple[Keys, int], ...]
    """Padded: a slot is used if each of these arrays (a mask or a OneOf's index) has the given value."""
    starts: np.ndarray
    """Flat: where each slot's numbers start."""
    flags: np.ndarray | None
    """Flat: the column that tells whether each slot is used."""

    def columns(self) -> np.ndarray:
        """Flat: one row of column numbers for each slot."""
        return self.starts.reshape(-1, 1) + np.arange(self.box.size)

    def place_in_flat(self, batch: np.ndarray) -> tuple[Any, Any]:
        """An index into `batch` that gives one row for each real value."""
        if self.flags is None:
            return slice(None), slice(int(self.starts), int(self.starts) + self.box.size)
        rows, slots = np.nonzero(batch[:, self.flags.ravel()])
        return rows[:, None], self.columns()[slots]

    def used_in_padded(self, batch: Any) -> np.ndarray:
        used = np.ones((len(part_at(batch, self.keys)), *self.starts.shape), bool)
        for keys, wanted in self.gates:
            gate = part_at(batch, keys) == wanted
            used &= gate.reshape(gate.shape + (1,) * (used.ndim - gate.ndim))
        return used


def measurements_of(codec: Codec) -> list[Measurement]:
    return list(_walk(root_of(codec), (), (), np.zeros((), np.intp), None))


def mapped(
    batch: Any, flat: bool, measurements: list[Measurement], function: Callable[[int, np.ndarray], np.ndarray]
) -> Any:
    """A copy of an encoded batch, with `function(i, rows)` in place of the real values of measurement i."""
    if flat:
        batch = np.array(batch, np.float32)
    for index, measurement in enumerate(measurements):
        if flat:
            place = measurement.place_in_flat(batch)
            batch[place] = function(index, batch[place])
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


def part_at(tree: Any, keys: Keys) -> Any:
    for key in keys:
        tree = tree[key]
    return tree


def with_part(tree: Any, keys: Keys, part: Space | np.ndarray) -> Any:
    """A value or a space like `tree`, with `part` at `keys`."""
    if not keys:
        return part
    part = with_part(tree[keys[0]], keys[1:], part)
    if isinstance(tree, tuple | spaces.Tuple):
        return type(tree)([part if i == keys[0] else old for i, old in enumerate(tree)])
    return type(tree)([(key, part if key == keys[0] else old) for key, old in tree.items()])


def _walk(node: Node, keys: Keys, gates: Any, starts: Any, flags: np.ndarray | None) -> Iterator[Measurement]:
    node = innermost(node)
    if isinstance(node, RecordNode):
        for key, field, span in node.spans:
            yield from _walk(field, (*keys, key), gates, starts + span.start, flags)
    elif isinstance(node, ListNode):
        slots, first = np.arange(node.max_len), np.expand_dims(starts, -1)
        gates = (*gates, ((*keys, "mask"), 1))
        item_starts = first + node.max_len + slots * node.item.size
        yield from _walk(node.item, (*keys, "values"), gates, item_starts, first + slots)
    elif isinstance(node, OneOfNode):
        for i, (option, span) in enumerate(zip(node.options, node.spans, strict=True)):
            chosen = (*gates, ((*keys, "index"), i))
            yield from _walk(option, (*keys, "options", str(i)), chosen, starts + span.start, starts + i)
    elif isinstance(node, BoxNode) and not (
        isinstance(node, LinkNode) or node.is_image or node.dtype == bool
    ):
        yield Measurement(node, keys, gates, starts, flags)
