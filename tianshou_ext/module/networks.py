"""Holds what an algorithm's networks are built from, for the envs of `use_spaces`."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.keywords import require_a_reader
from rl_bridges.roles import Role
from tianshou_ext.module.actors import Features
from tianshou_ext.spaces.bridge import BatchBridge, needs_rectangles


class Networks:
    def __init__(self, bridge: BatchBridge, kind: str | None, sizes: Mapping[str, Any]) -> None:
        codec = bridge.codec
        self.plan = bridge.spec.any_plan
        if kind is None and not self.plan.items:  # which the encoder refuses by itself
            require_a_reader(_users_roles(codec, bridge.spec.plan), bridge.normalizer is not None)
        if kind is None and bridge.packing:
            raise SpaceError(needs_rectangles("encoder=None", bridge.spec))
        self.spec = bridge.spec
        self._arguments = bridge, kind, sizes
        self.space: Any = bridge.action_space
        self.is_one_choice = isinstance(self.space, spaces.Discrete)
        self.is_one_box = isinstance(self.space, spaces.Box) and not self.plan.has_rules
        self.is_ragged = bridge.packing is not None and bridge.spec.packed_plan.is_ragged

    def make(self, cls: Any, **own: Any) -> Any:
        return cls(*self._arguments, **own)

    def continuous_actor(self, cls: Any, **arguments: Any) -> Any:
        return cls(preprocess_net=self.make(Features), action_shape=self.space.shape, **arguments)


def _users_roles(codec: Codec, plan: ActionPlan | None) -> dict[str, Role]:
    masks = {path for mask in (plan.masks if plan else ()) for path in (mask.place.path, *mask.place.lists)}
    return {path: role for path, role in codec.roles.items() if path not in masks}


def gaussian(parameters: tuple[Tensor, Tensor]) -> Distribution:
    return Independent(Normal(*parameters), 1)
