"""Holds the bridge whose network side has keys that a Batch can hold."""

from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tianshou.env import VectorEnvNormObs

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.acting.pieces import Choices
from rl_bridges.bridge.bridge import Bridge, Legal
from rl_bridges.bridge.notes import note_on, noted
from rl_bridges.bridge.observing.finite import require_finite
from rl_bridges.bridge.packed_box import PackedBox
from rl_bridges.bridge.spec import Spec
from rl_bridges.spaces.bounds import ask_for_bounds
from rl_bridges.spaces.codec import behind_bridge, open_paths
from tianshou_ext._columns import Columns, from_rows
from tianshou_ext._sub_envs import layers
from tianshou_ext.spaces.keys import StorableKeys

NORMALISE_INSTEAD = "To normalise, train with use_spaces(envs, normalize=True)."
SERVED_BY = "rl_bridges_bridge"
"""Under this name, the action space that a policy keeps has the bridge."""


class _NoShape(SpaceError, AttributeError):
    """Whoever only probes for a shape finds none."""


class ShapelessBox(PackedBox):
    """A network that asks for the shape of packed observations would take it for that of its input."""

    @property
    def shape(self) -> tuple[int, ...]:
        if (spec := note_on(self)) is None:  # Box itself reads it
            return self._shape
        raise _NoShape(needs_rectangles("A network that is built from the observations' shape", spec))


def needs_rectangles(reader: str, spec: Spec) -> str:
    paths = open_paths(spec.raw_codec)
    step = ask_for_bounds(paths, {}) if paths else 'Keep the sizes of training, and pass layout="flat".'
    return f"{reader} needs arrays of one shape, but these observations are packed. {step}"


class BatchBridge(Bridge):
    """Is a Bridge whose network's side has keys that a Batch can hold.

    If masks or roles limit one Discrete, an observation is `{"obs": ..., "mask": ...}`, which is how
    Tianshou's Q-learning policies take it.
    """

    follows_norm_obs = False
    """It tells whether its observations come from a VectorEnvNormObs."""
    precedes_norm_obs = False
    """It tells whether its results went through one in training."""

    @cached_property
    def observation_space(self) -> Space:
        space = ShapelessBox(1 + len(self.spec.state)) if self.packing else self.spec.space()
        if not self.packing:
            space = self._observation_keys.space(
                self.normalizer.output_space(space) if self.normalizer else space
            )
        space = noted(space, self.spec)  # by which SpaceNet knows an encoded space
        if choice := self._masked_choice:
            return spaces.Dict(mask=spaces.MultiBinary(choice.widths[0]), obs=space)
        return space

    @cached_property
    def action_space(self) -> Space:
        """A policy keeps it, and so can be exported and recorded without its envs."""
        return noted(self.action_keys.space(self.actions.space), self, SERVED_BY)

    @cached_property
    def codec(self) -> Codec:
        """It is the codec to build networks from."""
        return behind_bridge(self.spec.codec, self) if self.normalizer else self.spec.codec

    @cached_property
    def action_keys(self) -> StorableKeys:
        return StorableKeys(self.actions.space)

    def note_outer_wrappers(self, venv: Any) -> None:
        outer = takewhile(lambda layer: vars(layer).get("bridge") is not self, layers(venv))
        self.precedes_norm_obs |= any(isinstance(layer, VectorEnvNormObs) for layer in outer)

    def observe(self, *args: Any, **kwargs: Any) -> Any:
        """Takes observations of any size that our networks can read."""
        return self.with_any_size(lambda bridge: bridge.observe_own(*args, **kwargs))  # type: ignore[attr-defined]

    def observe_own(self, *args: Any, **kwargs: Any) -> Any:
        """Takes only the sizes of this bridge's envs."""
        if self.follows_norm_obs:
            raise ValueError(f"This bridge lacks the statistics of VectorEnvNormObs. {NORMALISE_INSTEAD}")
        return super().observe(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        wrappers = {"follows_norm_obs": self.follows_norm_obs, "precedes_norm_obs": self.precedes_norm_obs}
        return super().__getstate__() | {"wrappers": wrappers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).update(state["wrappers"])

    def act(self, actions: Any) -> list[Any]:
        actions = self.with_own_keys(actions)
        larger: Any = self.spec.plan and self.spec.plan.items and self.any_size
        is_larger = larger and self.spec.packed_plan.is_ragged and larger.actions.is_needed_for(actions)
        return Bridge.act(larger if is_larger else self, actions)

    def act_stacked(self, actions: Any) -> Any:
        """Tianshou's vector envs take anything that has one action per row."""
        if self.action_keys.is_nested:
            return self.act(actions)
        if not self.actions.changes_nothing:
            return super().act_stacked(_as_columns(actions))
        require_finite(_as_columns(actions), "action")
        return actions

    def with_own_keys(self, actions: Any) -> Any:
        return self.action_keys.restored(_as_columns(actions))

    def _finished(self, encoded: Any, update: bool, legal: Legal | None) -> Any:
        plan = self.spec.plan
        allowed: Any = None
        if plan and not legal and self.packing:
            allowed = self._masked_choice and self.referee(len(encoded), "").note(encoded)
        elif plan:
            allowed = (legal or plan.legal)(encoded)
        return self.as_stored(super()._finished(encoded, update, None), allowed)

    def as_stored(self, encoded: Any, allowed: Any) -> Any:
        stored = self._observation_keys.stored(encoded)
        if choice := self._masked_choice:
            return {"mask": allowed[:, self.spec.any_plan.spans[choice]], "obs": stored}
        return stored

    @cached_property
    def _masked_choice(self) -> Choices | None:
        """A mask beside ragged logits would cost what the whole action does."""
        if not self.spec.plan or (self.packing and self.spec.packed_plan.is_ragged):
            return None
        return self.spec.plan.lone_choice

    @cached_property
    def _observation_keys(self) -> StorableKeys:
        return StorableKeys(self.spec.space())


def _as_columns(actions: Any) -> Columns:
    if isinstance(actions, torch.Tensor):
        return actions.numpy(force=True)
    return from_rows(np.array(actions) if isinstance(actions, list) else actions)
