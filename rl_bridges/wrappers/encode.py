"""Offers wrappers that give an env fixed-shape observations or actions."""

from functools import cached_property
from typing import Any, ClassVar

import gymnasium as gym
from gymnasium.utils import RecordConstructorArgs

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.observing.layouts import warn_if_bloated
from rl_bridges.bridge.spec import WRAPPER, Spec
from rl_bridges.roles import Roles
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.codec import Codec


class _EncodeObservation(gym.ObservationWrapper, RecordConstructorArgs):
    _flat: ClassVar[bool]

    def __init__(
        self, env: gym.Env, max_len: MaxLen = None, overflow: str = "error", *, roles: Roles = None
    ) -> None:
        hints: dict[str, Any] = {"roles": roles} if roles else {}  # a spec with roles has no JSON form
        RecordConstructorArgs.__init__(self, max_len=max_len, overflow=overflow, **hints)
        gym.ObservationWrapper.__init__(self, env)
        self.codec = Codec(env.observation_space, max_len, overflow, roles=roles)
        if self._flat:
            warn_if_bloated(self.codec)
        self.observation_space = self._bridge.spec.space()

    @cached_property
    def _bridge(self) -> Bridge:
        return Bridge(Spec(self.codec, self._flat, made_by=WRAPPER))

    def observation(self, observation: Any) -> Any:
        return self._bridge.encode_one(observation)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bridge"}


class PadObservation(_EncodeObservation):
    """Gives observations in `codec.padded_space`: nested, exact, and with a mask for every list.

    Args:
        env: Its observations may be of any space. `.codec` encodes them.
        max_len: Bounds of variable-length parts: an int, or a dict from dotted path to int.
        overflow: "error", or "truncate" to keep the first items of a list that is too long.
        roles: A dict from dotted path to a role of `rl_bridges.roles`, for networks built from the codec.
    """

    _flat = False


class FlattenObservation(_EncodeObservation):
    """Gives observations in `codec.flat_space`: one float32 vector.

    Args:
        env: Its observations may be of any space. `.codec` encodes them.
        max_len: Bounds of variable-length parts: an int, or a dict from dotted path to int.
        overflow: "error", or "truncate" to keep the first items of a list that is too long.
        roles: A dict from dotted path to a role of `rl_bridges.roles`, for networks built from the codec.
    """

    _flat = True


class PadAction(gym.ActionWrapper, RecordConstructorArgs):
    """Takes padded actions, and hands `env` real lists: the items whose mask is set.

    `max_len` bounds those lists: an int, or a dict from dotted path to int.
    """

    def __init__(self, env: gym.Env, max_len: MaxLen = None) -> None:
        RecordConstructorArgs.__init__(self, max_len=max_len)
        gym.ActionWrapper.__init__(self, env)
        self.codec = Codec(env.action_space, max_len)
        self._decode = ActionDecoder(self.codec)
        self.action_space = self._decode.space

    def action(self, action: Any) -> Any:
        return self._decode(action)
