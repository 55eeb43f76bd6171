"""How an env's observations become fixed-shape arrays."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.sources import OBSERVATIONS, OutsideMasks
from rl_bridges.bridge.masking.wiring import part_codec
from rl_bridges.bridge.notes import note_on, noted
from rl_bridges.bridge.observing.finite import has_unread_parts, require_finite_observations, zero_unread
from rl_bridges.bridge.observing.measurements import Measurement, boxes_of
from rl_bridges.nests import batch_of_one
from rl_bridges.spaces.check import validate_column
from rl_bridges.spaces.codec import Codec, as_column, check_format, root_of
from rl_bridges.spaces.compare import diff_but_key_order
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.base import Column, Node
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.sequence import ListNode

LAYOUTS = ("auto", "flat", "padded")
FORMAT_VERSION = 2
_EXACT_IN_FLOAT32 = 2.0**24
_MOST_ONE_HOT_COLUMNS = 2**16


@dataclass(frozen=True)
class Encoding:
    """The fields after `validate` do nothing here. They tell whoever gets the space of the other stages."""

    codec: Codec
    flat: bool
    validate: bool = False
    encoder: str | None = None
    encoder_kwargs: Mapping[str, Any] = field(default_factory=dict)
    normalize: bool = False
    plan: ActionPlan | None = None
    """If masks or roles limit the actions."""
    outside: OutsideMasks | None = None

    @cached_property
    def raw_codec(self) -> Codec:
        """Of the env's own observations."""
        return part_codec(self.codec, OBSERVATIONS) if self.outside else self.codec

    def space(self) -> Space:
        if self.flat:
            flat = self.codec.flat_space
            return noted(FlatBox(flat.low, flat.high, dtype=flat.dtype), self)  # type: ignore[arg-type]
        return self.noting(self.codec.padded_space)

    def noting(self, space: Space) -> Space:
        """A module that takes its mask from a Dict can also ask for the codec of each other field."""
        if self.plan and isinstance(self.codec.space, spaces.Dict) and isinstance(space, spaces.Dict):
            space = spaces.Dict([(key, self._noting_field(key, part)) for key, part in space.items()])
        return noted(space, self)

    def _noting_field(self, key: Any, space: Space) -> Space:
        try:
            codec = part_codec(self.codec, key)
        except SpaceError:  # its roles need other fields
            return space
        return noted(space, replace(self, codec=codec, plan=None, outside=None))

    def __call__(self, value: Any) -> Any:
        if self.validate:
            validate_column(root_of(self.codec), [value])
        encoded = self._watched(self.codec.flatten(value)) if self.flat else self.codec.pad(value)
        if self._has_unread_parts:
            self._zero_unread(batch_of_one(encoded))
        return encoded

    def batch(self, values: Column) -> Any:
        if self.validate:
            validate_column(root_of(self.codec), as_column(values))
        encoded = (
            self._watched(self.codec.flatten_batch(values)) if self.flat else self.codec.pad_batch(values)
        )
        if self._has_unread_parts:
            self._zero_unread(encoded)
        return encoded

    def require_finite(self, encoded: Any, normalised: Iterable[Measurement]) -> None:
        """For a batch. What is `normalised` later may be infinite."""
        codec = self.codec
        require_finite_observations(
            encoded, codec, self.flat, [one.keys for one in normalised], bool(self.outside)
        )

    @cached_property
    def _has_unread_parts(self) -> bool:
        return has_unread_parts(self.codec)

    def _zero_unread(self, encoded: Any) -> None:
        zero_unread(
            encoded, self.codec, self.flat, [one.keys for one in self.plan.flags] if self.plan else []
        )

    def stacked(self, batch: Any) -> Any:
        """`batch` for values that a vector env has stacked. A lone Box that fits is not copied."""
        root = root_of(self.codec)
        if (
            type(batch) is np.ndarray
            and type(root) is BoxNode
            and not (self.flat or self.validate)
            and (batch.dtype, batch.shape[1:]) == (root.dtype, root.shape)
        ):
            return batch
        return self.batch(root.column_of(batch))

    def decode(self, encoded: Any) -> Any:
        return self.codec.unflatten(encoded) if self.flat else self.codec.unpad(encoded)

    @cached_property
    def _wider_than_float32(self) -> list[tuple[Measurement, np.ndarray]]:
        """The Boxes that flattening can round by 1 or more, with their columns, until one has."""
        wide = (m for m in boxes_of(self.codec) if not np.can_cast(m.box.dtype, np.float32))
        return [(measurement, measurement.columns().ravel()) for measurement in wide]

    def _watched(self, flat: np.ndarray) -> np.ndarray:
        for measurement, columns in self._wider_than_float32:
            sizes = np.abs(flat[..., columns])
            if np.count_nonzero(large := sizes >= _EXACT_IN_FLOAT32) and np.isfinite(sizes[large]).any():
                self._wider_than_float32.clear()
                warnings.warn(
                    f"obs{''.join(f'[{key!r}]' for key in measurement.keys)} holds {measurement.box.dtype} "
                    "numbers of 2**24 or more, which the flat layout rounds to float32. To keep them exact, "
                    'use layout="padded" or PadObservation.',
                    stacklevel=4,
                )
        return flat

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **{one.name: getattr(self, one.name) for one in fields(self)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        check_format("encoding", state.pop("version", 1), FORMAT_VERSION)
        vars(self).update(state)


class FlatBox(spaces.Box):
    """RLlib gives agents with equal spaces the same module space, so equal size must not be enough."""

    def __eq__(self, other: object) -> bool:
        own, others = encoding_of(self), encoding_of(other)
        if not super().__eq__(other):
            return False
        if own is None or others is None or own.codec is others.codec:
            return True
        if _rules_of(own) != _rules_of(others):
            return False
        return not diff_but_key_order(own.codec.padded_space, others.codec.padded_space)


def _rules_of(encoding: Encoding) -> Any:
    plan = encoding.plan
    return plan and (plan.actions.space, plan.roles, plan.mask_paths)


def encoding_of(observation_space: object) -> Encoding | None:
    return note_on(observation_space)


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, found {layout!r}")


def is_flat(codec: Codec, layout: str, needs_one_array: bool = False, takes_integers: bool = True) -> bool:
    """What `layout` means for this space.

    "auto" pads beside an image, so that it stays in bytes. It also pads where one-hots would be huge, if the
    network `takes_integers` in their place.
    """
    if layout != "auto":
        return layout == "flat"
    if isinstance(codec.space, spaces.Box):
        return False  # a Box pads to itself
    has_image = any(isinstance(node, BoxNode) and node.is_image for node in root_of(codec).descendants())
    return needs_one_array or not (has_image or (takes_integers and _is_bloated(codec)))


def warn_if_bloated(codec: Codec) -> None:
    """For the flat layout."""
    if _is_bloated(codec):
        warnings.warn(
            f"One flat observation takes {4e-6 * root_of(codec).size:.1f} MB, as each discrete value becomes "
            'a one-hot. With layout="padded" or PadObservation they stay integers.',
            stacklevel=3,
        )


def _is_bloated(codec: Codec) -> bool:
    return _one_hot_columns(root_of(codec)) > _MOST_ONE_HOT_COLUMNS


def _one_hot_columns(node: Node) -> int:
    if isinstance(node, ListNode):
        return node.max_len * _one_hot_columns(node.item)
    own = node.size if isinstance(node, CategoricalNode) else 0
    return own + sum(_one_hot_columns(child) for _, child in node.children())
