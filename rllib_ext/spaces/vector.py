"""Encodes the observations of all sub-envs in one call."""

from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.codec import root_of
from rllib_ext.spaces.encoding import Encoding, encoding_of, noted
from rllib_ext.spaces.envs import EncodedEnv, EncodedMultiAgentEnv
from rllib_ext.spaces.settings import Settings


class EncodeVectorEnv:
    """An `on_environment_created` callback."""

    def __init__(self, settings: Settings, requested: Settings) -> None:
        self.settings = settings
        self.requested = requested
        """What the user passed, before the rest of the config had its say."""

    def __call__(self, *, env_runner: Any, **kwargs: Any) -> None:
        # The runner's outermost wrapper turns infos into a list. Ours go beneath it.
        outer = env_runner.env
        vector_env = outer.unwrapped
        if env_runner.config.is_multi_agent:
            if not isinstance(vector_env.envs[0].unwrapped, EncodedMultiAgentEnv):
                raise _undone()
        elif gym.VectorizeMode(env_runner.config.gym_env_vectorize_mode).value == "vector_entry_point":
            encoding = self.settings.encodings({None: outer.env.single_observation_space})[None]
            decoder = self.settings.decoders({None: outer.env.single_action_space}).get(None)
            outer.env = EncodedVectorEnv(outer.env, encoding, decoder)
        elif encoding_of(vector_env.single_observation_space) is None:
            raise _undone()
        elif outer.env is vector_env and type(vector_env) is SyncVectorEnv:
            encoded = [env for env in map(_encoded_env_within, vector_env.envs) if env is not None]
            if len(encoded) == vector_env.num_envs:
                outer.env = _batch_encoded(vector_env, encoded)


class EncodedVectorEnv(VectorWrapper):
    def __init__(self, env: VectorEnv, encoding: Encoding, decoder: ActionDecoder | None) -> None:
        super().__init__(env)
        self._encoding, self._decoder = encoding, decoder
        # Copying a lone Box would only cost time, and much of it for frames.
        is_box = isinstance(env.single_observation_space, gym.spaces.Box)
        self._is_ready = is_box and not (encoding.flat or encoding.validate)
        self.single_observation_space = encoding.space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        if decoder:
            self.single_action_space = noted(decoder.space, decoder)
            self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._encoded(observations), infos

    def step(self, actions: Any) -> Any:
        if self._decoder:
            actions = self._decoder.root.stack(
                [self._decoder(a) for a in iterate(self.action_space, actions)]
            )
        observations, *rest = self.env.step(actions)
        return self._encoded(observations), *rest

    def _encoded(self, observations: Any) -> Any:
        if self._is_ready and observations.dtype == self.single_observation_space.dtype:
            return observations
        if not isinstance(self.env.single_observation_space, _Untouched):
            observations = root_of(self._encoding.codec).unstack(observations)
        return self._encoding.batch(observations)


class _Untouched(gym.Space):
    """Gymnasium batches the values of a space that it does not know as a plain tuple."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Untouched)


class _RawEnv(gym.Wrapper):
    """The user's env with its observations as they are, still taking the actions that `encoded` takes."""

    def __init__(self, encoded: EncodedEnv) -> None:
        super().__init__(encoded.env)
        self.observation_space, self.action_space = _Untouched(), encoded.action_space
        self._decoder = encoded.decoder

    def step(self, action: Any) -> Any:
        return self.env.step(self._decoder(action) if self._decoder else action)


def _encoded_env_within(env: gym.Env) -> EncodedEnv | None:
    """Looks past the checks of `gym.make`, but not past a wrapper that a callback added."""
    while type(env) in (OrderEnforcing, PassiveEnvChecker):
        env = env.env  # type: ignore[attr-defined]
    return env if isinstance(env, EncodedEnv) else None


def _batch_encoded(vector_env: SyncVectorEnv, envs: list[EncodedEnv]) -> VectorEnv:
    """The same sub-envs and results, several times faster than encoding one by one."""
    raw = SyncVectorEnv([partial(_RawEnv, env) for env in envs], copy=False)
    raw.spec = vector_env.spec
    # Some Gymnasium releases close a vector env, and so these sub-envs, when it is collected.
    raw.replaced = vector_env  # type: ignore[attr-defined]
    return EncodedVectorEnv(raw, envs[0].encoding, None)


def _undone() -> ValueError:
    return ValueError(
        "config.env was replaced after use_spaces(config), so its observations would not be encoded. "
        "Call use_spaces(config) once the env is set."
    )
