"""Finds the bridge through which a policy is served."""

from typing import Any

from gymnasium import Space

from rl_bridges import Codec
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.notes import note_on
from rl_bridges.bridge.spec import Spec
from tianshou_ext._sub_envs import is_vector_env, layers, sub_env_spaces
from tianshou_ext.spaces.bridge import NORMALISE_INSTEAD, SERVED_BY, BatchBridge
from tianshou_ext.spaces.seats import SeatsVectorEnv
from tianshou_ext.spaces.venv import SpacesVectorEnv

Source = BatchBridge | tuple[Space, Space]
"""Envs without `use_spaces` have only their two spaces."""


def source_for(policy: Any, envs: Any) -> Source:
    if envs is None:
        if (bridge := note_on(policy.action_space, SERVED_BY)) is None:
            raise ValueError(
                "This policy does not know its envs, nor how they encode. Pass envs=training_envs."
            )
        return bridge
    if isinstance(envs, BatchBridge | SeatsVectorEnv):
        return envs if isinstance(envs, BatchBridge) else envs.bridge
    if not is_vector_env(envs):
        raise TypeError(f"envs: expected a vector env or a bridge, found {type(envs).__name__}")
    if others := [type(one).__name__ for one in layers(envs)[:-1] if not isinstance(one, SpacesVectorEnv)]:
        raise _cannot_serve(others[0])
    if isinstance(envs, SpacesVectorEnv):
        return envs.bridge
    return sub_env_spaces(envs, "observation_space")[0], sub_env_spaces(envs, "action_space")[0]


def bridge_from(source: Source) -> BatchBridge:
    if isinstance(source, tuple):
        return _Unencoded(Spec(Codec(source[0]), False, _Unchanged(source[1])))
    if source.follows_norm_obs or source.precedes_norm_obs:
        raise _cannot_serve("VectorEnvNormObs")
    return source


def _cannot_serve(wrapper: str) -> ValueError:
    return ValueError(
        f"What {wrapper} does to observations and actions cannot be exported or served. {NORMALISE_INSTEAD}"
    )


class _Unchanged(ActionMap):
    def leaf(self, space: Any) -> tuple[Any, None]:
        return space, None


class _Unencoded(BatchBridge):
    def as_stored(self, encoded: Any, legal: Any) -> Any:
        return encoded
