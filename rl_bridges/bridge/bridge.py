"""Converts between an env and a network, as a spec says."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from rl_bridges.bridge.acting.action_map import scaling
from rl_bridges.bridge.free_sizes import free_sizes
from rl_bridges.bridge.masking.packed_referee import PackedReferee
from rl_bridges.bridge.masking.referee import Referee
from rl_bridges.bridge.masking.sources import MASKS, OBSERVATIONS
from rl_bridges.bridge.observing.finite import (
    has_unread_parts,
    require_finite,
    require_finite_observations,
    zero_unread,
)
from rl_bridges.bridge.observing.measurements import Measurement, measurements_of
from rl_bridges.bridge.observing.normalize import EXACT_IN_FLOAT32, Normalizer
from rl_bridges.bridge.observing.previous import Previous, with_previous
from rl_bridges.bridge.packing import PackedObservations
from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import batch_of_one, row_count
from rl_bridges.spaces.check import validate_column
from rl_bridges.spaces.codec import as_column, root_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.formats import FORMAT, require_format
from rl_bridges.spaces.nodes.base import Column
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.record import StackedRecords

Legal = Callable[[Any], Any]
Result = TypeVar("Result")


class Bridge:
    """Holds a spec and its statistics.

    `observe` and `act` go the whole way. The `encode` methods take only the steps that have no state, which
    is what RLlib's envs need, since its connectors keep the statistics and scale the actions.
    """

    original: "Bridge | None" = None
    """It is the bridge whose `any_size` this is."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.actions, self.outside = spec, spec.actions, spec.outside
        self.packing = PackedObservations(spec) if spec.packed else None
        measurements = spec.normalised + spec.state_measurements
        self.normalizer = Normalizer(measurements, spec.flat) if spec.normalize else None
        self._to_bounds = scaling(spec.actions.space, spec.scale_actions, spec.clip_actions)
        self._has_unread_parts = has_unread_parts(spec.codec)

    @cached_property
    def any_size(self) -> "Bridge | None":
        """Gives a bridge with these statistics, for a trained network of ours and observations of any size.

        It is None if no size is free.
        """
        if self.original or not (free := free_sizes(self.spec)).axes:
            return None
        twin, spec = object.__new__(type(self)), self.spec
        Bridge.__init__(twin, spec)
        vars(twin).update({name: value for name, value in vars(self).items() if isinstance(value, bool)})
        twin.original, twin.normalizer, twin.packing = self, self.normalizer, PackedObservations(spec, free)
        twin.outside = spec.outside and replace(spec.outside, is_any_size=True)
        if spec.packed_plan.is_ragged:
            twin.actions = spec.packed_plan.any_size_actions
        return twin

    def with_any_size(self, call: Callable[["Bridge"], Result]) -> Result:
        """Calls with this bridge, or with `any_size` if the observations need that."""
        if self.spec.packed:
            return call(self.any_size or self)
        try:
            return call(self)
        except SpaceError:
            if self.any_size is None:
                raise
        return call(self.any_size)

    def referee(self, env_count: int, advice: str) -> Referee:
        if self.packing:
            return PackedReferee(self.spec.packed_plan, env_count, advice)
        return Referee(self.spec.any_plan, env_count, advice)

    def observe(
        self,
        observations: Any,
        update: bool = False,
        *,
        infos: Any = None,
        masks: Any = None,
        states: Any = None,
        legal: Legal | None = None,
        previous: Sequence[Previous] | None = None,
    ) -> Any:
        """Gives the network's input for a list of raw observations. With `update` they join the statistics.

        Masks from outside the observations are read from `infos`, a list or a dict of arrays, unless the
        caller has read them already. `legal` is a referee's `note`, which sees the encoded batch.
        """
        observations = self.with_previous(observations, previous)
        encoded = self.encode_raw(observations, infos=infos, masks=masks, states=states)
        return self._finished(encoded, update, legal)

    def encode_raw(
        self, observations: Any, *, infos: Any = None, masks: Any = None, states: Any = None
    ) -> Any:
        return self.with_states(self.encode(self.with_masks(observations, infos, masks)), states)

    def with_previous(self, observations: Any, previous: Sequence[Previous] | None) -> Any:
        if not self.spec.previous:
            return observations
        return with_previous(self.spec.raw_codec.space, as_column(observations), previous)

    def env_rows(self, stacked: Any) -> Column:
        """Takes apart the observations of a vector env."""
        return root_of(self.spec.env_codec).column_of(stacked)

    def with_masks(self, observations: Any, infos: Any, masks: Any = None) -> Column:
        """Gives values of the codec's space: frames converted, and masks from outside joined."""
        batch = as_column(observations)
        if self.spec.frames:
            batch = self.spec.frames.checked(batch)
        if outside := self.outside:
            masks = outside.read_rows(batch, infos) if masks is None else masks
            root: Any = root_of(self.spec.codec)
            batch = StackedRecords(root, [root.fields[MASKS].column_of(masks), batch])
        return batch

    def masks_of_stacked(self, batch: Any, infos: Any, count: int, ended: Any, call: Any = None) -> Any:
        """Reads the masks from outside, if any, in the results of a vector env."""
        if not (outside := self.outside):
            return None
        column = root_of(self.spec.raw_codec).column_of(batch) if outside.has_functions else None
        return outside.read_stacked(column, infos, count, ended, call)

    def with_states(self, encoded: Any, states: Any) -> Any:
        """Appends the critic's columns. `states` has a column for each part. What is None becomes zeros."""
        if not self.spec.state:
            return encoded
        try:
            if self.packing:
                return self.packing.with_states(encoded, states)
            shares = [np.zeros((len(encoded), root_of(part).size), np.float32) for part in self.spec.state]
            for share, codec, column in zip(shares, self.spec.state, states or (), strict=False):
                if isinstance(column, np.ndarray):
                    share[:] = codec.flatten_batch(column)
                elif rows := [row for row, value in enumerate(column) if value is not None]:
                    share[rows] = codec.flatten_batch([column[row] for row in rows])
                require_finite(share, "obs")
        except SpaceError as error:
            error.add_note("(in the state that critic_state=True gives the critic)")
            raise
        return np.concatenate([encoded, *shares], 1)

    def observe_stacked(
        self, batch: Any, update: bool = False, *, masks: Any = None, legal: Legal | None = None
    ) -> Any:
        """Does the same for observations that a vector env has stacked."""
        batch = self.spec.frames(batch) if self.spec.frames else batch
        return self._finished(self.with_states(self.encode_stacked(batch, masks), None), update, legal)

    def act(self, actions: Any) -> list[Any]:
        """Gives the env's action for each row of the network's."""
        return self.actions.each(self._scaled(actions), row_count(actions))

    def act_stacked(self, actions: Any) -> Any:
        """Gives the same in the form that a vector env takes."""
        return self.actions.stacked(self._scaled(actions))

    def encode_one(self, value: Any) -> Any:
        if self.packing:
            return self.packing.rows([value])[0]
        spec = self.spec
        if spec.validate:
            validate_column(root_of(spec.codec), [value])
        encoded = spec.codec.flatten(value) if spec.flat else spec.codec.pad(value)
        if spec.flat or self._has_unread_parts:
            self._tidy(encoded[None] if spec.flat else batch_of_one(encoded))
        return encoded

    def encode(self, values: Column) -> Any:
        if self.packing:
            return self.packing.rows(as_column(values))
        spec = self.spec
        if spec.validate:
            validate_column(root_of(spec.codec), as_column(values))
        self._tidy(encoded := spec.codec.flatten_batch(values) if spec.flat else spec.codec.pad_batch(values))
        return encoded

    def encode_stacked(self, batch: Any, masks: Any = None) -> Any:
        """Does not copy a lone Box that fits."""
        spec, root = self.spec, root_of(self.spec.codec)
        if (
            type(batch) is np.ndarray
            and type(root) is BoxNode
            and not (spec.flat or spec.validate or spec.shift or self.packing)
            and (batch.dtype, batch.shape[1:]) == (root.dtype, root.shape)
        ):
            return batch
        return self.encode(root.column_of(batch if masks is None else {MASKS: masks, OBSERVATIONS: batch}))

    def decode(self, encoded: Any) -> Any:
        return self.spec.codec.unflatten(encoded) if self.spec.flat else self.spec.codec.unpad(encoded)

    def as_stored(self, encoded: Any, allowed: Any) -> Any:
        """Gives the form in which the framework hands observations and their legal choices to a network."""
        return encoded

    def _finished(self, encoded: Any, update: bool, legal: Legal | None) -> Any:
        if legal:
            legal(encoded)
        require_finite_inputs(encoded, self.spec)
        return (
            self.normalizer.of_encoded(encoded, self.spec.for_critic.codec, update)
            if self.normalizer
            else encoded
        )

    def _scaled(self, actions: Any) -> Any:
        require_finite(actions, "action")
        return self._to_bounds(actions) if self._to_bounds else actions

    def _tidy(self, encoded: Any) -> None:
        """Zeroes what is not finite where no network reads, and warns once if flattening has rounded."""
        spec = self.spec
        if self._has_unread_parts:
            zero_unread(
                encoded, spec.codec, spec.flat, [one.keys for one in spec.plan.flags] if spec.plan else []
            )
        for measurement, columns in self._wider_than_float32:
            sizes = np.abs(encoded[:, columns])
            if np.count_nonzero(large := sizes >= EXACT_IN_FLOAT32) and np.isfinite(sizes[large]).any():
                self._wider_than_float32.clear()
                warnings.warn(
                    f"obs{''.join(f'[{key!r}]' for key in measurement.keys)} holds {measurement.box.dtype} "
                    "numbers of 2**24 or more, which the flat layout rounds to float32. To keep them exact, "
                    'use layout="padded" or PadObservation.',
                    stacklevel=4,
                )

    @cached_property
    def _wider_than_float32(self) -> list[tuple[Measurement, np.ndarray]]:
        boxes = measurements_of(self.spec.codec, with_roles=False) if self.spec.flat else []
        return [(one, one.columns().ravel()) for one in boxes if not np.can_cast(one.box.dtype, np.float32)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (getattr, (self.original, "any_size")) if self.original else super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "spec": self.spec,
            "statistics": self.normalizer and self.normalizer.get_state(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state, "bridge")
        Bridge.__init__(self, state["spec"])
        if self.normalizer:
            self.normalizer.set_state(state["statistics"])


def require_finite_inputs(encoded: Any, spec: Spec) -> None:
    """Lets an infinity pass where it is normalised later."""
    clipped = [one.keys for one in spec.normalised]
    require_finite_observations(encoded, spec.codec, spec.flat, clipped, bool(spec.sources))
