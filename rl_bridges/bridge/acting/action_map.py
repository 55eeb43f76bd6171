"""Maps a network's actions to the env's: scaled to the bounds, offset, reshaped and decoded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.notes import note_on, noted
from rl_bridges.nests import map_arrays, row_count
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.codec import Codec
from rl_bridges.spaces.errors import SpaceError, brief, brief_space
from rl_bridges.spaces.formats import FORMAT, require_format
from rl_bridges.spaces.nodes.array import EXACT_IN_FLOAT64
from rl_bridges.spaces.nodes.box import SimplexNode
from rl_bridges.spaces.nodes.ranges import AS_GOOD_AS_OPEN
from rl_bridges.spaces.ragged import is_packed
from rl_bridges.spaces.tree import compile_space

Function = Callable[[Any], Any]
"""It takes one action, or any number of them stacked."""

# An integer with more values than this is a quantity, and no choice among categories.
_MOST_CHOICES = 2**16


@dataclass(frozen=True)
class NumbersFit:
    box: spaces.Box
    offered_shape: tuple[int, ...]
    is_rounded: bool
    is_clipped: bool

    def __call__(self, actions: Any) -> np.ndarray:
        actions = _reshaped(actions, self.offered_shape, self.box)
        if self.is_rounded:
            actions = np.rint(np.clip(actions, -EXACT_IN_FLOAT64, EXACT_IN_FLOAT64, dtype=np.float64))
        if self.is_clipped:
            actions = np.minimum(np.maximum(actions, self.box.low), self.box.high)
        return np.asarray(actions, self.box.dtype)


@dataclass(frozen=True)
class SharesFit:
    """Divides weights in [0, 1] by their sum, so that a share can be zero. All zeros give equal shares."""

    simplex: Any
    offered_shape: tuple[int, ...]

    def __call__(self, actions: Any) -> np.ndarray:
        weights = _reshaped(actions, self.offered_shape, self.simplex).astype(np.float64).clip(0, 1)
        weights += ~weights.any(-1, keepdims=True)
        return (weights / weights.sum(-1, keepdims=True)).astype(self.simplex.dtype)


@dataclass(frozen=True)
class ChoicesFit:
    space: Space
    offered: Space
    start: np.ndarray
    counts: np.ndarray

    def __call__(self, actions: Any) -> Any:
        choices = _reshaped(actions, self.offered.shape, self.space)
        if not ((choices >= 0) & (choices < self.counts) & (choices % 1 == 0)).all():
            raise SpaceError(
                f"action: expected a member of {brief_space(self.offered)}, which stands for the env's "
                f"{brief_space(self.space)}, found {brief(choices)}. Build the policy for the former."
            )
        return (choices.astype(np.int64) + self.start).astype(self.space.dtype)


class ActionMap:
    """Offers networks a `space` that they can act in, and turns its members into actions of the env.

    Choices count from zero there, a scalar is a vector of one, and a Box with an open end is clipped to the
    other, as nothing can scale to it. With a `decoder`, `env_space` is not used. `as_vectors` makes every
    Box and MultiDiscrete a vector, and a Box of integers a choice, or else a quantity that is rounded.
    `clip` keeps every Box within its bounds. A Simplex is offered as a vector of weights.
    """

    def __init__(
        self,
        env_space: Space | None,
        decoder: ActionDecoder | None = None,
        as_vectors: bool = False,
        clip: bool = False,
    ) -> None:
        self.decoder, self.as_vectors, self.clip = decoder, as_vectors, clip
        self.env_space: Space = decoder.codec.space if decoder else env_space  # type: ignore[assignment]
        space = decoder.space if decoder else self.env_space
        space, self._fit = by_leaf(space, self.leaf)
        self.changes_nothing = self._fit is None and decoder is None
        self.space: Space = space if self.changes_nothing else noted(space, self)

    def __call__(self, action: Any) -> Any:
        return self.decoder(self.fitted(action)) if self.decoder else self.fitted(action)

    @property
    def slotted(self) -> "ActionMap":
        """Gives the map in whose space an action for each item has a slot for each."""
        return self

    def fitted(self, actions: Any) -> Any:
        """Takes all steps but the decoding, for one action or for many."""
        return self._fit(actions) if self._fit else actions

    def like_this_for(self, env_space: Space, decoder: ActionDecoder | None) -> "ActionMap":
        return ActionMap(env_space, decoder, self.as_vectors, self.clip)

    def each(self, actions: Any, count: int) -> list[Any]:
        """Gives the env's action for each row of a batch."""
        return [self(map_arrays(lambda array, row=row: array[row], actions)) for row in range(count)]

    def by_row(self, actions: Any, count: int) -> Any:
        """Gives the same, but as one array where each action is one."""
        return self.each(actions, count) if isinstance(actions, dict | tuple) else self.stacked(actions)

    def stacked(self, actions: Any) -> Any:
        """Gives the same, in the form that a vector env takes."""
        if self.decoder:
            return self.decoder.root.stack(self.each(actions, row_count(actions)))
        return self.fitted(actions)

    def leaf(self, space: Any) -> tuple[Space, Function | None]:
        """Gives what is offered for one array of the env's action, and what brings its members there."""
        is_box = isinstance(space, spaces.Box)
        if is_box and space.dtype.kind == "f":
            return self._numbers(space)
        if is_box and self.as_vectors:
            counts = choice_counts(space)
            return self._numbers(space) if counts is None else self._choices(space, space.low, counts)
        if self.decoder:  # its distribution knows the starts and shapes
            return space, None
        if isinstance(space, spaces.Discrete):
            return self._choices(space, np.asarray(space.start), np.asarray(space.n))
        if isinstance(space, spaces.MultiDiscrete):
            return self._choices(space, space.start, space.nvec)
        if isinstance(compile_space(space), SimplexNode):
            shape = (math.prod(space.shape),)
            return spaces.Box(0, 1, shape), SharesFit(space, shape)
        return space, None

    def _numbers(self, box: spaces.Box) -> tuple[Space, Function | None]:
        is_reshaped = not self.decoder and (not box.shape or (self.as_vectors and len(box.shape) > 1))
        has_bound = box.bounded_below.any() or box.bounded_above.any()
        is_rounded = box.dtype.kind != "f"  # type: ignore[union-attr]
        is_clipped = is_rounded or (has_bound and (self.clip or not can_be_scaled(box)))
        if not (is_reshaped or is_clipped or box.dtype == np.float16):
            return box, None
        shape = (box.low.size,) if is_reshaped else box.shape
        dtype = np.promote_types(box.low.dtype, np.float32)
        has_low, has_high = _real_ends(box)
        low = np.where(has_low, box.low, -np.inf).reshape(shape).astype(dtype)
        high = np.where(has_high, box.high, np.inf).reshape(shape).astype(dtype)
        return spaces.Box(low, high, dtype=dtype.type), NumbersFit(box, shape, is_rounded, bool(is_clipped))

    def _choices(self, space: Any, start: np.ndarray, counts: np.ndarray) -> tuple[Space, Function | None]:
        is_single = isinstance(space, spaces.Discrete)
        is_reshaped = not is_single and (counts.ndim == 0 or (self.as_vectors and counts.ndim > 1))
        is_reshaped = is_reshaped and not self.decoder
        is_narrow = not np.can_cast(np.int32, space.dtype)
        if not (start.any() or is_reshaped or is_narrow or isinstance(space, spaces.Box)):
            return space, None
        counts = counts.astype(np.int64)
        offered: Space = (
            spaces.Discrete(int(counts))
            if is_single
            else spaces.MultiDiscrete(counts.ravel() if is_reshaped else counts)
        )
        return offered, ChoicesFit(space, offered, start.astype(np.int64), counts)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ActionMap":
        return self

    def __getstate__(self) -> dict[str, Any]:
        space = self.decoder.codec if self.decoder else self.env_space
        return {"format": FORMAT, "space": space, "as_vectors": self.as_vectors, "clip": self.clip}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state, "action space")
        decoder = ActionDecoder(state["space"]) if isinstance(state["space"], Codec) else None
        ActionMap.__init__(self, state["space"], decoder, state["as_vectors"], state["clip"])


def can_be_scaled(box: spaces.Box) -> bool:
    return all(map(np.all, _real_ends(box)))


def _real_ends(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Tells which lower and upper bounds are finite, and not a float's limit that stands for infinity."""
    if box.low.dtype.kind != "f":
        return box.bounded_below, box.bounded_above
    limit = min(AS_GOOD_AS_OPEN, float(np.finfo(box.low.dtype).max))
    return box.bounded_below & (box.low > -limit), box.bounded_above & (box.high < limit)


def choice_counts(space: Space) -> np.ndarray | None:
    """Counts the values that each element of an action can have. It gives None unless they are choices."""
    if isinstance(space, spaces.Discrete):
        return np.array(space.n, np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return np.asarray(space.nvec, np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2)
    if not isinstance(space, spaces.Box) or space.low.dtype.kind == "f":
        return None
    counts = np.asarray(space.high.astype(np.float64) - space.low + 1)
    return counts.astype(np.int64) if counts.max(initial=0) <= _MOST_CHOICES else None


def action_map_of(action_space: Space) -> ActionMap:
    """Gives the map that offers this space, or else a new one that takes the space for an env's."""
    return note_on(action_space) or ActionMap(action_space)


def scaling(space: Space, normalize: bool, clip: bool) -> Function | None:
    """Brings each Box from [-1, 1] to its bounds, or else clips it to them, with RLlib's rounding."""

    def leaf(box: Any) -> tuple[Space, Function | None]:
        if not isinstance(box, spaces.Box) or not (box.is_bounded() if normalize else clip):
            return box, None
        low, high = box.low, box.high
        if not (normalize and can_be_scaled(box)):
            return box, lambda actions: np.clip(actions, low, high)
        if box.dtype in (np.float32, np.float64):
            span = high - low
            return box, lambda actions: np.minimum(np.maximum(low + (actions + 1.0) * span / 2.0, low), high)
        return box, (lambda actions: low + actions) if low.dtype.kind in "iu" else None

    return by_box(space, leaf)


def unscaling(space: Space) -> Function | None:
    """Brings each Box from its bounds to [-1, 1]."""

    def leaf(box: Any) -> tuple[Space, Function | None]:
        if not isinstance(box, spaces.Box) or not box.is_bounded():
            return box, None
        if box.low.dtype.kind in "iu":
            return box, lambda actions: actions - box.low
        span = np.where(box.high > box.low, box.high - box.low, 1)
        return box, lambda actions: 2 * (actions - box.low) / span - 1

    return by_box(space, leaf)


def by_box(space: Space, leaf: Callable[[Any], tuple[Space, Function | None]]) -> Function | None:
    """Passes over packed actions, which their own map scales."""

    def unless_packed(box: Any) -> tuple[Space, Function | None]:
        function = leaf(box)[1]
        return box, function and (lambda actions: actions if is_packed(actions) else function(actions))

    return by_leaf(space, unless_packed)[1]


def by_leaf(
    space: Any, leaf: Callable[[Any], tuple[Space, Function | None]]
) -> tuple[Space, Function | None]:
    """Joins the spaces and the functions that `leaf` gives for the arrays. None means no change."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return leaf(space)
    is_dict = isinstance(space, spaces.Dict)
    fields: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    parts = {key: by_leaf(part, leaf) for key, part in fields}
    if not any(function for _, function in parts.values()):
        return space, None

    def map_fields(actions: Any) -> Any:
        if is_packed(actions):
            return actions
        mapped = {key: fit(actions[key]) if fit else actions[key] for key, (_, fit) in parts.items()}
        return mapped if is_dict else tuple(mapped.values())

    offered = [(key, part) for key, (part, _) in parts.items()]
    return spaces.Dict(offered) if is_dict else spaces.Tuple([part for _, part in offered]), map_fields


def _reshaped(actions: Any, shape: Any, env_space: Any) -> np.ndarray:
    """Gives actions that end in `shape` the env's shape in its place."""
    actions = np.asarray(actions)
    lead = actions.shape[: max(actions.ndim - len(shape), 0)]
    if actions.shape[len(lead) :] == shape:
        return actions.reshape(lead + env_space.shape)
    if actions.shape == env_space.shape:
        return actions
    raise SpaceError(f"action: expected shape {shape}, found {actions.shape}")
