"""Running standardisation of the measured numbers in encoded observations."""

from collections.abc import Iterable, Iterator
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

CLIP = 10.0
_LEAST_VARIANCE = 1e-8

Keys = tuple[Any, ...]


class Moments(NamedTuple):
    samples: float
    mean: np.ndarray
    squares: np.ndarray
    """The sum of squared distances from the mean."""

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        mean = rows.sum(0, dtype=np.float64) / max(len(rows), 1)
        return cls(len(rows), mean, np.square(rows - mean).sum(0))

    def joined(self, other: "Moments") -> "Moments":
        samples = self.samples + other.samples
        share, gap = other.samples / max(samples, 1), other.mean - self.mean
        return Moments(
            samples, self.mean + gap * share, self.squares + other.squares + gap**2 * self.samples * share
        )


class _Field(NamedTuple):
    """One Box, with its place in both layouts."""

    size: int
    keys: Keys
    gates: tuple[tuple[Keys, int], ...]
    """Padded: a slot is used if each of these arrays (a mask or a OneOf's index) has the given value."""
    starts: np.ndarray
    """Flat: where each slot's numbers start."""
    flags: np.ndarray | None
    """Flat: the column that tells whether each slot is used."""


class Normalizer:
    """Standardises every Box that is no image, and leaves masks, one-hots, links and padding alone.

    All slots of a list share their statistics, so an item's value does not depend on its position.
    """

    def __init__(self, codec: Codec, flat: bool) -> None:
        self._flat = flat
        self._fields = list(_fields(root_of(codec), (), (), np.zeros((), np.intp), None))
        self.shared = self._no_moments()
        """What all workers knew when they last exchanged statistics."""
        self.own = self._no_moments()
        """What this worker has seen since."""

    def _no_moments(self) -> list[Moments]:
        return [Moments.of(np.zeros((0, field.size))) for field in self._fields]

    def output_space(self, space: Space) -> Space:
        for field in () if self._flat else self._fields:
            box = spaces.Box(-CLIP, CLIP, _at(space, field.keys).shape, np.float32)
            space = _replaced(space, field.keys, box)
        return space

    def __call__(self, batch: Any, update: bool = True) -> Any:
        """A standardised copy of a batch of encoded observations."""
        if self._flat:
            batch = np.array(batch, np.float32)
        for index, field in enumerate(self._fields):
            if self._flat:
                used = True if field.flags is None else batch[:, field.flags.ravel()] != 0
                rows, slots = np.nonzero(np.broadcast_to(used, (len(batch), field.starts.size)))
                place = rows[:, None], field.starts.ravel()[slots, None] + np.arange(field.size)
                batch[place] = self._standardised(index, batch[place], update)
            else:
                array = _at(batch, field.keys)
                numbers = array.reshape(len(array), *field.starts.shape, field.size)
                used = np.ones(numbers.shape[:-1], bool)
                for keys, wanted in field.gates:
                    gate = _at(batch, keys) == wanted
                    used &= gate.reshape(gate.shape + (1,) * (used.ndim - gate.ndim))
                result = np.zeros(numbers.shape, np.float32)
                result[used] = self._standardised(index, numbers[used], update)
                batch = _replaced(batch, field.keys, result.reshape(array.shape))
        return batch

    def _standardised(self, index: int, rows: np.ndarray, update: bool) -> np.ndarray:
        if update:
            # One NaN or infinity would spoil the statistics for good.
            self.own[index] = self.own[index].joined(Moments.of(rows[np.isfinite(rows).all(1)]))
        samples, mean, squares = self.shared[index].joined(self.own[index])
        variance = squares / samples if samples else 1.0
        return np.clip((rows - mean) / np.sqrt(variance + _LEAST_VARIANCE), -CLIP, CLIP)

    def get_state(self) -> dict[str, Any]:
        return {"shared": [list(m) for m in self.shared], "own": [list(m) for m in self.own]}

    def set_state(self, state: dict[str, Any]) -> None:
        self.shared, self.own = ([Moments(*m) for m in state[part]] for part in ("shared", "own"))

    def merged(self, states: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """The state for all workers to go on from. What they shared already counts once."""
        states = list(states)
        merged = []
        for index in range(len(self._fields)):
            moments = max((Moments(*state["shared"][index]) for state in states), key=lambda m: m.samples)
            for state in states:
                moments = moments.joined(Moments(*state["own"][index]))
            merged.append(list(moments))
        return {"shared": merged, "own": [list(m) for m in self._no_moments()]}


def _fields(node: Node, keys: Keys, gates: Any, starts: Any, flags: np.ndarray | None) -> Iterator[_Field]:
    node = innermost(node)
    if isinstance(node, RecordNode):
        for key, field, span in node.spans:
            yield from _fields(field, (*keys, key), gates, starts + span.start, flags)
    elif isinstance(node, ListNode):
        slots, first = np.arange(node.max_len), np.expand_dims(starts, -1)
        gates = (*gates, ((*keys, "mask"), 1))
        item_starts = first + node.max_len + slots * node.item.size
        yield from _fields(node.item, (*keys, "values"), gates, item_starts, first + slots)
    elif isinstance(node, OneOfNode):
        for i, (option, span) in enumerate(zip(node.options, node.spans, strict=True)):
            chosen = (*gates, ((*keys, "index"), i))
            yield from _fields(option, (*keys, "options", str(i)), chosen, starts + span.start, starts + i)
    elif isinstance(node, BoxNode) and not (
        isinstance(node, LinkNode) or node.is_image or node.dtype == bool
    ):
        yield _Field(node.size, keys, gates, starts, flags)


def _at(tree: Any, keys: Keys) -> Any:
    for key in keys:
        tree = tree[key]
    return tree


def _replaced(tree: Any, keys: Keys, part: Any) -> Any:
    """A value or a space like `tree`, with `part` at `keys`."""
    if not keys:
        return part
    part = _replaced(tree[keys[0]], keys[1:], part)
    if isinstance(tree, tuple | spaces.Tuple):
        return type(tree)([part if i == keys[0] else old for i, old in enumerate(tree)])
    return type(tree)([(key, part if key == keys[0] else old) for key, old in tree.items()])
